"""`acp-host chat`: a terminal client of `acp-host stdio`."""

from typing import Any

import click

from acp_host.cli.chat.plan import make_plan, session_options
from acp_host.cli.stdio import stdio


@click.command(params=list(stdio.params))
@session_options
@click.pass_context
def chat(ctx: click.Context, /, session: str | None, latest: bool, **settings: Any) -> None:
    """Talk to an agent in the terminal.

    Piped input is read as one prompt a line; the line after a question answers it.
    """
    import asyncio

    from acp_host.cli.chat.run import run
    from acp_host.cli.terminal import quiet_in_closed_pipe

    plan, status = make_plan(session, latest, settings), 0
    with quiet_in_closed_pipe():
        status = asyncio.run(run(plan))
    ctx.exit(status)
