"""`acp-host verify` and `rebuild`."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

from acp_host.cli import terminal
from acp_host.cli.files import JSON_LINES, OUTPUT, replacing
from acp_host.cli.options import db_option, option
from acp_host.cli.terminal import counted

if TYPE_CHECKING:
    from acp_host.store.database import Database
    from acp_host.store.maintenance.chain import Problem
    from acp_host.store.maintenance.verify import Heads, Verdict


@click.command()
@click.argument("sessions", metavar="[ID]...", nargs=-1)
@db_option
@option("--heads", type=JSON_LINES, help="Also check against the chain heads in this file.")
@option("--save-heads", type=OUTPUT, help="If all is well, write the chain heads to this file.")
@option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def verify(
    sessions: tuple[str, ...],
    db: str | None,
    heads: IO[str] | None,
    save_heads: Path | None,
    as_json: bool,
) -> None:
    """Check that no event was edited, removed or moved, and that projections match the log."""
    from acp_host.store.maintenance.records import Lines
    from acp_host.store.maintenance.verify import absentees, orphans, read_heads

    kept = read_heads(Lines(heads)) if heads else {}
    if heads and not kept:
        raise click.ClickException(f"There is no chain head in {heads.name}")
    with terminal.open_existing(db) as database:
        verdicts = list(_check(database, sessions, kept, repair=False))
        problems = [problem for verdict in verdicts for problem in verdict.problems]
        notes = [note for verdict in verdicts for note in verdict.notes]
        if not sessions:
            gone, purged = absentees(database, kept)
            notes += purged
            problems += [*gone, *orphans(database)]
        if save_heads and not problems:
            with replacing(save_heads, database) as file:
                file.writelines(terminal.safe_json(verdict.head.line()) for verdict in verdicts)
    events = sum(verdict.head.events for verdict in verdicts if not verdict.problems)
    if as_json:
        found = [problem._asdict() for problem in problems]
        terminal.print_json({"sessions": len(verdicts), "problems": found, "notes": notes})
    else:
        _print([*notes, *problems])
        checked = counted(len(verdicts), "session")
        if problems:
            click.echo(f"Checked {checked}, and found {counted(len(problems), 'problem')}")
        else:
            click.echo(f"Checked {checked} and {counted(events, 'event')}: all is well")
        if any(problem.repairable for problem in problems):
            click.echo("Where the log is sound, `acp-host rebuild` repairs the projections")
    if problems:
        sys.exit(1)


@click.command()
@click.argument("sessions", metavar="[ID]...", nargs=-1)
@db_option
def rebuild(sessions: tuple[str, ...], db: str | None) -> None:
    """Rewrite from the log any projection or index entry that is wrong or missing.

    A session whose log fails its chain is left as it is.
    """
    checked = rebuilt = failed = 0
    with terminal.open_existing(db) as database:
        for verdict in _check(database, sessions, {}, repair=True):
            _print(verdict.problems)
            checked += 1
            failed += bool(verdict.problems)
            rebuilt += bool(verdict.repaired) and not verdict.problems
    click.echo(f"Checked {counted(checked, 'session')}, and rebuilt {rebuilt:,}")
    if failed:
        raise click.ClickException(f"{counted(failed, 'session')} could not be rebuilt")


def _check(
    database: Database, prefixes: tuple[str, ...], heads: Heads, *, repair: bool
) -> Iterator[Verdict]:
    from acp_host.store.maintenance.verify import verify
    from acp_host.store.maintenance.worker import all_session_ids, count_events
    from acp_host.store.queries.lookup import resolve

    with database.read() as conn:
        named = list(dict.fromkeys(resolve(conn, prefix) for prefix in prefixes))
        total = count_events(conn, named)
    with terminal.progress("Checking", total) as advance:
        session_ids = named or all_session_ids(database)
        yield from verify(database, session_ids, heads, advance, repair=repair)


def _print(findings: Sequence[Problem | str]) -> None:
    for finding in findings:
        click.echo(terminal.safe_line(finding))
