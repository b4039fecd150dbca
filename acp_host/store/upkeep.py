"""What is done between commits, a short step at a time, to keep the commits themselves cheap."""

from collections.abc import Sequence
from typing import Final

from acp_host.store import commits, packing
from acp_host.store.append import Batch
from acp_host.store.database import Database
from acp_host.store.errors import StoreError
from acp_host.store.indexing import AT_ONCE, Indexer
from acp_host.tasks import logger

_LANE_ROWS: Final = 2048
_UNMERGED_SPANS: Final = 4096
# Processes that each write little would never reach those, so some positions call for it too.
_EVERY: Final = 256


class Upkeep:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._indexer = Indexer(database)
        self._rows = [0] * packing.LANES  # at most this many, by lane, since it was packed
        self._spans = 0

    @property
    def is_due(self) -> bool:
        is_full = max(self._rows) >= _LANE_ROWS or self._spans >= _UNMERGED_SPANS
        return is_full or self._database.is_untidy or self._database.has_unindexed

    def note(self, committed: Sequence[Batch], position: int) -> None:
        self._spans += len(committed)
        for batch in committed:
            self._rows[packing.lane_of(batch.tip.key)] += 1
            if batch.weight > AT_ONCE:  # a step may have looked for its text before it was there
                self._database.has_unindexed = True
        if position and position % _EVERY == 0:
            self._spans, self._database.has_unindexed = _UNMERGED_SPANS, True
            self._rows[position // _EVERY % packing.LANES] = _LANE_ROWS

    def step(self) -> None:
        """Nothing is lost if it fails: the next time takes it up."""
        try:
            self._step(self._database)
        except Exception as error:
            (logger.debug if isinstance(error, StoreError) else logger.error)("Upkeep: %r", error)

    def _step(self, database: Database) -> None:
        if database.is_untidy:
            database.tidy()
        elif (fullest := max(self._rows)) >= _LANE_ROWS:
            self._rows[lane := self._rows.index(fullest)] = 0
            horizon = database.horizon()
            with database.write() as conn:
                packing.pack_lane(conn, lane, horizon)
        elif self._spans >= _UNMERGED_SPANS:
            self._spans, horizon = 0, database.horizon()
            with database.write() as conn:
                commits.merge(conn, horizon)
        else:
            database.has_unindexed = False
            if self._indexer.step():
                database.has_unindexed = True
