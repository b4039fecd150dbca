"""Alembic's entry point. A host passes its own connection; developers get one from alembic.ini."""

from alembic import context
from sqlalchemy import Connection, create_engine

from acp_host.store.tables import metadata


def is_declared(name: str | None, kind: str, parents: object) -> bool:
    """The full-text index differs by database, so `tables.py` does not describe it."""
    return not (kind == "table" and (name or "").startswith("search"))


def migrate(connection: Connection) -> None:
    for index in (index for table in metadata.tables.values() for index in table.indexes):
        index.dialect_options["postgresql"]["where"] = index.dialect_options["sqlite"]["where"]
    context.configure(connection=connection, target_metadata=metadata, include_name=is_declared)
    with context.begin_transaction():
        context.run_migrations()


if (given := context.config.attributes.get("connection")) is not None:
    migrate(given)
else:
    with create_engine(context.config.get_main_option("sqlalchemy.url", "")).begin() as own:
        migrate(own)
