"""Group commit: one transaction for all that a process's sessions produced since the last."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Final

from acp_host.store.append import Batch, Tip, append
from acp_host.store.database import REST, Database
from acp_host.store.errors import ConflictError, StoreError, UnavailableError
from acp_host.store.journal import Journal
from acp_host.store.sessions import load_tip
from acp_host.store.upkeep import Upkeep
from acp_host.tasks import Signal, Tasks, logger

# The least time between commits that hold only streamed text, which would otherwise take more of
# the processor than producing the text does.
_STREAM_INTERVAL: Final = 0.004
_HEAVY: Final = 2 * 1024 * 1024
_CATCHING_UP: Final = 0.1  # seconds for all who waited behind a heavy batch, before its upkeep
_CLOSED: Final = "The store is closed"


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[Journal, None] = {}
        self._taken: dict[str, Journal] = {}  # those that are being committed, by session
        self._work = Signal()
        self._urgent = False
        self._closing = False
        self._last_start = 0.0
        self._thread = ThreadPoolExecutor(1)  # its own, which a backend's threads cannot starve
        self._aside_thread = ThreadPoolExecutor(1)  # for heavy batches and upkeep
        self._aside = Tasks()
        self._upkeep = Upkeep(database)
        self._tidying: asyncio.Task[None] | None = None
        self.commits = 0
        self.last_streamed: Journal | None = None

    def schedule(self, journal: Journal) -> None:
        if self._closing:
            raise StoreError(_CLOSED)
        self._waiting[journal] = None
        self._work.notify()

    def hurry(self) -> None:
        """Commit what is waiting as soon as possible."""
        self._urgent = True
        self._work.notify()

    def close(self) -> None:
        """Let `run` return once it has committed what is waiting."""
        self._closing = True
        self.hurry()

    async def run(self) -> None:
        try:
            while True:
                await self._work.until(lambda: self._ready() or (self._closing and not self._taken))
                if not self._waiting:
                    return
                await self._gather()
                batches = self._take()
                for batch in [*filter(_goes_aside, batches)]:
                    self._aside.spawn(self._write_aside(batch, batches.pop(batch)))
                if batches:
                    await self._write(batches)
        finally:
            # An event loop that ends cancels this task, while others may still wait for it.
            self._closing = True
            self._aside.cancel()
            if self._tidying:
                self._tidying.cancel()
            self._thread.shutdown()
            self._aside_thread.shutdown()
            for journal in [*self._taken.values(), *self._waiting]:
                journal.fail(StoreError(_CLOSED))

    def _ready(self) -> bool:
        return any(journal.tip.session_id not in self._taken for journal in self._waiting)

    async def _write_aside(self, batch: Batch, journal: Journal) -> None:
        # Others have just waited while it was parsed. On SQLite they will wait for it again.
        await asyncio.sleep(4 * _STREAM_INTERVAL)
        await self._write({batch: journal})

    async def _write(self, batches: dict[Batch, Journal]) -> None:
        # The next batch gathers on the event loop while this one is written.
        names = [journal.tip.session_id for journal in batches.values()]
        thread = self._aside_thread if _goes_aside(next(iter(batches))) else self._thread
        failures = await asyncio.wrap_future(thread.submit(self._commit, list(batches)))
        if thread is self._aside_thread:  # passing it on is slow too, so those who waited go first
            await asyncio.sleep(8 * _STREAM_INTERVAL)
        for name in names:
            del self._taken[name]
        self._work.notify()
        self.commits += 1
        for batch, journal in batches.items():
            try:
                if batch in failures:
                    journal.fail(failures[batch])
                else:
                    journal.saved(batch)
            except Exception:
                logger.exception("Could not pass on a commit")
        if self._upkeep.is_due and (self._tidying is None or self._tidying.done()):
            self._tidying = asyncio.create_task(self._tidy(thread is self._aside_thread))

    async def _tidy(self, after_heavy: bool) -> None:
        await asyncio.sleep(_CATCHING_UP * after_heavy)
        while self._upkeep.is_due:
            await asyncio.sleep(REST)  # the clients of the last commit come first
            await asyncio.wrap_future(self._aside_thread.submit(self._upkeep.step))

    async def _gather(self) -> None:
        if not self._urgent and (rest := self._last_start + _STREAM_INTERVAL - monotonic()) > 0:
            timer = asyncio.get_running_loop().call_later(rest, self.hurry)
            await self._work.until(lambda: self._urgent)
            timer.cancel()
        self._urgent, self._last_start = False, monotonic()

    def _take(self) -> dict[Batch, Journal]:
        # A session's old and new writers take turns, so that the database can tell them apart.
        batches = {}
        for journal in list(self._waiting):
            if (name := journal.tip.session_id) not in self._taken:
                del self._waiting[journal]
                if not journal.failure:
                    self._taken[name] = batches[journal.take()] = journal
        return batches

    def _commit(self, batches: list[Batch]) -> dict[Batch, StoreError]:
        heads = [batch.tip.state.head for batch in batches]
        database = self._database
        try:
            is_aside = _goes_aside(batches[0])
            with database.write_aside() if is_aside else database.write(tidily=False) as conn:
                refused, position = append(database, conn, batches)
        except Exception as error:
            if len(batches) > 1 and not isinstance(error, UnavailableError):
                return self._commit_apart(batches, heads)
            if not isinstance(error, StoreError):
                logger.exception("Could not commit")
                error = StoreError(f"Could not commit: {error!r}")
            return dict.fromkeys(batches, error)
        self._upkeep.note(batches, position)
        return {batch: _conflict(batch) for batch in refused}

    def _commit_apart(self, batches: list[Batch], heads: list[int]) -> dict[Batch, StoreError]:
        """By halves, so that a bad batch fails alone."""
        failures: dict[Batch, StoreError] = {}
        for batch, head in zip(batches, heads, strict=True):
            try:
                self._rewind(batch, head)
            except StoreError as error:
                failures[batch] = error
        rest = [batch for batch in batches if batch not in failures]
        for some in filter(None, (rest[: len(rest) // 2], rest[len(rest) // 2 :])):
            failures |= self._commit(some)
        return failures

    def _rewind(self, batch: Batch, head: int) -> None:
        tip = batch.tip
        with self._database.read() as conn:
            new = Tip(tip.session_id, unlisted=batch.withheld)
            stored = load_tip(conn, tip.session_id) if head else new
        if stored.state.head != head:
            raise _conflict(batch)
        tip.return_to(stored)


def _conflict(batch: Batch) -> ConflictError:
    return ConflictError(f"Another writer has session {batch.tip.session_id}")


def _goes_aside(batch: Batch) -> bool:
    """Whether it is committed on its own, so that other sessions need not wait for it."""
    return batch.weight > _HEAVY
