"""Closing the work of dead hosts, in the sessions that no client here has open."""

from collections.abc import Container
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Final

from acp_host.conversation import turns
from acp_host.host.api import endings
from acp_host.host.cluster.liveness import Liveness
from acp_host.host.cluster.node import Node
from acp_host.store import activity
from acp_host.store.coordination import Observation
from acp_host.store.errors import ConflictError, UnknownSessionError

_AT_ONCE: Final = 500


class Orphans:
    """It runs no held prompt: that is for the host that a client, with its own backend, reaches."""

    def __init__(self, node: Node) -> None:
        self.watched: dict[int, Liveness] = {}  # by key, until it is sure whether the host is dead
        self._node = node

    async def close_all(self, open_here: Container[str]) -> None:
        node = self._node
        found = await node.store.reading(partial(activity.abandoned, node.store.database))
        # An import stays as it is, so that a later export can extend it.
        suspects = (s for s in found if not s.is_import and s.session_id not in open_here)
        names = {each.key: each.session_id for each in islice(suspects, _AT_ONCE)}
        self.watched = {key: self.watched.get(key) or Liveness() for key in names}
        if not names:
            return
        survey = await node.cluster.survey([*names])
        for key, seen in survey.seen.items():
            self.watched[key].note(seen, survey.serial, survey.clock, node.cluster.heartbeat)
            if dead := self.watched[key].abandoned:
                with suppress(ConflictError, UnknownSessionError):
                    await self._close(names[key], key, dead)

    async def _close(self, session_id: str, key: int, dead: Observation) -> None:
        node = self._node
        tip, leftovers = await node.cluster.claim(session_id, key, dead)
        if tip:
            journal, failure = node.store.journal(tip), endings.failure(endings.CRASHED)
            journal.add_all(turns.recovery(tip.state, leftovers, failure, dead.beat))
            await journal.flush()
            await node.cluster.hand_over(tip, None)
