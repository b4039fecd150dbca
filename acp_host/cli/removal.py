"""`acp-host delete`, `restore` and `purge`."""

import sys
from datetime import datetime
from typing import TYPE_CHECKING, Final

import click

from acp_host.cli import terminal
from acp_host.cli.options import db_option, option
from acp_host.cli.terminal import counted, safe_line
from acp_host.cli.times import When

if TYPE_CHECKING:
    from acp_host.store.maintenance.purge import Chosen

_LISTED: Final = 20


@click.command()
@click.argument("session", metavar="ID")
@db_option
def delete(session: str, db: str | None) -> None:
    """Hide a session from clients, lists and search. Its log stays, for audit."""
    _set_deleted(db, session, True)


@click.command()
@click.argument("session", metavar="ID")
@db_option
def restore(session: str, db: str | None) -> None:
    """Bring a deleted session back."""
    _set_deleted(db, session, False)


def _set_deleted(db: str | None, prefix: str, deleted: bool) -> None:
    import asyncio

    from acp_host.host.api.caller import Caller
    from acp_host.store.queries.lookup import resolve
    from acp_host.store.sessions import load_tip
    from acp_host.store.store import Store

    async def change() -> str:
        async with Store(db, create=False) as store:
            tip = await store.reading(lambda conn: load_tip(conn, resolve(conn, prefix)))
            if deleted == (tip.state.deleted_at is not None):
                return f"{tip.session_id} is {'already' if deleted else 'not'} deleted"
            verb = store.delete if deleted else store.restore
            await verb(tip.session_id, actor=Caller.this_user().name)
            return f"{'Deleted' if deleted else 'Restored'} {tip.session_id}"

    click.echo(safe_line(asyncio.run(change())))


@click.command()
@click.argument("sessions", metavar="[ID]...", nargs=-1)
@db_option
@option("--all-deleted", is_flag=True, help="Choose the deleted sessions.")
@option("--older-than", type=When(), help="Choose those with no activity since then, such as 90d.")
@option("--yes", "-y", is_flag=True, help="Do not ask first.")
@option("--finish", is_flag=True, help="Choose none: only complete a purge that was cut short.")
@option(
    "--rewrite",
    is_flag=True,
    help="Also write a SQLite file anew, to compact it. Hosts must wait meanwhile.",
)
def purge(
    sessions: tuple[str, ...],
    db: str | None,
    all_deleted: bool,
    older_than: datetime | None,
    yes: bool,
    finish: bool,
    rewrite: bool,
) -> None:
    """Erase sessions for good, leaving only a record that it happened.

    With both --all-deleted and --older-than, a session must meet both.
    """
    from acp_host.host.api.caller import Caller
    from acp_host.store.maintenance import purge as purging
    from acp_host.store.queries.lookup import resolve

    by_rule = all_deleted or older_than is not None
    if bool(sessions) + by_rule + finish != 1:
        raise click.UsageError("Give IDs, or --all-deleted and/or --older-than, or --finish")
    with terminal.open_existing(db, to_erase=True) as database:
        with database.read() as conn:
            named = None if by_rule else [resolve(conn, prefix) for prefix in sessions]
            chosen = purging.choose(
                conn, session_ids=named, only_deleted=all_deleted, inactive_since=older_than
            )
            forks = purging.surviving_forks(conn, chosen)
        if chosen and not yes:
            _confirm(chosen)
        with terminal.progress("Erasing", sum(row.head for row in chosen)) as advance:
            actor = Caller.this_user().name
            kept = purging.purge(database, chosen, actor, advance, rewrite=rewrite)
    purged = counted(len(chosen) - len(kept), "session")
    click.echo("No purge is left unfinished" if finish else f"Purged {purged}")
    for fork in forks:
        click.echo(safe_line(f"The fork {fork} keeps its own copy of the conversation"))
    for conflict in kept:
        click.echo(safe_line(f"Not purged: {conflict}"), err=True)
    if kept:
        sys.exit(1)


def _confirm(chosen: Chosen) -> None:
    for row in chosen[:_LISTED]:
        described = f"{row.session_id}  {counted(row.head, 'event')}  {row.title or ''}"
        click.echo(safe_line(described), err=True)
    if len(chosen) > _LISTED:
        click.echo(f"and {len(chosen) - _LISTED:,} more", err=True)
    click.confirm(f"Erase {counted(len(chosen), 'session')} for good?", abort=True, err=True)
