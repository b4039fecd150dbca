"""Telling a dead or paused host from one that is only quiet, or kept from the database."""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Final

from acp_host.store import coordination
from acp_host.store.coordination import NOBODY, Observation, Presence
from acp_host.store.database import Connection, Database
from acp_host.store.errors import StoreError
from acp_host.store.watcher import TICK

_BEAT_INTERVAL: Final = 2 * TICK


class Heartbeat:
    """This host's signs of life, and the clock by which it measures the silence of others.

    The clock moves only with this host's own beats. So it stands still whenever others might be
    unable to beat: while the machine sleeps, or the database is down or locked.
    """

    def __init__(self, database: Database, host_id: str, lease: float) -> None:
        self.clock = 0.0
        self._database = database
        self._host_id = host_id
        self._lease = lease
        self._interval = min(_BEAT_INTERVAL, lease / 4)
        self._last_tick = 0.0
        self._recovery_ends = 0.0

    def tick(self, has_work: bool, register: Callable[[Connection], None]) -> None:
        """Keep the lock, and beat if there is work. In a thread, which no backend can hold up."""
        elapsed = monotonic() - self._last_tick
        if elapsed < self._interval:
            return
        self._last_tick += elapsed
        was_cut_off = True
        with suppress(StoreError):  # beats alone show life too
            was_cut_off = self._database.hold_lock(self._host_id)
        if was_cut_off:
            # The server may have restarted, and others may take longer to find it again.
            self._recovery_ends = self.clock + self._lease
        if was_cut_off or has_work:
            with self._database.write(tidily=False) as conn:
                if not coordination.beat(conn, self._host_id):
                    register(conn)
            self.clock += min(elapsed, self._interval + TICK)

    def patience(self, has_lock: bool) -> float:
        """How long a host may be silent before it counts as dead."""
        if has_lock or self.clock < self._recovery_ends:
            return self._lease
        return self._database.death_grace


class Liveness:
    """What one session's observations, over time, say about the other hosts in it."""

    def __init__(self) -> None:
        self.abandoned: Observation | None = None  # the latest, if its work has no living holder
        self.others: dict[str, Presence] = {}
        self._signs: object = None
        self._since = 0.0
        self._last_locked: dict[str, float] = {}
        self._serial = 0

    def note(self, seen: Observation, serial: int, before: float, heartbeat: Heartbeat) -> bool:
        """Take one in, unless a later one came first. `before` is the clock as it began."""
        if serial < self._serial:
            return False
        self._serial = serial
        if seen.signs_of_life != self._signs:
            self._signs, self._since = seen.signs_of_life, heartbeat.clock
        silence = max(0.0, before - self._since)
        patience = 0 if seen.holder == NOBODY else heartbeat.patience(seen.holder_has_lock)
        dead = seen.busy and seen.holder and silence >= patience
        self.abandoned = seen if dead else None

        # A host that is reconnecting still has its clients, and they their say in a question.
        cutoff = heartbeat.clock - heartbeat.patience(has_lock=False)
        recent = {host_id: at for host_id, at in self._last_locked.items() if at > cutoff}
        self._last_locked = recent | dict.fromkeys(seen.locked, heartbeat.clock)
        self.others = {id_: p for id_, p in seen.others.items() if id_ in self._last_locked}
        return True
