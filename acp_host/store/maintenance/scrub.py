"""Clearing a SQLite file of what deleting leaves behind, in short steps, while hosts go on."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from io import FileIO
from pathlib import Path
from typing import Final

from sqlalchemy import Connection

from acp_host.store.database import execute
from acp_host.store.errors import StoreError
from acp_host.store.maintenance.worker import Worker
from acp_host.store.sqlite import Sqlite
from acp_host.store.sqlite_files import WAL_BYTES

_PAGES_AT_ONCE: Final = 200
_TERMS_AT_ONCE: Final = 4000
_READ_AT_ONCE: Final = 4 * 1024 * 1024
# From "Database File Format" in SQLite's documentation: a b-tree page's header by its first byte.
_HEADER_BYTES: Final = {2: 12, 5: 12, 10: 8, 13: 8}
_MOST_PAGES: Final = 2 << 24  # beyond them, an overflow page could begin with such a byte too
_LOCK_BYTE: Final = 1 << 30

# The words under keys that neither a session nor another worker has.
_DOOMED: Final = """
    CREATE TEMP TABLE doomed AS SELECT doc, group_concat(term, ' ') FROM temp.words
    WHERE doc >> 32 NOT IN (
        SELECT key FROM sessions UNION ALL SELECT session FROM detached WHERE worker <> ?
    ) GROUP BY doc
