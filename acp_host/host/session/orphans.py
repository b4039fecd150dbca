"""Closing or resuming the work of dead hosts, in the sessions that no client here has open."""

from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import suppress
from itertools import islice
from typing import Final

from acp_host.conversation import turns
from acp_host.conversation.resuming import Verdict
from acp_host.host.api import endings
from acp_host.host.cluster.liveness import Liveness
from acp_host.host.cluster.node import Node
from acp_host.host.session import resumption
from acp_host.store import activity
from acp_host.store.activity import Abandoned
from acp_host.store.coordination import Observation
from acp_host.store.database import Connection
from acp_host.store.errors import ConflictError, StoreError, UnknownSessionError
from acp_host.store.sessions import load_tip

_AT_ONCE: Final = 500

Resume = Callable[[str, Liveness], Awaitable[None]]


class Orphans:
    """It runs no held prompt: that is for the host that a client, with its own backend, reaches."""

    def __init__(self, node: Node) -> None:
        self.watched: dict[int, Liveness] = {}  # by key, until it is sure whether the host is dead
        self._node = node

    async def sweep(self, open_here: Container[str], resume: Resume) -> None:
        node = self._node

        def suspects(conn: Connection) -> Iterator[tuple[Abandoned, Verdict]]:
            for each in activity.abandoned(node.store.database, conn):
                # An import stays as it is, so that a later export can extend it.
                if not each.is_import and each.session_id not in open_here:
                    verdict = Verdict.END
                    with suppress(StoreError):  # one damaged session must not hide the rest
                        state = load_tip(conn, each.session_id).state
                        verdict = resumption.verdict(node, state, each.alive_at)
                    if verdict is not Verdict.LEAVE:
                        yield each, verdict

        found = await node.store.reading(lambda conn: [*islice(suspects(conn), _AT_ONCE)])
        names = {each.key: each.session_id for each, _ in found}
        resumable = {each.key for each, verdict in found if verdict is Verdict.RESUME}
        self.watched = {key: self.watched.get(key) or Liveness() for key in names}
        if not names:
            return
        survey = await node.cluster.survey([*names])
        for key, seen in survey.seen.items():
            self.watched[key].note(seen, survey.serial, survey.clock, node.cluster.heartbeat)
            if dead := self.watched[key].abandoned:
                with suppress(ConflictError, UnknownSessionError):
                    if key in resumable:
                        await resume(names[key], self.watched[key])
                    else:
                        await self._close(names[key], key, dead)

    async def _close(self, session_id: str, key: int, dead: Observation) -> None:
        node = self._node
        tip, leftovers = await node.cluster.claim(session_id, key, dead)
        if tip:
            journal, failure = node.store.journal(tip), endings.failure(endings.CRASHED)
            was_in_turn = tip.state.in_turn
            journal.add_all(turns.recovery(tip.state, leftovers, failure, dead.beat))
            await journal.flush()
            if was_in_turn:
                node.notifier.turn_ended(session_id, journal.state, journal.state.status)
            await node.cluster.hand_over(tip, None)
