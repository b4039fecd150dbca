"""`acp-host run`."""

import sys
from typing import Any

import click

from acp_host.cli.chat.plan import make_plan, session_options
from acp_host.cli.options import Seconds, option
from acp_host.cli.stdio import stdio


class _Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Only what follows `--` is a command, so an unquoted prompt is never run as one."""
        end = args.index("--") if "--" in args else len(args)
        own, agent = args[:end], tuple(args[end + 1 :])
        rest = super().parse_args(ctx, own)
        if ctx.params.get("agent_command"):
            raise click.UsageError(
                "Put the prompt in quotes, and -- before an agent's command", ctx
            )
        ctx.params["agent_command"] = agent
        return rest


@click.command(cls=_Run, params=[click.Argument(["prompt"], metavar="PROMPT|-"), *stdio.params])
@session_options
@option(
    "--json", "as_json", is_flag=True, help="Print one object, with the answer and the outcome."
)
@option("--timeout", type=Seconds(), help="Cancel the turn after this long.")
def run(
    prompt: str,
    session: str | None,
    latest: bool,
    as_json: bool,
    timeout: float | None,
    **settings: Any,
) -> None:
    """Send one prompt, and print the answer. With `-`, the prompt is all of standard input.

    Whatever the policy does not allow is denied. The exit status is 1 if that happened for want of
    a person, or if the turn failed or was cut short.
    """
    import asyncio

    from acp_host.cli.chat.single_turn import SingleTurn
    from acp_host.cli.terminal import print_json, quiet_in_closed_pipe
    from acp_host.render.wording import visible

    plan = make_plan(session, latest, settings)
    text = _standard_input() if prompt == "-" else prompt
    if not text.strip():
        raise click.UsageError("The prompt is empty")
    outcome = asyncio.run(SingleTurn(plan, text).run(timeout))
    with quiet_in_closed_pipe():
        if as_json:
            print_json(outcome)
        elif answer := outcome["answer"]:
            shown = visible(answer) if sys.stdout.isatty() else answer
            sys.stdout.buffer.write(f"{shown.removesuffix('\n')}\n".encode())
    for problem in outcome["problems"]:
        click.echo(visible(problem), err=True)
    sys.exit(bool(outcome["problems"]))


def _standard_input() -> str:
    from acp_host.protocol.jsonrpc import MAX_FRAME_BYTES

    if len(data := sys.stdin.buffer.read(MAX_FRAME_BYTES + 1)) > MAX_FRAME_BYTES:
        raise click.ClickException(f"The input is over the {MAX_FRAME_BYTES:,}-byte limit")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise click.ClickException(f"The input is not UTF-8 text: {error.reason}") from None
