"""What a wrapped agent's backend may do to a session, beyond what any backend may."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from time import time
from typing import Any, Final

from acp_host.codec import Json, dumps_within, loads
from acp_host.conversation import facts, rewinds
from acp_host.conversation.agent_note import NOTE_PREFIX, AgentNote, note_name
from acp_host.conversation.events import fork_point
from acp_host.conversation.fold import Entity
from acp_host.conversation.state import State, idle
from acp_host.host.api.owner import Origin, Owner
from acp_host.host.api.turn import Purpose, Session
from acp_host.protocol.to_v1 import omit
from acp_host.store import history
from acp_host.store.journal import checked

MASK: Final = "[hidden]"
SECRET_NAME: Final = re.compile("key|token|secret|pass|cred|auth|cookie|jwt|bearer", re.IGNORECASE)
_HOLDS_SECRETS: Final = ("env", "headers", "mcpServers")
# Long enough that the agent will not give it out again, and fit for a header or a command line.
_SAFE_ID: Final = re.compile(r"[A-Za-z0-9][\w.:-]{15,199}", re.ASCII)


def masked(value: Any, secret: bool = False) -> Any:
    """JSON that the host does not understand, less the text in fields named like secrets."""
    if isinstance(value, dict):
        return {
            name: masked(item, secret or name in _HOLDS_SECRETS or bool(SECRET_NAME.search(name)))
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [masked(item, secret) for item in value]
    return MASK if secret and isinstance(value, str) else value


def relayed(to: str, method: str, **parts: Any) -> Json:
    """The fact that records a message which is no update: its `params`, `result` or `error`."""
    fact = facts.relayed(to=to, method=method, **masked(parts, bool(SECRET_NAME.search(method))))
    copy: Json = loads(dumps_within(fact, 210))
    return copy


class RelaySession(Session):
    def __init__(self, owner: Owner, origin: Origin | None, purpose: Purpose) -> None:
        super().__init__(owner, origin, purpose)
        self.purpose = purpose
        self.extra = origin.extra if origin else {}  # of the client's request to open it
        self.listed = origin.listed if origin else {}
        self.prompted = False
        self._result: Json = {}

    @property
    def state(self) -> State:
        return self._journal.state

    async def agent_note(self, names: tuple[str, ...]) -> AgentNote | None:
        for name in (*map(note_name, names), NOTE_PREFIX):
            if (note := AgentNote.read(await self.recall(name))) and note.agent in names:
                return note
        return None

    async def exchanges(self) -> list[tuple[str, str]]:
        await self.flush()
        return await self._owner.read(history.exchanges)

    async def turns_around(self, applied: int) -> tuple[list[Entity], list[Entity]]:
        """The conversation, and what the rewinds after the first `applied` have dropped from it."""
        await self.flush()
        state = self.state.copy()
        found = await self._owner.read(lambda c, key: [*history.transcript(c, key, state.head)])
        before = rewinds.kept(found, state.rewinds[:applied])
        dropped = [entity for entity in before if rewinds.is_rewound(entity, state.rewinds)]
        return rewinds.kept(before, state.rewinds), dropped

    async def keep(self, note: AgentNote) -> None:
        await self.remember(note_name(note.agent), note._asdict())

    async def take_id(self, agent_id: str) -> None:
        """Call a new session what the agent calls it, so that it opens without the host too."""
        if not self._owner.is_announced and _SAFE_ID.fullmatch(agent_id):
            await self._owner.rename(agent_id)

    async def hand_to(self, names: tuple[str, ...]) -> None:
        await self.flush()
        await self._owner.hand_to(names)

    def keep_setup(self, fields: Json) -> None:
        """Keep the rest of the agent's answer to new or load, for loads that the log answers."""
        self._result = fields
        if not self._ended and (kept := masked(fields)) != self.state.settings.get("setup", {}):
            self._journal.add(facts.settings(setup=kept))

    def outdated(self, origin: Origin | None) -> bool:
        """Each client has its own agent process, which has that client's login and providers."""
        if origin and self.peer and origin.peer is not self.peer:
            if origin.peer.standing and origin.peer.standing != self.peer.standing:
                return True
            if self.purpose == "other" and not self.prompted:  # the other client only looked
                return True
        return super().outdated(origin)

    def result(self) -> Json:
        return self._result if self.client.version == 1 else omit(self._result, "models")

    def record(self, to: str, method: str, **parts: Any) -> None:
        if not self._ended:
            self._journal.add(relayed(to, method, **parts))

    async def adopt(
        self, agent: str, turns: Iterable[list[tuple[str, Json]]], title: str, active_at: int
    ) -> None:
        """Log turns of (subagent, update) from the agent's replay, unless a turn begins here."""
        journal, taken = self._journal, 0
        for updates in turns:
            await self._check()
            if self.state.in_turn:
                break
            journal.add_past(self._as_turn(updates))
            taken += 1
            await journal.pace()
        if title and not self.state.info.get("title") and not self.state.in_turn:
            journal.add_past([("", {"sessionUpdate": "session_info_update", "title": title})])
        known = {"activeAt": min(active_at, int(time() * 1000))} if active_at else {}
        journal.add(facts.adopted(agent=agent, turns=taken, **known))

    def _as_turn(self, updates: list[tuple[str, Json]]) -> Iterable[tuple[str, Json]]:
        turns = self.state.turns
        for child, update in updates:
            try:
                yield child, checked(update, [])
            except ValueError:
                continue  # it would have been skipped live too
            if self.state.turns > turns:
                turns = self.state.turns
                yield "", fork_point(self.state.prompt_id or "")
        if self.state.in_turn:
            yield "", idle()

    def holding(self) -> AbstractContextManager[object]:
        """Keeps the session open in the agent, even if every client leaves."""
        return self._owner.in_use()

    async def prompt_held(self) -> None:
        """Wait until a prompt is waiting for the running turn to end."""
        await self._owner.until(lambda: any(not held["steer"] for held in self.state.held.values()))
