"""Core statements on the hot path, compiled once and run on the driver's own cursor.

Executing through Core costs tens of microseconds a statement and a few more per row, which is
more than the database itself takes for most of ours.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Connection,
    Table,
    bindparam,
    insert,
    text,
    update,
)

from acp_host.codec import dumps_text

PAGE_ROWS: Final = 1024
PAGE_BYTES: Final = 2 * 1024 * 1024
_WORTH_BULK: Final = 16
_TOO_BIG: Final = 2 * 1024 * 1024  # to be worth copying into an array and out again

# For SQLite, which would otherwise write `value` out afresh wherever it is used.
EACH_ROW: Final = "WITH each_row AS MATERIALIZED (SELECT value FROM json_each(:rows))"


class Statement:
    def __init__(self, statement: ClauseElement | None = None, **by_dialect: ClauseElement) -> None:
        self._statements = {"sqlite": statement, "postgresql": statement} | by_dialect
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
            statement = self._statements[conn.dialect.name]
            assert statement is not None
            sql = str(statement.compile(dialect=conn.dialect))
            self._compiled[conn.dialect.name] = sql
        return sql


def page_of(rows: str, columns: str, weight: str) -> Statement:
    """The first rows of a query, by `key`, for a caller who stops once they weigh `PAGE_BYTES`.

    PostgreSQL sends all that is selected, so it is told where to stop too.
    """
    limited = f"{rows} ORDER BY key LIMIT {PAGE_ROWS}"
    before = f"sum({weight}) OVER (ORDER BY key ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    weighed = f"SELECT *, {before} AS before FROM ({limited}) limited"
    light = f"SELECT {columns} FROM ({weighed}) weighed WHERE coalesce(before, 0) <= {PAGE_BYTES}"
    return Statement(sqlite=text(limited), postgresql=text(f"{light} ORDER BY key"))


class BulkInsert(Statement):
    """Inserts many rows as one JSON array, so that the database works on without the GIL."""

    def __init__(self, table: Table) -> None:
        names = table.c.keys()
        super().__init__(_insert(table, names))
        insert_from = f"INSERT INTO {table.name} ({', '.join(names)}) SELECT"
        members = ", ".join(f"json_extract(value, '$.{name}')" for name in names)
        bulk = {
            "sqlite": f"{EACH_ROW} {insert_from} {members} FROM each_row",
            "postgresql": f"{insert_from} {', '.join(names)}"
            f" FROM json_populate_recordset(CAST(NULL AS {table.name}), CAST(:rows AS json))",
        }
        self._bulk = Statement(**{dialect: text(sql) for dialect, sql in bulk.items()})

    def run_many(self, conn: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
        if len(rows) < _WORTH_BULK or _text_size(rows) > _TOO_BIG:
            super().run_many(conn, rows)
        else:
            self._bulk.run(conn, rows=dumps_text(rows))


def _text_size(rows: Sequence[Mapping[str, Any]]) -> int:
    return sum([len(row["body"] or "") + len(row["text"] or "") for row in rows])


def _insert(table: Table, names: Iterable[str]) -> ClauseElement:
    values: dict[str, Any] = {name: bindparam(name) for name in names}
    return insert(table).inline().values(values)


def inserting(table: Table, *names: str) -> Statement:
    """Insert the named columns, or all of them."""
    return Statement(_insert(table, names or table.c.keys()))


def updating(table: Table, *names: str) -> Statement:
    """Set the named columns of the row with a given primary key."""
    found: list[ColumnElement[bool]] = [c == bindparam(c.name) for c in table.primary_key]
    values: dict[str, Any] = {name: bindparam(name) for name in names}
    return Statement(update(table).where(*found).values(values))
