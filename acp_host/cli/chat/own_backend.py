"""Which backend `chat` goes on with, when it is given a session and no backend."""

import os
import shlex
from typing import NamedTuple

import click

from acp_host.cli import recipes
from acp_host.cli.recipes import Recipe
from acp_host.locations import default_database
from acp_host.render.wording import visible
from acp_host.store import sessions
from acp_host.store.database import Connection
from acp_host.store.errors import NoDatabaseError
from acp_host.store.opening import open_database
from acp_host.store.sessions import SessionInfo


class Found(NamedTuple):
    session_id: str
    recipe: Recipe


def find(db: str | None, prefix: str | None, command: list[str]) -> Found | None:
    """None unless just one session fits; the host then says what is wrong.

    `command` reopens a session, once its ID and a backend follow.
    """
    try:
        database = open_database(default_database() if db is None else db, create=False)
    except NoDatabaseError:
        return None
    with database, database.read() as conn:
        if (info := _named(conn, prefix) if prefix is not None else _latest(conn)) is None:
            return None
        imported = sessions.load_tip(conn, info.session_id).imported
        name = sessions.backend_name(conn, info.session_id) or ""
        recipe = recipes.load(database.name, name)
    if name == "echo":
        return Found(info.session_id, Recipe([], None, recipe.options if recipe else {}))
    if recipe and not imported and os.path.isdir(recipe.directory or os.curdir):
        return Found(info.session_id, recipe)
    start = shlex.join([*command, info.session_id])
    ways = [shlex.join(recipe.arguments)] if recipe else ["-- AGENT COMMAND...", "--backend SPEC"]
    held = f"was held with {name}" if name else "has no backend"
    lines = [f"That session {held}. Say what to start:", *(f"  {start} {way}" for way in ways)]
    raise click.ClickException(visible("\n".join(lines)))


def _named(conn: Connection, prefix: str) -> SessionInfo | None:
    page = sessions.list_page(conn, sessions.id_begins_with(prefix), archived="include")
    found = [info for info in page.sessions if info.session_id == prefix.strip()] or page.sessions
    return found[0] if len(found) == 1 and prefix.strip() else None


def _latest(conn: Connection) -> SessionInfo | None:
    """One with no title has had no prompt, so there is nothing in it to continue."""
    here = sessions.in_directory(conn, os.getcwd())
    page = sessions.list_page(conn, here, sessions.HAS_TITLE, limit=1)
    return next(iter(page.sessions), None)
