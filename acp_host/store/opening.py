"""From a path or a URL to a database. Each kind's driver is imported only if it is used."""

import os

from acp_host.store.database import Database, Location
from acp_host.store.errors import StoreError
from acp_host.store.migrate import ensure_schema


def open_database(location: Location, *, create: bool = True) -> Database:
    """Open a SQLite path or a database URL, bringing its schema up to date."""
    database: Database
    location = os.fspath(location)
    scheme, separator, rest = location.partition("://")
    if separator and scheme.partition("+")[0] in ("postgres", "postgresql"):
        from acp_host.store.postgres import Postgres

        database = Postgres(rest)
    elif separator and scheme != "sqlite":
        raise StoreError(f"Unsupported database {scheme}://; give a path or postgresql://")
    else:
        from acp_host.store.sqlite import Sqlite

        database = Sqlite(rest.removeprefix("/") if separator else location, create)
    try:
        ensure_schema(database, create)
    except BaseException:
        database.close()
        raise
    return database
