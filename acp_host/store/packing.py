"""Chunks of text, many to a row, and the tail in which they wait until there are many.

A model sends a chunk every 20 ms or so, and so a commit has one or two from each of many sessions.
In `events` each would dirty a page of its own. So they go to the end of `tail`, and are packed into
`events` later. The tail has several lanes, so that a reader scans, and a packing moves, only one.

A packed row's `text` is a JSON array. Its `at` is the first chunk's time, counted from that of row
`ref`. Its `times`, if they differ, have two characters for each chunk's distance from the first.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Final

from sqlalchemy import Connection, text

from acp_host.codec import Json, dumps_text, loads
from acp_host.store.damage import stored_json
from acp_host.store.errors import ConflictError
from acp_host.store.statement import EACH_ROW, BulkInsert, Statement
from acp_host.store.tables import events

LANES: Final = 8
TAIL_CHUNKS: Final = 32  # a longer run is worth a row in `events` at once
_TAIL_TEXT: Final = 2048
_PACKED_TEXT: Final = 256 * 1024
_PACKED_AT_ONCE: Final = 4096
_DIGITS: Final = [chr(35 + value) for value in range(90)]  # the views know these numbers too
_TIMES: Final = [high + low for high in _DIGITS for low in _DIGITS]
_DISTANCES: Final = {spelling: distance for distance, spelling in enumerate(_TIMES)}

# The key of the last chunk, the time, `ref`, and the texts of chunks that came together.
MoreText = tuple[int, int, int, list[str]]

INSERT_EVENTS: Final = BulkInsert(events)
_TAIL_COLUMNS: Final = "tail (lane, position, key, at, ref, text, chunks)"
_INSERT_TAIL = Statement(
    sqlite=text(
        f"{EACH_ROW} INSERT INTO {_TAIL_COLUMNS}"
        f" SELECT (json_extract(value, '$[0]') >> 32) % {LANES}, :position,"
        " json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),"
        " json_extract(value, '$[3]'), json_array_length(value, '$[3]') FROM each_row"
    ),
    postgresql=text(
        f"INSERT INTO {_TAIL_COLUMNS} SELECT mod(CAST(run ->> 0 AS bigint) >> 32, {LANES}),"
        " :position, CAST(run ->> 0 AS bigint), CAST(run ->> 1 AS bigint),"
        " CAST(run ->> 2 AS bigint), run ->> 3, json_array_length(run -> 3)"
        " FROM json_array_elements(CAST(:rows AS json)) run"
    ),
)
_OLDEST: Final = (
    "SELECT position, '[' || key || ',' || at || ',' || ref || ',' || text || ']' AS run FROM tail"
    " WHERE lane = :lane AND position <= :horizon AND position <= coalesce((SELECT position"
    f" FROM tail WHERE lane = :lane ORDER BY position LIMIT 1 OFFSET {_PACKED_AT_ONCE}), :horizon)"
)
# One value, because each row that SQLite hands over has to wait for the GIL.
_READ_OLDEST = Statement(
    sqlite=text(f"SELECT group_concat(run), max(position) FROM ({_OLDEST})"),
    postgresql=text(f"SELECT string_agg(run, ','), max(position) FROM ({_OLDEST}) oldest"),
)
_DELETE = Statement(text("DELETE FROM tail WHERE lane = :lane AND position <= :until"))


def lane_of(session: int) -> int:
    return session % LANES


def fits_tail(runs: Sequence[MoreText]) -> bool:
    chunks = [chunk for run in runs for chunk in run[3]]
    return len(chunks) <= TAIL_CHUNKS and len("".join(chunks)) <= _TAIL_TEXT


def add_to_tail(conn: Connection, position: int, runs: Sequence[MoreText]) -> None:
    if runs:
        _INSERT_TAIL.run(conn, position=position, rows=dumps_text(runs))


def pack_lane(conn: Connection, lane: int, horizon: int) -> None:
    """Move a lane's oldest rows into `events`. Raises StoreError if another process did first."""
    oldest, until = _READ_OLDEST.run(conn, lane=lane, horizon=horizon).fetchone()
    if oldest:
        runs = sorted(loads(f"[{oldest}]"))
        INSERT_EVENTS.run_many(conn, list(packed_rows(runs)))
        if _DELETE.run(conn, lane=lane, until=until).rowcount != len(runs):
            raise ConflictError("The tail changed while it was being packed")


def packed_rows(runs: Iterable[MoreText]) -> Iterator[Json]:
    """Rows of `events` for runs that are in the order of their keys."""
    last = start = ref = size = 0
    texts: list[str] = []
    times: list[str] = []
    for key, at, its_ref, more in runs:
        follows = key - len(more) == last and its_ref == ref
        if not (follows and 0 <= at - start < len(_TIMES) and size < _PACKED_TEXT):
            if texts:
                yield _row(last, start, ref, texts, times)
            start, ref, size, texts, times = at, its_ref, 0, [], []
        last = key
        texts += more
        size += len("".join(more))
        times.append(_TIMES[at - start] * len(more))
    if texts:
        yield _row(last, start, ref, texts, times)


def _row(key: int, at: int, ref: int, texts: list[str], times: list[str]) -> Json:
    spelled = "".join(times)
    row = {"key": key, "at": at, "ref": ref, "text": dumps_text(texts), "chunks": len(texts)}
    unused = dict.fromkeys(("turn", "kind", "message_id", "actor", "body"))
    return row | unused | {"times": spelled if spelled.strip(_DIGITS[0]) else None}


def unpacked(packed: str, times: str | None) -> list[tuple[int, list[str]]]:
    """The texts that came together, each with their distance in time from the first."""
    texts = stored_json(packed)
    if not times:
        return [(0, texts)]
    found, start = [], 0
    for spelling, same in groupby(map(str.__add__, times[::2], times[1::2], strict=True)):
        end = start + len([*same])
        found.append((_DISTANCES[spelling], texts[start:end]))
        start = end
    return found
