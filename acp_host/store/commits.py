"""One order across sessions: the position of each commit, and what it added to which log.

Each commit leaves a row. So that those do not outgrow the chunks that they stand for, many are
later merged into one, which is compressed. No position changes in that.
"""

import zlib
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Final, NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, select

from acp_host.codec import dumps, dumps_text
from acp_host.store.damage import stored_json
from acp_host.store.database import Database
from acp_host.store.statement import Statement
from acp_host.store.tables import commits

_ROWS_AT_ONCE: Final = 256
_SPANS_AT_ONCE: Final = 4096
_MERGED_ROWS: Final = 2048
_LATER = Statement(
    select(commits)
    .where(commits.c.position > bindparam("after"))
    .order_by(commits.c.position)
    .suffix_with(f"LIMIT {_ROWS_AT_ONCE}")
)


class Span(NamedTuple):
    """Some events of one session. With `first` 0 there are none, and yet it has changed.

    `last` is then the ID of its purge, or else 0.
    """

    position: int
    session: int
    first: int
    last: int


def record(database: Database, conn: Connection, spans: Sequence[tuple[int, int, int]]) -> int:
    """Give this transaction's (session, first, last) a position, and wake other processes."""
    position = database.add_commit(conn, dumps_text(spans))
    database.notify(conn, [span[0] for span in spans])
    return position


def mark(database: Database, conn: Connection, sessions: Iterable[int]) -> None:
    """Tell other processes that something other than these sessions' logs has changed."""
    if spans := [(session, 0, 0) for session in sessions]:
        record(database, conn, spans)


def spans_after(conn: Connection, after: int, horizon: int) -> list[Span]:
    """The spans of the next commits, as far as `Database.horizon`. Empty at the end."""
    found: list[Span] = []
    cursor = _LATER.run(conn, after=after)
    for position, spans, merged in cursor:
        some = _unmerged(merged) if merged else [Span(position, *s) for s in stored_json(spans)]
        found += (span for span in some if after < span.position <= horizon)
        if len(found) >= _SPANS_AT_ONCE:
            break
    cursor.close()
    return found


def merge(conn: Connection, horizon: int) -> None:
    """Merge the rows since the last merge, unless another process has just done so."""
    position = commits.c.position
    latest = select(position).where(commits.c.spans.is_(None)).order_by(position.desc()).limit(1)
    later = position > func.coalesce(latest.scalar_subquery(), 0)
    due = select(position).where(later, position <= horizon).order_by(position).limit(_MERGED_ROWS)
    taken = delete(commits).where(position.in_(due), commits.c.merged.is_(None))
    rows = sorted(conn.execute(taken.returning(position, commits.c.spans)))
    if rows:
        conn.execute(commits.insert(), {"position": rows[-1][0], "merged": _merged(rows)})


def _merged(rows: Sequence[tuple[int, str]]) -> bytes:
    """Each column apart, and as differences, which are mostly 0 or 1."""
    steps, sessions, gaps, lengths = [], [], [], []
    previous, heads = 0, dict[int, int]()
    for position, spans in rows:
        for session, first, last in stored_json(spans):
            steps.append(position - previous)
            sessions.append(session)
            gaps.append(first - heads.get(session, 0))
            lengths.append(last - first)
            previous, heads[session] = position, last
    return zlib.compress(dumps([steps, sessions, gaps, lengths]))


def _unmerged(merged: bytes) -> list[Span]:
    steps, *columns = stored_json(zlib.decompress(merged))
    spans, heads = [], dict[int, int]()
    for position, session, gap, length in zip(accumulate(steps), *columns, strict=True):
        first = heads.get(session, 0) + gap
        heads[session] = first + length
        spans.append(Span(position, session, first, first + length))
    return spans
