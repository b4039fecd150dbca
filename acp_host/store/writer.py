"""Group commit: one transaction for all that a process's sessions produced since the last."""

import anyio.to_thread

from acp_host.store.append import Batch, append
from acp_host.store.database import Database
from acp_host.store.errors import ConflictError, StoreError
from acp_host.store.journal import Journal
from acp_host.tasks import Signal, logger


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[Journal, None] = {}
        self._work = Signal()
        self._closing = False
        self.commits = 0

    def schedule(self, journal: Journal) -> None:
        if self._closing:
            raise StoreError("The store is closed")
        self._waiting[journal] = None
        self._work.notify()

    def close(self) -> None:
        """Let `run` return once it has committed what is waiting."""
        self._closing = True
        self._work.notify()

    async def run(self) -> None:
        thread = anyio.CapacityLimiter(1)  # its own, so that a backend's threads cannot starve it
        while True:
            await self._work.until(lambda: self._waiting or self._closing)
            if not self._waiting:
                return
            waiting, self._waiting = self._waiting, {}
            batches = {journal.take(): journal for journal in waiting if not journal.failure}
            if not batches:
                continue
            # The next batch gathers on the event loop while this one is written.
            failures = await anyio.to_thread.run_sync(self._commit, list(batches), limiter=thread)
            self.commits += 1
            for batch, journal in batches.items():
                try:
                    if batch in failures:
                        journal.fail(failures[batch])
                    else:
                        journal.saved(batch)
                except Exception:
                    logger.exception("Could not pass on a commit")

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
