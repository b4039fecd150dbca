"""`acp-host export` and `import`."""

import os
import sys
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, TYPE_CHECKING, Final

import click

from acp_host.cli import terminal
from acp_host.cli.files import JSON_LINES, OUTPUT, replacing
from acp_host.cli.options import db_option, make_host, option
from acp_host.cli.reading import unhurried
from acp_host.render.wording import visible

if TYPE_CHECKING:
    from acp_host.store.database import Database

_FORMATS: Final = {".md": "markdown", ".markdown": "markdown", ".html": "html", ".htm": "html"}


@click.command()
@click.argument("session", metavar="[ID]", required=False)
@db_option
@option("--all", "everything", is_flag=True, help="Export every session, deleted ones too.")
@option(
    "--format",
    "form",
    type=click.Choice(["jsonl", "markdown", "html"], case_sensitive=False),
    help="By default, what the output's name implies, or else jsonl. "
    "Only JSON Lines keeps everything, and can be imported.",
)
@option("--output", "-o", type=OUTPUT, help="Write to this file, not to standard output.")
def export(
    session: str | None, db: str | None, everything: bool, form: str | None, output: Path | None
) -> None:
    """Write a session as JSON Lines, Markdown or one HTML page."""
    if everything == (session is not None):
        raise click.UsageError("Give either a session's ID or --all")
    form = form or _FORMATS.get(output.suffix.lower() if output else "", "jsonl")
    if everything and form != "jsonl":
        raise click.UsageError("--all writes only JSON Lines")
    with terminal.open_existing(db) as database, ExitStack() as stack:
        out: IO[bytes] = sys.stdout.buffer
        if output is None or str(output) == "-":
            stack.enter_context(terminal.quiet_in_closed_pipe())
        else:
            out = stack.enter_context(replacing(output, database))
        pieces = _json_lines(database, session) if form == "jsonl" else None
        out.writelines(stack.enter_context(closing(pieces or _document(database, session, form))))


def _json_lines(database: Database, prefix: str | None) -> Generator[bytes]:
    from acp_host.store.maintenance.exporting import export_all, export_session
    from acp_host.store.maintenance.worker import count_events
    from acp_host.store.queries.lookup import resolve

    with database.read() as conn:
        session_id = None if prefix is None else resolve(conn, prefix)
        total = count_events(conn, [session_id] if session_id else [])
    with terminal.progress("Exporting", total) as advance:
        if session_id is None:
            yield from map(terminal.safe_json, export_all(database, advance))
        else:
            yield from map(terminal.safe_json, export_session(database, session_id, advance))


def _document(database: Database, prefix: str | None, form: str) -> Generator[bytes]:
    from acp_host.store.queries.lookup import resolve

    if form == "html":
        from acp_host.viewer.export import render
    else:
        from acp_host.render.markdown import render

    with unhurried(database) as conn:
        for piece in render(database, conn, resolve(conn, prefix or "")):
            yield visible(piece).encode()


class _FileOrAgent(click.Command):
    """Click drops `--`, which alone tells an agent's command of one word from a file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["agent_command"] = tuple(args[at + 1 :])
        return rest


@click.command("import", cls=_FileOrAgent)
@click.argument("file", type=JSON_LINES, required=False, metavar="FILE | -- AGENT COMMAND...")
@db_option
def import_(file: IO[str] | None, db: str | None, agent_command: tuple[str, ...]) -> None:
    """Read an export, or adopt all of an agent's own sessions. FILE may be - for standard input.

    Each session in a file arrives whole or not at all. Importing again changes nothing, except
    that later turns extend a session.
    """
    if (file is None) != bool(agent_command):
        raise click.UsageError("Give either a file, or -- and an agent's command")
    results: Counter[str] = Counter()
    try:
        if file:
            _import_file(file, db, results)
        else:
            _import_agent(agent_command, db, results)
    finally:
        for result, number in results.items():
            click.echo(f"{terminal.counted(number, 'session')} {result}")
    if results["refused"] or results["failed"]:
        sys.exit(1)


def _import_agent(command: tuple[str, ...], db: str | None, results: Counter[str]) -> None:
    import asyncio
    import logging

    from acp_host.host.agent_import import importer
    from acp_host.protocol.errors import AUTH_REQUIRED, RpcError
    from acp_host.tasks import logger

    host = make_host(db, None, command)
    logger.setLevel(logging.ERROR)  # the agent's chatter would bury the report

    async def take_all() -> None:
        async with importer(host) as agent:
            rows = await agent.rows()
            if not rows:
                click.echo("The agent lists no sessions.")
            for number, row in enumerate(rows, 1):
                result, reason = await agent.take(row)
                results[result] += 1
                about = f"{row['sessionId']} {row.get('title') or ''}"[:100].strip()
                line = f"[{number}/{len(rows)}] {result}: {about}" + (reason and f": {reason}")
                click.echo(terminal.safe_line(line), err=True)

    try:
        asyncio.run(take_all())
    except RpcError as error:
        advice = ". Log in with the agent itself first" * (error.code == AUTH_REQUIRED)
        raise click.ClickException(visible(error.message + advice)) from None


def _import_file(file: IO[str], db: str | None, results: Counter[str]) -> None:
    from acp_host.locations import default_database
    from acp_host.store.maintenance.importing import import_lines
    from acp_host.store.maintenance.records import Lines
    from acp_host.store.opening import open_database

    size = os.fstat(file.fileno()).st_size or None
    with (
        open_database(default_database() if db is None else db) as database,
        terminal.progress("Importing", size) as advance,
    ):
        for outcome in import_lines(database, Lines(file, advance)):
            results[outcome.result] += 1
            if outcome.reason:
                click.echo(terminal.safe_line(outcome.reason), err=True)
    if not results:
        raise click.ClickException("There is no session in the file")
