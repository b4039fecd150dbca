"""Checks that a database is ours, and brings its schema up to date."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Final

from sqlalchemy import Connection

from acp_host.codec import loads
from acp_host.store.database import Database, execute
from acp_host.store.errors import NoDatabaseError, StoreError
from acp_host.store.tables import REVISION
from acp_host.tasks import logger

OLD_HOST_PATIENCE: Final = 20.0
_REPORT_EVERY: Final = 2.0
_WORKING: Final = "SELECT id, info FROM hosts WHERE id IN (SELECT holder FROM sessions WHERE busy)"
_ANY_STALE: Final = "SELECT 1 FROM stale LIMIT 1"
_SIGNATURE = {"alembic_version", "sessions", "events", "inbox"}
_alembic_lock = threading.Lock()  # Alembic keeps its context in module globals


def ensure_schema(database: Database, create: bool) -> None:
    with database.read() as conn:
        revision = _revision(database, conn)
        is_ready = revision == REVISION and not execute(conn, _ANY_STALE).fetchall()
    if revision != REVISION:
        _migrate(database, revision, create)
    elif create:
        database.prepare_to_migrate()  # a restored backup may have lost its settings
    if not is_ready and revision is not None:
        from acp_host.store.maintenance.verify import rebuild_stale

        with _reporting(database) as report:
            rebuild_stale(database, report)


def _migrate(database: Database, revision: str | None, create: bool) -> None:
    if revision is None and not create:
        raise NoDatabaseError(database.name, f"{database.name} is empty: no host has used it yet")

    # Alembic is slow to import, so only a database that is behind pays for it.
    from alembic.script import ScriptDirectory

    config = alembic_config()
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    if revision is not None and revision not in known:
        raise StoreError(
            f"{database.name} was written by a newer acp-host (format {revision}); "
            "upgrade acp-host to open it"
        )
    database.prepare_to_migrate()
    deadline = time.monotonic() + OLD_HOST_PATIENCE
    with _alembic_lock, _reporting(database) as report:
        while working := _upgrade(database, config, report):
            if time.monotonic() > deadline:
                raise StoreError(
                    f"{database.name} cannot be upgraded while an older acp-host is working in it "
                    f"({working}). Let its turns end, or end them with `acp-host stop --all`"
                )
            report(f"waiting for the turns of an older acp-host ({working})")
            time.sleep(0.1)


def _upgrade(database: Database, config: Any, report: Callable[[str], None]) -> str:
    """Migrate in one transaction, unless that would cut turns short. Returns whose, if so."""
    from alembic import command

    with database.write() as conn:
        database.lock_schema(conn)
        if (revision := _revision(database, conn)) == REVISION:
            return ""
        holders = execute(conn, _WORKING).fetchall() if revision else []
        if alive := [loads(info) for host_id, info in holders if database.is_alive(conn, host_id)]:
            return ", ".join(f"process {host['pid']} on {host['machine']}" for host in alive)
        # Alembic leaves a transaction that it finds open to its caller, so all of it is atomic.
        if not conn.in_transaction():
            conn.begin()
        config.attributes.update(connection=conn, report=report)
        command.upgrade(config, "head")
        database.finish_migration(conn)
    return ""


@contextmanager
def _reporting(database: Database) -> Iterator[Callable[[str], None]]:
    """Gives a function that takes what is being done. A long upgrade logs that now and then."""
    doing, over = ["changing its tables"], threading.Event()

    def repeat() -> None:
        while not over.wait(_REPORT_EVERY):
            logger.warning("Upgrading %s to format %s: %s", database.name, REVISION, doing[0])

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield partial(doing.__setitem__, 0)
    finally:
        over.set()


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
