"""Checks that a database is ours, and brings its schema up to date."""

import threading
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from acp_host.store.database import Database, execute
from acp_host.store.errors import NoDatabaseError, StoreError
from acp_host.store.tables import REVISION

_SIGNATURE = {"alembic_version", "sessions", "events", "inbox"}
_alembic_lock = threading.Lock()  # Alembic keeps its context in module globals


def ensure_schema(database: Database, create: bool) -> None:
    with database.read() as conn:
        revision = _revision(database, conn)
    if revision == REVISION:
        if create:
            database.prepare_to_migrate()  # a restored backup may have lost its settings
        return
    if revision is None and not create:
        raise NoDatabaseError(database.name, f"{database.name} is empty: no host has used it yet")

    # Alembic is slow to import, so only a database that is behind pays for it.
    from alembic import command
    from alembic.script import ScriptDirectory

    config = alembic_config()
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    if revision is not None and revision not in known:
        raise StoreError(
            f"{database.name} was written by a newer acp-host (format {revision}); "
            "upgrade acp-host to open it"
        )
    database.prepare_to_migrate()
    with _alembic_lock, database.write() as conn:
        database.lock_schema(conn)
        if _revision(database, conn) == REVISION:
            return
        # Alembic leaves a transaction that it finds open to its caller, so all of it is atomic.
        if not conn.in_transaction():
            conn.begin()
        config.attributes["connection"] = conn
        command.upgrade(config, "head")


def alembic_config() -> Any:
    from alembic.config import Config

    package = Path(__file__).parent.parent
    shipped = package / "_migrations"
    folder = shipped if shipped.is_dir() else package.parent / "migrations"
    config = Config()
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config


def _revision(database: Database, conn: Connection) -> str | None:
    names = database.table_names(conn)
    if not names:
        return None
    rows = names >= _SIGNATURE and execute(conn, "SELECT * FROM alembic_version").fetchall()
    if not rows:
        raise StoreError(f"{database.name} is not an acp-host database, and was left as it is")
    return str(rows[0][0])
