"""Core statements on the hot path, compiled once and run on the driver's own cursor.

Executing through Core costs tens of microseconds a statement and a few more per row, which is
more than the database itself takes for most of ours.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import ClauseElement, ColumnElement, Connection, Table, bindparam, insert, update


class Statement:
    def __init__(self, statement: ClauseElement) -> None:
        self._statement = statement
        self._compiled: dict[str, str] = {}

    def run(self, conn: Connection, **params: Any) -> Any:
        cursor = conn.connection.cursor()
        cursor.execute(self._sql(conn), params)
        return cursor

    def run_many(self, conn: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
        if len(rows) == 1:
            self.run(conn, **rows[0])
        elif rows:
            conn.connection.cursor().executemany(self._sql(conn), rows)

    def _sql(self, conn: Connection) -> str:
        sql = self._compiled.get(conn.dialect.name)
        if sql is None:
            sql = str(self._statement.compile(dialect=conn.dialect))
            self._compiled[conn.dialect.name] = sql
        return sql


def inserting(table: Table, *names: str) -> Statement:
    """Insert the named columns, or all of them."""
    values: dict[str, Any] = {name: bindparam(name) for name in names or table.c.keys()}
    return Statement(insert(table).inline().values(values))


def updating(table: Table, *names: str) -> Statement:
    """Set the named columns of the row with a given primary key."""
    found: list[ColumnElement[bool]] = [c == bindparam(c.name) for c in table.primary_key]
    values: dict[str, Any] = {name: bindparam(name) for name in names}
    return Statement(update(table).where(*found).values(values))
