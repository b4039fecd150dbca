"""What the owner of a session does for its backend: the `Owner` behind a `Turn` or a `Session`."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from typing import Any, Final

from cachetools import FIFOCache

from acp_host.codec import Json
from acp_host.conversation import asks, facts, queue, subjects, turns
from acp_host.host.api.peer import Peer
from acp_host.host.api.turn import Reply, Turn
from acp_host.host.cluster.node import Node
from acp_host.host.policy.policy import Decision, Policy
from acp_host.host.policy.rules import PermissionRequest
from acp_host.host.session import belonging
from acp_host.host.session.client_calls import ClientCalls
from acp_host.host.session.inbox import Inbox
from acp_host.host.session.questions import Questions
from acp_host.host.session.shared import SharedSession
from acp_host.store import agents, history
from acp_host.store.database import Connection
from acp_host.store.journal import Journal
from acp_host.tasks import Signal

_RECENT_KEYS: Final = 256


class BackendServices:
    def __init__(
        self,
        node: Node,
        shared: SharedSession,
        inbox: Inbox,
        journal: Journal,
        changed: Signal,
        enqueue: Callable[[Reply], None],
    ) -> None:
        self.journal = journal
        self.mcp_servers = node.mcp_servers
        self.turn: Turn | None = None
        self.is_at_checkpoint = False
        decide = partial(self._decide, node.policy) if node.policy else None
        self.questions = Questions(journal, changed, self.report_state, decide)
        # The prompts that have begun, but are maybe not yet committed, by idempotency key.
        self.recent_keys: FIFOCache[str, str] = FIFOCache(_RECENT_KEYS)
        self._node = node
        self._shared = shared
        self._calls = ClientCalls(shared, inbox, journal)
        self._enqueue = enqueue
        journal.on_progress = partial(self.report_state, blocked=False)

    @property
    def session_id(self) -> str:
        return self._shared.id

    @property
    def is_announced(self) -> bool:
        return not self._shared.creating

    def report_state(self, blocked: bool | None = None) -> None:
        """Log the state, if it has changed."""
        self.journal.add_all(turns.report(self.journal.state, bool(self.turn), blocked=blocked))

    async def read[T](self, query: Callable[[Connection, int], T]) -> T:
        return await self._shared.store.reading(lambda conn: query(conn, self._shared.key))

    def sender(self, prompt_id: str) -> Peer | None:
        origin = self._shared.origins.get(prompt_id)
        return origin.peer if origin else None

    async def ask(self, method: str, params: Json, outlives_turn: bool) -> Json:
        return await self.questions.ask(method, params, outlives_turn)

    async def _decide(self, policy: Policy, params: Json) -> Decision | None:
        state, call = self.journal.state, None
        user = (self.turn and self.turn.actor) or state.owner
        if about := asks.call_asked_about(params):
            await self.journal.flush()
            call = await self.read(lambda conn, session: history.find(conn, session, about))
        whole = subjects.with_call(params, call)
        where: Json = {
            "session_id": self.session_id,
            "cwd": state.cwd,
            "user": user,
            "params": whole,
        }
        return await policy.decide(PermissionRequest(**asdict(subjects.subject_of(whole)) | where))

    async def checkpoint(self) -> None:
        if self._node.draining and self.journal.state.resumable:
            self.is_at_checkpoint = True
            try:
                await asyncio.Future()
            finally:
                self.is_at_checkpoint = False

    def offers(self, method: str) -> bool:
        return self._calls.provider(method, self.turn) is not None

    async def request(self, method: str, params: Json) -> Any:
        return await self._calls.request(method, params, self.turn)

    def notify(self, method: str, params: Json) -> None:
        for attachment in self._shared.attachments:
            if not method.startswith("elicitation/") or "url" in attachment.peer.client.features:
                attachment.peer.notify(method, params, self._shared.id)

    def set_background(self, items: list[Json]) -> None:
        self.journal.add_all(turns.report(self.journal.state, bool(self.turn), background=items))

    def end_background(self) -> None:
        journal, running = self.journal, bool(self.turn)
        journal.add_all(turns.background_end(journal.state, journal.statuses, running))

    def start_turn(self, work: Reply) -> None:
        self._enqueue(work)

    def steer(self, prompt: facts.Held, actor: str | None) -> None:
        self.journal.add_all(queue.steering(prompt, actor))
        if key := prompt.get("key"):
            self.recent_keys[key] = prompt["promptId"]

    async def until(self, check: Callable[[], object]) -> None:
        await self._shared.changed.until(check)

    def in_use(self) -> AbstractContextManager[object]:
        return self._shared.in_use()

    async def rename(self, session_id: str) -> None:
        shared = self._shared
        await self.journal.flush()
        if session_id not in shared.directory and await shared.store.writing(
            lambda conn: agents.rename(conn, shared.key, session_id)
        ):
            shared.directory.move(shared.id, session_id)
            shared.id = self.journal.tip.session_id = session_id
            for attachment in shared.attachments:
                attachment.address(session_id)

    async def hand_to(self, names: tuple[str, ...]) -> None:
        if not await belonging.belongs(self._shared, names):
            belonging.hand_to(self.journal, names[0], {})
        elif self.journal.state.settings.get("backend") != names[0]:
            self.journal.add(facts.settings(backend=names[0]))
