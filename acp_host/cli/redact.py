"""`acp-host redact`."""

import sys
from collections.abc import Iterable
from io import TextIOWrapper
from typing import TYPE_CHECKING

import click

from acp_host.cli import terminal
from acp_host.cli.options import db_option
from acp_host.cli.terminal import counted, safe_line

if TYPE_CHECKING:
    from acp_host.conversation.redaction import Texts
    from acp_host.store.database import Database
    from acp_host.store.maintenance.redact import Finding


@click.command()
@click.argument("session", metavar="[ID]", required=False)
@db_option
@click.option("--all", "everything", is_flag=True, help="Look in every session, deleted ones too.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def redact(session: str | None, db: str | None, everything: bool, yes: bool) -> None:
    """Remove a text for good from a session and its forks, and keep the rest.

    The text comes from standard input, so that it stays out of the shell's history. Each of its
    lines is removed wherever it occurs.
    """
    from acp_host.host.api.caller import Caller
    from acp_host.store.maintenance import redact as redacting
    from acp_host.store.maintenance.sweep import sweep
    from acp_host.store.maintenance.worker import Worker, count_events
    from acp_host.store.queries.lookup import resolve

    if everything == (session is not None):
        raise click.UsageError("Give either a session's ID or --all")
    with terminal.open_existing(db) as database:
        with database.read() as conn:
            session_id = session and resolve(conn, session)
        at_terminal = sys.stdin.isatty()
        texts, scope = _read_texts(), _scope(database, session_id)
        with database.read() as conn:
            total = count_events(conn, scope if session_id else [])
        with terminal.progress("Looking", total) as advance:
            findings = list(redacting.find(database, scope, texts, advance))
        if not yes and any(each.occurrences for each in findings):
            _confirm(findings, at_terminal)
        with Worker(database) as worker, terminal.progress("Redacting"):
            actor, seen = Caller.this_user().name, set(scope)
            todo, findings = [each.session_id for each in findings], []
            while todo:
                findings += (redacting.redact(worker, each, texts, actor) for each in todo)
                # A fork that was made meanwhile has a copy too.
                todo = [each for each in _scope(database, session_id) if each not in seen]
                seen.update(todo)
            sweep(worker)
            worker.finish_index()
    _report(findings, texts)


def _scope(database: Database, session_id: str | None) -> list[str]:
    from acp_host.store.maintenance.redact import family
    from acp_host.store.maintenance.worker import all_session_ids

    if session_id is None:
        return list(all_session_ids(database))
    with database.read() as conn:
        return family(conn, session_id)


def _read_texts() -> Texts:
    from acp_host.conversation.redaction import LONGEST_INPUT, Texts

    try:
        if sys.stdin.isatty():
            return Texts(click.prompt("Text to remove (not shown)", hide_input=True, err=True))
        return Texts(TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read(LONGEST_INPUT + 1))
    except UnicodeError:
        raise click.ClickException("The text must be in UTF-8") from None
    except ValueError as error:
        raise click.ClickException(str(error)) from None


def _confirm(findings: Iterable[Finding], at_terminal: bool) -> None:
    for each in findings:
        found = each.failure or counted(each.occurrences, "occurrence")
        click.echo(safe_line(f"{each.session_id}  {found}"), err=True)
    if not at_terminal:
        raise click.ClickException("Nothing was changed. Add --yes to remove the text for good")
    click.confirm("Remove the text for good?", abort=True, err=True)


def _report(findings: list[Finding], texts: Texts) -> None:
    problems = [f"Not redacted: {each.failure}" for each in findings if each.failure]
    for each in findings:
        if each.occurrences:
            removed = counted(each.occurrences, "occurrence")
            click.echo(safe_line(f"Removed {removed} from {each.session_id}"))
        if each.unremovable:
            problems.append(
                f"The text stays in {counted(each.unremovable, 'event')} of {each.session_id}, "
                "as part of an ID or an image. Only a purge removes those"
            )
    if not problems and texts.unseen:
        lines = ", ".join(map(str, texts.unseen))
        what = f"The text of line {lines}" if findings else "The text"
        problems.append(f"{what} was not found. Letter case matters")
    for problem in problems:
        click.echo(safe_line(problem), err=True)
    if problems:
        sys.exit(1)
