"""`acp-host export` and `import`."""

import os
import sys
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, TYPE_CHECKING, Final

import click

from acp_host.audit.wording import visible
from acp_host.cli import terminal
from acp_host.cli.files import JSON_LINES, OUTPUT, replacing
from acp_host.cli.options import db_option, option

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


def _json_lines(database: "Database", prefix: str | None) -> Generator[bytes, None, None]:
    from acp_host.audit.exporting import export_all, export_session
    from acp_host.audit.lookup import resolve
    from acp_host.audit.worker import count_events

    with database.read() as conn:
        session_id = None if prefix is None else resolve(conn, prefix)
        total = count_events(conn, [session_id] if session_id else [])
    with terminal.progress("Exporting", total) as advance:
        if session_id is None:
            yield from map(terminal.safe_json, export_all(database, advance))
        else:
            yield from map(terminal.safe_json, export_session(database, session_id, advance))


def _document(database: "Database", prefix: str | None, form: str) -> Generator[bytes, None, None]:
    from acp_host.audit.lookup import resolve

    if form == "html":
        from acp_host.viewer.export import render
    else:
        from acp_host.audit.markdown import render

    with database.read() as conn:
        for piece in render(conn, resolve(conn, prefix or "")):
            yield visible(piece).encode()


@click.command("import")
@click.argument("file", type=JSON_LINES)
@db_option
def import_(file: IO[str], db: str | None) -> None:
    """Read an export. FILE may be - for standard input.

    Each session arrives whole or not at all. Importing again changes nothing, except that a
    later export of the same session extends it.
    """
    from acp_host.audit.importing import import_lines
    from acp_host.audit.records import Lines
    from acp_host.locations import default_database
    from acp_host.store.database import Database

    results: Counter[str] = Counter()
    size = os.fstat(file.fileno()).st_size or None
    with Database.open(default_database() if db is None else db) as database:
        try:
            with terminal.progress("Importing", size) as advance:
                lines = Lines(file, advance)
                for outcome in import_lines(database, lines):
                    results[outcome.result] += 1
                    if outcome.reason:
                        click.echo(terminal.safe_line(outcome.reason), err=True)
        finally:
            for result, number in results.items():
                click.echo(f"{terminal.counted(number, 'session')} {result}")
    if not results:
        raise click.ClickException("There is no session in the file")
    if results["refused"]:
        sys.exit(1)
