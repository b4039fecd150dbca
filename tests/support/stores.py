"""Stores to give a `Host`, which misbehave in ways that a test chooses."""

import asyncio
import sys
import time

from acp_host import Host, Store
from acp_host.store.journal import Journal
from tests.support.backends import scripted


class Pause:
    def __init__(self):
        self.reached, self.over = asyncio.Event(), asyncio.Event()


class PausingStore(Store):
    """Holds a caller between the end of its transaction and its use of the result."""

    def __init__(self, db):
        super().__init__(db)
        self.failure = None  # raised by each write apart from the log's, once it is set
        self._pauses = []

    def pause_at(self, matches, only_reads=False):
        """Hold the first read or write whose result matches."""
        self._pauses.append((matches, only_reads, pause := Pause()))
        return pause

    async def reading(self, query):
        return await self._held(await super().reading(query), True)

    async def writing(self, change):
        if self.failure:
            raise self.failure
        return await self._held(await super().writing(change), False)

    async def _held(self, result, is_read):
        for matches, only_reads, pause in self._pauses:
            if not pause.reached.is_set() and (is_read or not only_reads) and matches(result):
                pause.reached.set()
                await pause.over.wait()
        return result


class HastyStore(Store):
    """Breaks the first rule: it passes events on a little before it commits them."""

    def journal(self, tip, on_commit=None):
        journal = _HastyJournal(self.writer, tip)
        journal.on_commit = super().journal(tip, on_commit).on_commit
        return journal


class _HastyJournal(Journal):
    def take(self):
        batch = super().take()
        if batch.entries and self.tip.key:
            self.on_commit(batch.entries)
            prepared = batch.on_prepared or (lambda: None)
            batch.on_prepared = lambda: (time.sleep(0.05), prepared())
        return batch


if __name__ == "__main__":
    Host(scripted, HastyStore(sys.argv[1])).run_stdio()
