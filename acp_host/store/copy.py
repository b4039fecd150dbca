"""Writing entries that are already numbered, for forks, imports and redactions."""

from collections.abc import Iterable, Iterator
from typing import Final

from sqlalchemy import Connection

from acp_host.conversation.events import Entry, Run
from acp_host.store.append import Batch, Tip, append
from acp_host.store.database import Database
from acp_host.store.errors import ConflictError
from acp_host.store.indexing import AT_ONCE

# A batch keeps other writers waiting for some tens of milliseconds.
_ENTRIES: Final = 512
_CHUNKS: Final = 8192


def write_entries(database: Database, conn: Connection, tip: Tip, entries: Iterable[Entry]) -> None:
    """Append entries that are already numbered, in bounded batches."""
    for batch in batches(entries):
        if append(database, conn, [Batch(tip, batch)])[0]:
            raise ConflictError(f"Session {tip.session_id} exists already, or has changed")


def batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        more = sum(map(len, entry.texts)) if isinstance(entry, Run) else len(entry.raw)
        if batch and (
            size + more > AT_ONCE or len(batch) >= _ENTRIES or entry.seq - batch[0].seq > _CHUNKS
        ):
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += more
    if batch:
        yield batch