"""


class Scrubber:
    def __init__(self, worker: Worker, patience: float) -> None:
        assert isinstance(worker.database, Sqlite)
        self._database = worker.database
        self._worker = worker
        self._patience = patience

    @contextmanager
    def sparing_room(self) -> Iterator[None]:
        """On a full disk, free pages are not zeroed through the WAL, but only cut off the file."""
        with self._database.read() as conn:
            spares = self._database.is_short_of_room and _pragma(conn, "auto_vacuum")
        self._set(f"secure_delete = {'FAST' if spares else 'ON'}")
        try:
            yield
            self._shrink()
        finally:
            self._set("secure_delete = ON")

    def scrub(self, rewrite: bool) -> None:
        self._unindex()
        # Forgotten words stay in the index until all of its segments are merged into one.
        with self._worker.write() as conn:
            _merge_index(conn, -_PAGES_AT_ONCE)
        self._worker.repeat(partial(_merge_index, pages=_PAGES_AT_ONCE))
        self._shrink()
        with self._database.explained(), self._database.engine.connect() as conn:
            if rewrite := rewrite or _pragma(conn, "page_count") >= _MOST_PAGES:
                execute(conn, "VACUUM")
        # Twice, because a host's write can move a page into the part that has been done.
        for _ in range(0 if rewrite else 2):
            self._clear_gaps()
        if not self._database.files.wal.exists():  # as in a backup that no host has opened
            return
        self._set("journal_size_limit = 0")
        try:
            self._patiently(self._restart_wal)
        finally:
            self._set(f"journal_size_limit = {WAL_BYTES}")

    def _shrink(self) -> None:
        """A step to each transaction: in a longer one, the pages would spill into the WAL."""
        self._worker.repeat(_return_pages, shift=0)

    def _set(self, pragma: str) -> None:
        with self._database.write() as conn:
            execute(conn, f"PRAGMA {pragma}").fetchall()

    def _unindex(self) -> None:
        """FTS5 must be told a row's words to forget them. The index itself knows them best."""

        def forget(conn: Connection, some: tuple[int, str]) -> None:
            cursor = conn.connection.cursor()
            # It counts a row less at each delete, and takes fewer than none for damage.
            cursor.execute("INSERT INTO search (rowid, terms) VALUES (?, '')", some[:1])
            cursor.execute(
                "INSERT INTO search (search, rowid, terms) VALUES ('delete', ?, ?)", some
            )

        def slices(conn: Connection) -> Iterator[tuple[int, str]]:
            for key, words in execute(conn, "SELECT * FROM temp.doomed"):
                terms = words.split(" ")
                for start in range(0, len(terms), _TERMS_AT_ONCE):
                    yield key, " ".join(terms[start : start + _TERMS_AT_ONCE])

        with self._database.explained(), self._database.engine.connect() as conn:
            conn.detach()
            execute(conn, "CREATE VIRTUAL TABLE temp.words USING fts5vocab(main, search, instance)")
            conn.connection.cursor().execute(_DOOMED, [self._worker.id])
            self._worker.each(slices(conn), forget)

    def _clear_gaps(self) -> None:
        """Zero the unused middle of each b-tree page.

        When SQLite moves a row to another page, it leaves a copy there, which even `secure_delete`
        never finds. Nothing reads those bytes. VACUUM would drop them too, but stops every host.
        """
        file, start = _kept_open(self._database.path, self._database.path.stat().st_ino), 0

        def clear_next() -> bool:
            nonlocal start
            with self._worker.write() as conn:
                # With the lock held and the WAL all copied, nothing else can write to the file.
                if not self._database.copy_wal():
                    return False
                if _clear_part(file, start):
                    _touch(conn)  # so that no connection writes a page back from its cache
                    execute(conn, "PRAGMA shrink_memory")
            start += _READ_AT_ONCE
            return True

        while start < os.fstat(file.fileno()).st_size:
            self._patiently(clear_next)
        os.fsync(file.fileno())

    def _restart_wal(self) -> bool:
        """The commit after a whole checkpoint starts the WAL again, and cuts the rest of it off."""
        with self._worker.write():
            self._database.copy_wal()
        with self._database.write() as conn:
            before = self._wal_header()
            _touch(conn)
        return self._wal_header() != before

    def _wal_header(self) -> bytes:
        with self._database.files.wal.open("rb") as wal:
            return wal.read(32)

    def _patiently(self, attempt: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._patience
        while not attempt():
            if time.monotonic() > deadline:
                raise StoreError(
                    "Another program has a transaction open, so the files still hold erased "
                    "content. End it, then run `acp-host purge --finish`"
                )
            time.sleep(0.02)


@cache
def _kept_open(path: Path, inode: int) -> FileIO:
    """For good: closing it would drop all of this process's locks on the database."""
    return FileIO(os.open(path, os.O_RDWR | getattr(os, "O_BINARY", 0)), "r+", closefd=False)


def _clear_part(file: FileIO, start: int) -> bool:
    """Returns whether there was anything to clear."""
    file.seek(0)
    header = file.read(100)
    size = int.from_bytes(header[16:18]) if header[16] else 65536
    # Pointer maps, which auto_vacuum keeps at regular intervals, can begin like a b-tree page.
    interval = (size - header[20]) // 5 + 1 if any(header[52:56]) else 0
    file.seek(start)
    data, found = file.read(_READ_AT_ONCE), False
    for offset in range(0 if start else size, len(data) - size + 1, size):
        if not (first := _HEADER_BYTES.get(data[offset])):
            continue
        number = (start + offset) // size + 1
        follows_lock_page = start + offset == _LOCK_BYTE + size
        if interval and (number - 2) % interval in (0, follows_lock_page):
            continue
        first += 2 * int.from_bytes(data[offset + 3 : offset + 5])
        end = int.from_bytes(data[offset + 5 : offset + 7]) or 65536
        if first < end <= size and data.count(0, offset + first, offset + end) < end - first:
            file.seek(start + offset + first)
            found = bool(file.write(bytes(end - first)))
    return found


def _touch(conn: Connection) -> None:
    """Write, and change nothing."""
    execute(conn, f"PRAGMA user_version = {_pragma(conn, 'user_version')}")


def _merge_index(conn: Connection, pages: int) -> bool:
    (before,) = execute(conn, "SELECT total_changes()").fetchone()
    execute(conn, f"INSERT INTO search (search, rank) VALUES ('merge', {pages})")
    (after,) = execute(conn, "SELECT total_changes()").fetchone()
    return bool(after - before > 1)


def _return_pages(conn: Connection) -> bool:
    before = _pragma(conn, "freelist_count")
    for _ in range(min(before, _PAGES_AT_ONCE)):  # the driver runs only a statement's first step
        execute(conn, "PRAGMA incremental_vacuum(1)").close()
    return 0 < _pragma(conn, "freelist_count") < before


def _pragma(conn: Connection, name: str) -> int:
    return int(execute(conn, f"PRAGMA {name}").fetchall()[0][0])
