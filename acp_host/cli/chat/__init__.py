"""`acp-host chat`: a terminal client of `acp-host stdio`."""

import os
import re
import shlex
import shutil
import sys
from typing import Any, Final

import click
from click.core import ParameterSource

from acp_host.cli.options import option
from acp_host.cli.stdio import stdio

_PASSWORD: Final = re.compile(r"://[^/@]*:.*@|password=")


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

    arguments, environment, repeated = _given(ctx, settings)
    agent = ["--", *settings["agent_command"]] if settings["agent_command"] else []
    plan = Plan(
        # -P keeps a stray module in the working directory from standing in for one of ours.
        command=[sys.executable, "-P", "-m", "acp_host", "stdio", *arguments, *agent],
        environment=os.environ | environment,
        max_protocol=settings["max_protocol"],
        prefix=session,
        latest=latest,
        ends_with_us=not settings["url"] and (settings["in_process"] or sys.platform == "win32"),
        way_back=lambda found: shlex.join(
            [*_program(), "chat", "--session", found, *repeated, *agent]
        ),
    )
    status = 0
    with quiet_in_closed_pipe():
        status = asyncio.run(run(plan))
    ctx.exit(status)


def _given(
    ctx: click.Context, settings: dict[str, Any]
) -> tuple[list[str], dict[str, str], list[str]]:
    """The typed options: as arguments and variables for `stdio`, and as words to type again."""
    arguments: list[str] = []
    repeated: list[str] = []
    environment = {}
    for param in stdio.params:
        typed = ctx.get_parameter_source(param.name) is ParameterSource.COMMANDLINE
        if not typed or not isinstance(param, click.Option):
            continue
        flag, given = param.opts[0], settings[param.name]
        for value in given if param.multiple else [given]:
            words = [flag, str(value)]
            if param.is_flag:
                words = [flag if value else param.secondary_opts[0]]
            if param.name == "token":  # every user of the machine can read a command line
                environment[str(param.envvar)] = value
            else:
                arguments += words
            if param.name == "token" or _PASSWORD.search(words[-1]):
                words = [flag, param.name.upper()]
            elif param.name == "db" and "://" not in value:
                words = [flag, os.path.abspath(os.path.expanduser(value))]
            repeated += words
    return arguments, environment, repeated


def _program() -> list[str]:
    if shutil.which("acp-host"):
        return ["acp-host"]
    if sys.argv[0].endswith("__main__.py"):
        return [sys.executable, "-m", "acp_host"]
    return [os.path.abspath(sys.argv[0])]
