"""Adds text to the full-text index: a little in each commit, and the rest in steps of its own."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Final

from sqlalchemy import Connection, bindparam, select, text

from acp_host.store import history
from acp_host.store.database import Database, Reindex
from acp_host.store.statement import Statement
from acp_host.store.tables import entities, unindexed
from acp_host.store.terms import searchable, slice_end, terms

AT_ONCE: Final = 64 * 1024  # characters; some 25 ms if every word is new
# Beyond that. Or a commit of many sessions would defer more than the steps can ever catch up with.
_EACH_SESSION: Final = 4096
_ROWS_AT_ONCE: Final = 128

# An entity's key, the head of its session, its searchable text, and whether it had another.
Text = tuple[int, int, str, bool]

_DEFER = Statement(
    text(
        "INSERT INTO unindexed VALUES (:key, :version, 0)"
        " ON CONFLICT (key) DO UPDATE SET version = excluded.version, done = 0"
    )
)
_AS_READ: Final = "WHERE key = :key AND version = :version AND done = :done"
_ADVANCE = Statement(text(f"UPDATE unindexed SET done = :reached {_AS_READ}"))
_FINISH = Statement(text(f"DELETE FROM unindexed {_AS_READ}"))
_ENTITY = Statement(select(entities).where(entities.c.key == bindparam("key")))


def index_or_defer(database: Database, conn: Connection, texts: Sequence[Text]) -> None:
    room, now, later, used = AT_ONCE, [], [], Counter[int]()
    for key, version, words, replaces in texts:
        used[key >> 32] += len(words)
        if len(words) <= room or used[key >> 32] <= _EACH_SESSION:
            room -= len(words)
            now.append(Reindex(key, terms(words), replaces))
        else:
            later.append({"key": key, "version": version})
    if now:
        database.reindex(conn, now)
    if later:
        _DEFER.run_many(conn, later)
        database.has_unindexed = True


class Indexer:
    """Takes up what any process has deferred."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._long: dict[tuple[int, int], str] = {}  # the text that it is in the middle of

    def step(self) -> bool:
        """Returns whether there was anything to do."""
        database, room, parts = self._database, AT_ONCE, []
        with database.read() as conn:
            for row in conn.execute(select(unindexed).order_by("key").limit(_ROWS_AT_ONCE)).all():
                words = self._text_of(conn, row)
                end = slice_end(words, row.done + room)
                # They overlap, for the pairs of characters in scripts that have no spaces.
                found = terms(words[max(row.done - 1, 0) : end])
                parts.append((row, end if end < len(words) else None, found))
                if (room := room - (end - row.done)) <= 0:
                    break
        if not parts:
            self._long = {}
            return False
        with database.write_aside() as conn:
            taken = []
            for row, done, found in parts:
                # It may have changed, or been purged, since it was read.
                change = _FINISH if done is None else _ADVANCE
                if change.run(conn, **row._asdict(), reached=done).rowcount:
                    taken.append(Reindex(row.key, found, replaces=not row.done))
            database.reindex(conn, taken)
        return True

    def _text_of(self, conn: Connection, row: Any) -> str:
        if (name := (row.key, row.version)) not in self._long:
            stored = next(iter(_ENTITY.run(conn, key=row.key).fetchall()), None)
            self._long = {name: searchable(history.stored_entity(conn, stored)) if stored else ""}
        return self._long[name]
