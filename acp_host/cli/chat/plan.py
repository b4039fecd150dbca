"""From the options of `chat` or `run` to the `acp-host stdio` that it starts."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Final

import click
from click.core import ParameterSource

from acp_host.cli.options import option
from acp_host.cli.stdio import stdio
from acp_host.locations import is_postgres

_PASSWORD: Final = re.compile(r"://[^/@]*:.*@|password\s*=")


@dataclass(frozen=True, slots=True)
class Plan:
    command: list[str]
    directory: str | None  # to start it in, if not this one
    cwd: str
    max_protocol: int
    prefix: str | None  # of the session to reopen
    latest: bool
    is_local: bool
    ends_with_us: bool  # whether the host stops when its client leaves
    way_back: Callable[[str], str]  # the command that reopens a session


def session_options[F: Callable[..., Any]](command: F) -> F:
    named = option(
        "--session", metavar="ID", help="Reopen a session. The start of its ID is enough."
    )
    what = "Reopen this directory's latest session."
    return named(option("--continue", "-c", "latest", is_flag=True, help=what)(command))


def make_plan(session: str | None, latest: bool, settings: dict[str, Any]) -> Plan:
    if session is not None and latest:
        raise click.UsageError("Give either --session or --continue, not both")
    ctx = click.get_current_context()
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

        reopen = [*_program(), ctx.info_name or "chat", *repeated, "--session"]
        if found := own_backend.find(settings["db"], session, reopen):
            session, (start, directory, options) = found
            for name in (name for name in options if not settings[name]):
                start = [f"--{name.replace('_', '-')}", options[name], *start]
            # Its relative paths are meant in its own directory, but ours in this one.
            for name in ("db", "log_file", "policy", "mcp_config") if directory else ():
                if (path := (settings[name] or "").removeprefix("sqlite:///")) and _is_path(path):
                    start = [f"--{name.replace('_', '-')}", _absolute(path), *start]
    return Plan(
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
        elif name in ("db", "policy", "mcp_config") and _is_path(words[-1]):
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
