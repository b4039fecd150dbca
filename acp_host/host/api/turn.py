"""What a backend is given: a `Session` for as long as it has one open, and a `Turn` per prompt."""

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from pydantic.alias_generators import to_camel

from acp_host.codec import Json, dumps_within, loads
from acp_host.conversation import chat, facts, queue
from acp_host.conversation import usage as counting
from acp_host.conversation.events import host_notice, member, text_of
from acp_host.conversation.fold import Entity
from acp_host.host.api.output import Output
from acp_host.host.api.owner import Origin, Owner
from acp_host.host.api.peer import Peer
from acp_host.protocol.capabilities import Client
from acp_host.protocol.to_v1 import omit
from acp_host.store import history
from acp_host.store.log import event_at

Reply = Callable[["Turn"], Awaitable[str | None]]
# Why a backend opens a session. A "cut" is a fork that leaves out some of its source's turns.
Purpose = Literal["new", "adopt", "catch_up", "fork", "cut", "prompt", "other"]


class Session(Output):
    """A session that a backend has open. It can speak between turns too."""

    _outlives_turn = True

    def __init__(self, owner: Owner, origin: Origin | None, purpose: Purpose) -> None:
        super().__init__(owner)
        state = owner.journal.state
        self.is_new = purpose == "new"  # opened for `session/new`, not for later work
        self.resource: Any = None  # what `Backend.open` yielded
        self.additional_directories: list[str] = state.settings.get("additionalDirectories") or []
        self.system_prompt: Json | None = state.settings.get("systemPrompt")
        self.forked_from = state.forked_from
        self._opened_in, self._rewinds = state.cwd, state.rewinds
        # From the client for which it was opened.
        self.client_servers: list[Json] = origin.mcp_servers if origin else []
        taken = {each["name"] for each in owner.mcp_servers}
        own = (each for each in self.client_servers if str(member(each, "name")) not in taken)
        self.host_servers = owner.mcp_servers
        self.mcp_servers: list[Json] = [*self.host_servers, *own]
        self.env: Mapping[str, str] = origin.peer.caller.env if origin else os.environ
        self.client: Client = origin.peer.client if origin else Client()
        self.meta: Json | None = origin.extra.get("_meta") if origin else None
        self.peer: Peer | None = origin.peer if origin else None
        self.result_meta: Json | None = None  # set it in `open`, for the `session/new` response

    @property
    def id(self) -> str:
        return self._owner.session_id

    @property
    def commands(self) -> list[Json]:
        return self._journal.state.commands

    @property
    def config_options(self) -> list[Json]:
        return self._journal.state.config_options

    @property
    def usage(self) -> Json:
        """The fields of its `usage_update`s so far."""
        return self._journal.state.usage

    @property
    def turns(self) -> int:
        """How many turns have begun."""
        return self._journal.state.turns

    async def history(self, *, after: int = 0, notes: bool = False) -> list[Entity]:
        """The conversation so far, or the part that began after a sequence number."""
        return await self._history(self._journal.state.head, after, notes)

    async def taken_ids(self) -> set[str]:
        """The IDs of everything in the log. An update with one of them changes what has it."""
        await self.flush()
        return await self._owner.read(history.ids)

    def end_background(self) -> None:
        """Report that all the work listed as `background` has stopped."""
        if not self._ended and not self._journal.failure:
            self._owner.end_background()

    def start_turn(self, work: Reply) -> None:
        """Run a turn that no prompt asked for, as soon as no other is running."""
        if not self._ended:
            self._owner.start_turn(work)

    def note_reopening(self, fresh: bool = False) -> None:
        """For the host: the backend's running totals may begin anew, or if `fresh` they do."""
        if self._journal.state.meter and not self._ended:
            self._journal.add(facts.reopened(fresh=fresh))

    def result(self) -> Json:
        """For the host: what the backend adds to the response that announces the session."""
        return {"_meta": self.result_meta} if self.result_meta else {}

    @property
    def was_rewound(self) -> bool:
        """For the host: whether what the backend has in memory may include dropped turns."""
        return self._rewinds != self._journal.state.rewinds

    def outdated(self, origin: Origin | None) -> bool:
        """For the host: whether a client has since asked for other directories, prompt or tools."""
        settings = self._journal.state.settings
        return not self._journal.state.status.get("background") and (
            self._opened_in != self.cwd
            or self.additional_directories != (settings.get("additionalDirectories") or [])
            or self.system_prompt != settings.get("systemPrompt")
            or bool(origin and origin.mcp_servers and origin.mcp_servers != self.client_servers)
        )


@dataclass(frozen=True, slots=True)
class Steer:
    """What a user has said to a turn while it runs."""

    message_id: str
    actor: str | None
    blocks: list[Json]
    held: facts.Held = field(repr=False)  # for the host

    @property
    def text(self) -> str:
        """Its text blocks, one to a line."""
        return _lines(self.blocks)


def _spelled(usage: Json) -> Json:
    """As the protocol would. It has no field for the model, and Python libraries use snake case."""
    usage = {name if name == "_meta" else to_camel(str(name)): v for name, v in usage.items()}
    named = {"_meta": {counting.MODEL_META: usage["model"]}} if "model" in usage else {}
    return omit(usage, "model") | named


