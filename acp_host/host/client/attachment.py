"""One client on one session: a position in the log, and what the client gets as it moves.

It reacts to committed events alone, so it behaves alike whichever process wrote them.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Final

import anyio

from acp_host.codec import Json
from acp_host.conversation import asks, commands, queue
from acp_host.conversation.events import FACT_PREFIX, Entry, Event, Fact, Run, member, unwrap
from acp_host.conversation.state import State
from acp_host.host.api.peer import Peer
from acp_host.host.client import replay, trust
from acp_host.host.client.asking import OpenQuestions
from acp_host.host.client.call import Call
from acp_host.host.session.hosted import HostedSession
from acp_host.protocol import errors, reconnecting, to_v1
from acp_host.protocol.dialect import Dialect, SharedFrames
from acp_host.protocol.dialect_v1 import V1Dialect
from acp_host.protocol.errors import RpcError
from acp_host.protocol.requests import QUEUE
from acp_host.store.errors import StoreError
from acp_host.store.log import LogReader

_RETRY_DELAY: Final = 0.5
_IN_SETUP: Final = ("config_option_update", "available_commands_update")
_KEPT_TRACK_OF: Final = ("subagent_update", Fact.CHILD, Fact.INSERTED)
_UNMARKED: Final = nullcontext()


class Attachment:
    def __init__(
        self,
        hosted: HostedSession,
        peer: Peer,
        dialect: Dialect,
        announced: dict[str, Attachment],
        listed: dict[str, Json],
    ) -> None:
        """It enters itself in `announced`, its connection's table, once its client is answered."""
        self.hosted = hosted
        self.peer = peer
        self.dialect = dialect
        self.listed = listed
        self.mcp_servers: list[Json] = []  # in memory only: they hold secrets
        self.unused_servers: list[Json] = []  # those of a remote client
        self.extra: Json = {}  # `_meta` and unknown fields, which may hold secrets too
        self.deferred: Json | None = None  # its settings, while the session is another backend's
        self.prompts: dict[str, Call] = {}  # unanswered, by prompt ID
        self.retries: list[str] = []  # the IDs of other requests' prompts that it waits for
        self._questions = OpenQuestions(hosted, peer, dialect)
        self.passed = self._questions.passed
        self.children: set[str] = set()
        self.detached = False
        self._announced = announced
        self._cursor = 0
        self._streaming = False
        self._leaving = False
        self._in_batch = False
        self._setup_seq = 0
        self._catching_up: asyncio.Task[None] | None = None
        self._queue: list[Json] | None = []  # as last sent
        hosted.attach(self)

    @property
    def present(self) -> bool:
        """Whether someone is there to watch the work and answer questions."""
        return self.peer.listening and not self._leaving and not self.peer.caller.read_only

    @property
    def is_up_to_date(self) -> bool:
        return self._cursor >= self.hosted.state.head

    @property
    def unfinished_prompts(self) -> list[str]:
        """The IDs of its own, and of those that it has sent again."""
        own = (prompt_id for prompt_id, origin in self.hosted.origins.items() if origin is self)
        return [*own, *self.retries]

    @property
    def _recipient(self) -> replay.Recipient:
        return replay.Recipient(
            self.hosted, self.dialect, self.peer.outbox, self.children, lambda: self.detached
        )

    def lends(self, actor: str | None = None) -> bool:
        """An admin who looks in on a user's session does not lend it their files or shell."""
        caller, usable = self.peer.caller, self.present and not self.detached
        return usable and (caller.owner == self.hosted.state.owner or caller.name == actor)

    def address(self, session_id: str) -> None:
        self.dialect.address(session_id)

    async def call(self, method: str, params: Json) -> Any:
        """Make a request of the client, for the session's backend."""
        route = self.hosted.id if self.hosted.id in self._announced else None
        result = await self.peer.request(method, params, route)
        if method == "terminal/create" and isinstance(self.dialect, V1Dialect):
            self.dialect.own_terminals.add(str(member(result, "terminalId")))
        return result

    async def submit(self, command: commands.Command, *, wait: bool = True) -> Json:
        """Run a command. With `wait`, what it caused is in the outbox when this returns."""
        result = await self.hosted.submit(command, self.peer.caller.name, self)
        head = self.hosted.state.head
        await self.hosted.changed.until(lambda: not wait or self._cursor >= head or self.detached)
        return result

    async def start_new(self, call: Call, result: Json) -> None:
        """Answer `session/new` first: clients drop updates for a session they do not know yet."""
        state = self.hosted.state
        self._setup_seq = state.head
        self._cursor = 0 if state.head > self.hosted.quiet_until else state.head
        self._answer_setup(call, state, {"sessionId": self.hosted.id, **result})

    async def start(self, call: Call, after: int | None, result: Json) -> None:
        """Replay what follows `after`, answer, and go on from the very next event."""
        resynchronizing = self._streaming
        self._streaming = False
        try:
            if self._catching_up:
                self._catching_up.cancel()
                await asyncio.wait([self._catching_up])
            state = self.hosted.state.copy()
            if resynchronizing:
                await self._read_log(state.head, silently=after is not None)
            self._cursor = state.head
            await replay.send(self._recipient, state, after, call.route, resynchronizing)
        except Exception:
            if resynchronizing:
                self._stream()
            raise
        if self.detached or state.deleted_at is not None:
            raise errors.session_not_found(self.hosted.id)
        current = self.dialect.current(state)
        is_fork = "sessionId" in result
        self.peer.outbox.put(b"" if is_fork else current, call.route)
        self._answer_setup(call, state, result)
        self._put(current if is_fork else b"")
        for ask_id in state.asked:
            self.passed.discard(ask_id)
            self._ask(ask_id)

    def recall(self, entry: Entry) -> None:
        """Learn of an entry that the client was sent on an earlier connection."""
        self.dialect.live(entry, {})
        if isinstance(entry, Event) and entry.kind in _KEPT_TRACK_OF:
            self._react(entry)

    async def go_on(
        self, call: Call, after: int, notice: Callable[[Entry], None], result: Callable[[], Json]
    ) -> None:
        """Send what the client has missed, as if it had stayed. `notice` sees each entry first."""
        self._cursor, self._queue = after, None
        await self._read_log(self.hosted.state.head, notice=notice)
        for ask_id, ask in self.hosted.state.asked.items():
            if ask_id not in self._questions and ask["seq"] <= self._cursor:
                self._ask(ask_id)
        call.respond(result())
        if not self.detached:
            self._join()

    def offer(self, entries: list[Entry], shared: SharedFrames) -> None:
        """Take newly committed entries, or leave them in the log if the client is behind."""
        if self._streaming and not self._catching_up:
            if entries[0].seq == self._cursor + 1 and not self.peer.outbox.full:
                self._deliver(entries, shared)
            else:
                self._stream()

    def interrupt(self, error: RpcError) -> None:
        """Report the end of a turn that cannot be recorded yet."""
        idle = {"state": "idle", "stopReason": "error", "error": error.as_json()}
        if self._streaming:
            self._put(self.dialect.frames({"sessionUpdate": "state_update", **idle}))
            self._end_prompt(self.hosted.state.prompt_id, idle)

    async def see_turns_out(self) -> None:
        """Wait until this client's turns are whole in its outbox: v2 answers a prompt earlier."""
        hosted = self.hosted
        await hosted.changed.until(lambda: self not in hosted.origins.values() or self.detached)
        head = hosted.state.head
        await hosted.changed.until(lambda: self._cursor >= head or self.detached)

    async def leave(self) -> bool:
        """Stop counting as present. Returns whether no other client is, in any process."""
        self._leaving = True
        return not await self.hosted.others_present()

    def detach(self) -> None:
        if self.detached:
            return
        self.detached, self._streaming = True, False
        if self._catching_up:
            self._catching_up.cancel()
        self._questions.withdraw_all()
        for prompt_id in list(self.prompts):
            self._drop_prompt(prompt_id, "cancelled")
        if self._announced.get(self.hosted.id) is self:
            with self._batch():
                del self._announced[self.hosted.id]
        self.hosted.detach(self)

    def _answer_setup(self, call: Call, state: State, result: Json) -> None:
        with self._batch():
            call.respond(self.dialect.setup(state) | result)
            self._put(self.dialect.after_setup(state))
            unused = self.unused_servers
            self._put(trust.unused_servers_notice(self.dialect, unused, not state.turns))
        self._join()

    def _join(self) -> None:
        self._announced[self.hosted.id] = self
        self._send_queue()
        self._stream()

    def _batch(self) -> AbstractContextManager[None]:
        """Frames that a relay must pass on all or none of."""
        return self._marked() if self.peer.returns and not self._in_batch else _UNMARKED

    @contextmanager
    def _marked(self) -> Iterator[None]:
        self._in_batch = True
        self._put(reconnecting.BEGIN)
        try:
            yield
        finally:
            self._in_batch = False
            self._put(reconnecting.end(self.hosted.id, None if self.detached else self._cursor))

    def _send_queue(self) -> None:
        if "queue" in self.dialect.features:
            listed = queue.listing(self.hosted.state, self.peer.caller.name)
            if listed != self._queue:
                self._queue, params = listed, {"sessionId": self.hosted.id, "prompts": listed}
                self.peer.notify(QUEUE, params, self.hosted.id)

    def _put(self, frames: bytes) -> None:
        self.peer.outbox.put(frames, self.hosted.id)

    def _stream(self) -> None:
        self._streaming = not self.detached
        if self._streaming and self._cursor < self.hosted.state.head:
            self._catching_up = self.hosted.tasks.spawn(self._catch_up())
            self._catching_up.add_done_callback(self._caught_up)

    def _caught_up(self, task: asyncio.Task[None]) -> None:
        self._catching_up = None
        if self._streaming and not task.cancelled() and not task.exception():
            self._stream()

    async def _catch_up(self) -> None:
        try:
            await self._read_log(self.hosted.state.head)
        except StoreError:
            await anyio.sleep(_RETRY_DELAY)

    async def _read_log(
        self, until: int, silently: bool = False, notice: Callable[[Entry], None] | None = None
    ) -> None:
        reader = LogReader(self.hosted.key, self._cursor)
        while self._cursor < until and not self.detached:
            async with self.peer.outbox.turn():
                entries = await self.hosted.store.reading(partial(reader.page, until=until))
            if not entries:
                raise StoreError(f"The log of session {self.hosted.id} has lost its events")
            if notice:
                for entry in entries:
                    notice(entry)
            self._deliver(entries, {}, silently)
            self.hosted.changed.notify()

    def _deliver(self, entries: list[Entry], shared: SharedFrames, silently: bool = False) -> None:
        with self._batch():
            for entry in entries:
                self._cursor = entry.last_seq
                if not (silently or (entry.seq <= self._setup_seq and self._was_in_setup(entry))):
                    self._put(self.dialect.live(entry, shared))
                if not isinstance(entry, Run):
                    self._react(entry)
                    if self.detached:
                        return

    def _was_in_setup(self, entry: Entry) -> bool:
        """Whether the answer to `session/new` has said all that an earlier event says."""
        if entry.kind in _IN_SETUP and isinstance(entry, Event) and len(entry.update) > 2:
            self._setup_seq = 0  # it is sent for its other fields, and so is what replaces it
        return entry.kind in _IN_SETUP and bool(self._setup_seq)

    def _react(self, event: Event) -> None:
        update = event.update
        kind = update["sessionUpdate"]
        if kind == "state_update" and update.get("state") == "idle":
            self._end_prompt(event.message_id, update)
        elif kind in ("subagent_update", Fact.CHILD):
            if (inner := unwrap(update)[1])["sessionUpdate"] == "subagent_update":
                self.children.add(inner["sessionId"])
        elif kind.startswith(FACT_PREFIX):
            self._react_to_fact(event)

    def _react_to_fact(self, event: Event) -> None:
        fact = event.update
        self._send_queue()
        match event.kind:
            case Fact.STEERED if call := self.prompts.pop(fact["promptId"], None):
                call.respond({"messageId": fact["promptId"]})
            case Fact.RELAYED if fact["method"] == asks.ELICITATION_COMPLETE:
                self._questions.complete_visit(member(fact, "params"))
            case Fact.INSERTED if fact["promptId"] in self.prompts:
                if isinstance(self.dialect, V1Dialect):
                    self.dialect.own_prompt = fact["promptId"]
                else:
                    self.prompts.pop(fact["promptId"]).respond({"messageId": fact["promptId"]})
            case Fact.DROPPED:
                self._drop_prompt(fact["promptId"], fact["reason"])
            case Fact.ASKED:
                self._ask(fact["askId"])
            case Fact.ANSWERED:
                self._questions.withdraw(fact["askId"])
            case Fact.DELETED | Fact.ARCHIVED:
                if event.actor != self.peer.caller.name or not self.hosted.is_submitting(self):
                    title = f"This session was {event.kind.removeprefix(FACT_PREFIX)}"
                    notice = {"sessionUpdate": "notice", "severity": "warning", "title": title}
                    self._put(self.dialect.frames(notice))
                self.detach()

    def _end_prompt(self, prompt_id: str | None, idle: Json) -> None:
        """Answer a v1 prompt, whose request stays open for the whole turn."""
        if self.dialect.version > 1 or (call := self.prompts.pop(prompt_id or "", None)) is None:
            return
        reason = idle.get("stopReason")
        if reason == "error":
            call.fail(RpcError.from_json(idle.get("error")))
        else:
            # A wrapped agent's own reason is kept, as the client would get it directly.
            kept = reason in to_v1.STOP_REASONS or (reason and self.dialect.agent_version)
            extras = to_v1.omit(idle, "sessionUpdate", "state", "background", "error")
            if "token_usage" in self.dialect.features:
                extras.pop("usage", None)
            call.respond(extras | {"stopReason": reason if kept else "end_turn"})

    def _drop_prompt(self, prompt_id: str, reason: str) -> None:
        if call := self.prompts.pop(prompt_id, None):
            if self.dialect.version == 1 and reason == "cancelled":
                call.respond({"stopReason": "cancelled"})
            else:
                call.fail(RpcError(errors.CANCELLED, f"The prompt was {reason} before it ran"))

    def _ask(self, ask_id: str) -> None:
        if self.present and (ask := self.hosted.state.asked.get(ask_id)):
            self._questions.ask(ask_id, ask)
