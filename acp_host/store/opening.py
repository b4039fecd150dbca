"""From a path or a URL to a database. Each kind's driver is imported only if it is used."""

import os

from acp_host.locations import is_postgres
from acp_host.store.database import Database, Location
from acp_host.store.errors import StoreError
from acp_host.store.migrate import ensure_schema


def open_database(location: Location, *, create: bool = True, to_erase: bool = False) -> Database:
    """Open a SQLite path or a PostgreSQL address, bringing its schema up to date.

    `to_erase` lets it use the room that was set aside for a full disk.
    """
    database: Database
    location = os.fspath(location)
    scheme, separator, rest = location.partition("://")
    if is_postgres(location):
        from acp_host.store.postgres import Postgres

        database = Postgres(location)
    elif separator and scheme != "sqlite":
        raise StoreError(f"Unsupported database {scheme}://; give a path or postgresql://")
    else:
        from acp_host.store.sqlite import Sqlite

        database = Sqlite(rest.removeprefix("/") if separator else location, create, to_erase)
    try:
        ensure_schema(database, create)
    except BaseException:
        database.close()
        raise
    return database
