"""`acp-host chat`: a terminal client of `acp-host stdio`."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any, Final

import click
from click.core import ParameterSource

from acp_host.cli.options import option
from acp_host.cli.stdio import stdio
from acp_host.locations import is_postgres

_PASSWORD: Final = re.compile(r"://[^/@]*:.*@|password\s*=")


@click.command(params=list(stdio.params))
@option("--session", metavar="ID", help="Reopen a session. The start of its ID is enough.")
@option("--continue", "-c", "latest", is_flag=True, help="Reopen this directory's latest session.")
@click.pass_context
def chat(ctx: click.Context, /, session: str | None, latest: bool, **settings: Any) -> None:
    """Talk to an agent in the terminal.

    Piped input is read as one prompt a line; the line after a question answers it.
    """
    if session is not None and latest:
        raise click.UsageError("Give either --session or --continue, not both")

    import asyncio

    from acp_host.cli.chat.run import Plan, run
    from acp_host.cli.terminal import quiet_in_closed_pipe

    typed = _typed_options(ctx)
    repeated = list(_to_type_again(typed))
    if settings["url"]:
        typed.pop("max_protocol", None)  # we only have to ask the remote host for no more
    arguments = chain.from_iterable(typed.values())
    agent = ["--", *settings["agent_command"]] if settings["agent_command"] else []
    start, directory = agent, None
    reopening = session is not None or latest
    if reopening and not (agent or settings["backend"] or settings["url"]):
        from acp_host.cli.chat import own_backend

        reopen = [*_program(), "chat", *repeated, "--session"]
        if found := own_backend.find(settings["db"], session, reopen):
            session, (start, directory) = found
            # Its relative paths are meant in its own directory, but ours in this one.
            for name in ("db", "log_file") if directory else ():
                if (path := (settings[name] or "").removeprefix("sqlite:///")) and _is_path(path):
                    start = [f"--{name.replace('_', '-')}", _absolute(path), *start]
    plan = Plan(
        # -P keeps a stray module in the working directory from standing in for one of ours.
        command=[sys.executable, "-P", "-m", "acp_host", "stdio", *arguments, *start],
        directory=directory,
        cwd=(settings["url"] and settings["remote_dir"]) or os.getcwd(),
        max_protocol=settings["max_protocol"],
        prefix=session,
        latest=latest,
        is_local=not settings["url"],
        ends_with_us=not settings["url"] and (settings["in_process"] or sys.platform == "win32"),
        way_back=lambda found: shlex.join(
            [*_program(), "chat", "--session", found, *repeated, *agent]
        ),
    )
    status = 0
    with quiet_in_closed_pipe():
        status = asyncio.run(run(plan))
    ctx.exit(status)


def _typed_options(ctx: click.Context) -> dict[str, list[str]]:
    """The typed options of `stdio`. It inherits the rest, and any token, as variables."""
    typed = {}
    for param in stdio.params:
        source = ctx.get_parameter_source(param.name)
        if source is ParameterSource.COMMANDLINE and isinstance(param, click.Option):
            flag, given = param.opts[0], ctx.params[param.name]
            if param.is_flag:
                typed[param.name] = [flag if given else param.secondary_opts[0]]
            else:
                values = given if param.multiple else [given]
                typed[param.name] = [word for value in values for word in (flag, str(value))]
    return typed


def _to_type_again(typed: dict[str, list[str]]) -> Iterator[str]:
    """The same options, good in any directory, and with no password."""
    for name, words in typed.items():
        if _PASSWORD.search(words[-1]):
            yield from (words[0], "URL")
        elif name == "db" and _is_path(words[-1]):
            yield from (words[0], _absolute(words[-1]))
        else:
            yield from words


def _is_path(location: str) -> bool:
    return "://" not in location and not is_postgres(location)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _program() -> list[str]:
    if shutil.which("acp-host"):
        return ["acp-host"]
    if sys.argv[0].endswith("__main__.py"):
        return [sys.executable, "-m", "acp_host"]
    return [os.path.abspath(sys.argv[0])]
