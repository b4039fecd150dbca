"""Where in a PostgreSQL database the tables live, which may be an application's own.

The views go in the *home* schema, the first of the search path. The tables have common names, so
they get a schema of their own. They stay in the home schema if 0.1.0 put them there, or if the
user may not create another.
"""

from typing import Any, Final, NamedTuple

from acp_host.store.errors import StoreError
from acp_host.store.tables import metadata

OLDEST_VERSION: Final = 14
_PRIVATE: Final = "acp_host_private"
_SIGNATURE: Final = {"alembic_version", "events", "entities", "detached", "presence", "acp_events"}
_SURVEY: Final = """
    SELECT current_schema, current_user, current_setting('server_encoding'),
        has_database_privilege(current_database(), 'CREATE'),
        ARRAY(SELECT nspname::text FROM pg_namespace),
        ARRAY(
            SELECT relname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
            WHERE nspname = current_schema
        )
"""


class Schemas(NamedTuple):
    home: str
    tables: str


def choose(conn: Any, name: str) -> Schemas:
    """Raises StoreError if the server or the database is unfit."""
    if (version := conn.info.server_version // 10000) < OLDEST_VERSION:
        raise StoreError(f"{name}: PostgreSQL {OLDEST_VERSION} or later is needed, not {version}")
    home, user, encoding, may_create, schemas, at_home = conn.execute(_SURVEY).fetchone()
    if encoding != "UTF8":
        raise StoreError(
            f"{name} has the encoding {encoding}, which cannot hold all text. "
            "Use a database that was created with ENCODING 'UTF8'"
        )
    if home is None:
        raise StoreError(f"{name}: no schema in the search path exists, or is open to {user}")
    private = (
        _PRIVATE
        if home == "public"
        else f"{_PRIVATE}_{home}".encode()[:63].decode("utf-8", "ignore")
    )
    if _SIGNATURE.issubset(at_home):
        return Schemas(home, home)
    if may_create or private in schemas:
        return Schemas(home, private)
    if {"alembic_version", "search", *metadata.tables}.isdisjoint(at_home):
        return Schemas(home, home)
    raise StoreError(
        f"{name}: the schema {home} has tables with the names of acp-host's, and {user} may not "
        "create another. Have it made: "
        f"CREATE SCHEMA {quoted(private)} AUTHORIZATION {quoted(user)}"
    )


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
