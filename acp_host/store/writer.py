"""Group commit: one transaction for all that a process's sessions produced since the last."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Final

from acp_host.store.append import Batch, append
from acp_host.store.database import Database
from acp_host.store.errors import ConflictError, StoreError
from acp_host.store.journal import Journal
from acp_host.tasks import Signal, logger

# The least time between commits that hold only streamed text, which would otherwise take more of
# the processor than producing the text does.
_STREAM_INTERVAL: Final = 0.004
_CLOSED: Final = "The store is closed"


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[Journal, None] = {}
        self._work = Signal()
        self._urgent = False
        self._closing = False
        self._last_start = 0.0
        self._thread = ThreadPoolExecutor(1)  # its own, which a backend's threads cannot starve
        self.commits = 0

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
        batches: dict[Batch, Journal] = {}
        try:
            while True:
                await self._work.until(lambda: self._waiting or self._closing)
                if not self._waiting:
                    return
                await self._gather()
                if batches := self._take():
                    await self._write(batches)
                    batches = {}
        finally:
            # An event loop that ends cancels this task, while others may still wait for it.
            self._closing = True
            self._thread.shutdown()
            for journal in [*batches.values(), *self._waiting]:
                journal.fail(StoreError(_CLOSED))

    async def _write(self, batches: dict[Batch, Journal]) -> None:
        # The next batch gathers on the event loop while this one is written.
        failures = await asyncio.wrap_future(self._thread.submit(self._commit, list(batches)))
        self.commits += 1
        for batch, journal in batches.items():
            try:
                if batch in failures:
                    journal.fail(failures[batch])
                else:
                    journal.saved(batch)
            except Exception:
                logger.exception("Could not pass on a commit")

    async def _gather(self) -> None:
        if not self._urgent and (rest := self._last_start + _STREAM_INTERVAL - monotonic()) > 0:
            timer = asyncio.get_running_loop().call_later(rest, self.hurry)
            await self._work.until(lambda: self._urgent)
            timer.cancel()
        self._urgent, self._last_start = False, monotonic()

    def _take(self) -> dict[Batch, Journal]:
        # A session's old and new writers take turns, so that the database can tell them apart.
        firsts: dict[str, Journal] = {}
        for journal in list(self._waiting):
            if firsts.setdefault(journal.tip.session_id, journal) is journal:
                del self._waiting[journal]
        return {journal.take(): journal for journal in firsts.values() if not journal.failure}

    def _commit(self, batches: list[Batch]) -> dict[Batch, StoreError]:
        try:
            with self._database.write() as conn:
                refused = append(self._database, conn, batches)
        except StoreError as error:
            return dict.fromkeys(batches, error)
        except Exception as error:
            logger.exception("Could not commit")
            return dict.fromkeys(batches, StoreError(f"Could not commit: {error!r}"))
        return {
            batch: ConflictError(f"Another writer has session {batch.tip.session_id}")
            for batch in refused
        }