def _lines(blocks: list[Json]) -> str:
    return "\n".join(text_of([block]) for block in blocks if block.get("type") == "text")


class Turn(Output):
    """One prompt and its answer. Cancelling the turn cancels the task that runs `reply`."""

    session: Session
    message_id: str  # the prompt's
    number: int  # from 1

    def __init__(
        self,
        owner: Owner,
        blocks: list[Json],
        actor: str | None,
        extra: Json,
        before: int | None = None,
    ) -> None:
        """`before` is the last event before a turn that is already in the log."""
        super().__init__(owner)
        self.actor = actor
        self.extra = extra  # the prompt's `_meta`, and fields that the host does not know
        self.meta: Json | None = extra.get("_meta")
        self.usage: Json | None = None  # set it to report `inputTokens`, `outputTokens`...
        self.result_meta: Json | None = None
        self.result_extra: Json = {}
        # Set it before `reply` first waits for anything, or steers are queued. None until then.
        self.steerable: bool | None = None
        self.offered: dict[str, Steer] = {}  # for the host: sent to an agent that has yet to answer
        self._blocks = blocks
        self._has_added = False
        self._before = owner.journal.state.head if before is None else before

    @property
    def peer(self) -> Peer | None:
        """The client that sent the prompt, if it did so through this process."""
        return self._owner.sender(self.message_id)

    @property
    def blocks(self) -> list[Json]:
        """The prompt's content blocks."""
        return self._blocks

    @property
    def text(self) -> str:
        """The prompt's text blocks, one to a line."""
        return _lines(self._blocks)

    async def history(self, *, after: int = 0, notes: bool = False) -> list[Entity]:
        """The conversation before this turn, or the part that began after a sequence number.

        With `notes`, what the backend kept through `remember` is there too, in its place.
        """
        return await self._history(self._before, after, notes)

    async def chat_messages(self, *, after_turn: int = 0) -> list[Json]:
        """The conversation up to now, this prompt included, as the messages of a chat API."""
        after = self._before if after_turn == self.number - 1 else 0
        found = await self.session.history(after=after)
        return chat.messages(each for each in found if (each.turn or 1) > after_turn)

    async def add_usage(self, usage: Json) -> None:
        """Report one model request, with the fields of `usage`. The host adds them up."""
        if update := counting.as_update(_spelled(usage)):
            await self.emit(update)
            self._has_added = True

    async def checkpoint(self) -> None:
        """Say that `Backend.resume` could go on from here, where a draining host then stops."""
        await self._check()
        await self._owner.checkpoint()

    async def steers(self) -> list[Steer]:
        """Take what users have said to this turn since the last call. It does not wait for any."""
        self.steerable = True
        if taken := [steer for steer in await self.waiting_steers() if self.take(steer)]:
            await self.flush()
        return taken

    async def wait_for_steer(self) -> None:
        """Wait until `steers` has something to give. It takes nothing, so it is safe to cancel."""
        self.steerable = True
        await self._owner.until(self._steer_places)

    async def waiting_steers(self) -> list[Steer]:
        """For the host: the steers that this turn could take, once they are on disk."""
        await self._check()
        if not (places := self._steer_places()):
            return []
        await self.flush()
        events = await self._owner.read(lambda c, key: [event_at(c, key, seq) for seq in places])
        held = ((event.actor, cast(facts.Held, event.update)) for event in events)
        steers = (Steer(fact["promptId"], actor, fact["prompt"], fact) for actor, fact in held)
        return [steer for steer in steers if steer.message_id in self._journal.state.held]

    def take(self, steer: Steer) -> bool:
        """For the host: make it a message of this turn, unless it was dropped meanwhile."""
        if waits := not self._ended and steer.message_id in self._journal.state.held:
            self._owner.steer(steer.held, steer.actor)
        return waits

    def settle_steering(self) -> None:
        """For the host: the backend has had its chance to say that it takes steers."""
        if not self.steerable:
            self.decline_steers()

    def decline_steers(self, why: str = queue.CANNOT_STEER) -> None:
        """For the host: leave them to run after this turn, and tell those who sent any."""
        self.steerable = False
        if self._steer_places() and not self._ended and not self._journal.failure:
            self._journal.add(host_notice(why))

    def _steer_places(self) -> list[int]:
        held, imported = self._journal.state.held.values(), self._journal.tip.imported
        return [each["seq"] for each in held if each["steer"] and each["seq"] > imported]

    def begin(self) -> None:
        """For the host: the turn is in the log."""
        state = self._journal.state
        self.message_id, self.number = state.prompt_id or "", state.turns

    def outcome(self) -> Json:
        """For the host: what the backend adds to the report of the turn's end."""
        usage = _spelled(self.usage) if isinstance(self.usage, dict) else self.usage
        if usage is None and self._has_added:
            usage = counting.as_report(self._journal.state.spent)
        given = {"usage": usage, "_meta": self.result_meta}
        try:
            given = self.result_extra | {name: value for name, value in given.items() if value}
            outcome: Json = loads(dumps_within(given))
        except ValueError:
            return {}
        return outcome
