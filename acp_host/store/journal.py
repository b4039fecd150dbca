"""A session's log as its writer sees it: takes updates now, and says when they are on disk."""

import asyncio
import os
from collections.abc import Callable, Iterable
from functools import partial
from random import Random
from time import sleep, time
from typing import Any, Final, Protocol

from acp_host.codec import MAX_DEPTH, Json, dumps, dumps_text, dumps_within, loads, well_formed
from acp_host.conversation import facts
from acp_host.conversation.events import (
    FACT_PREFIX,
    MESSAGE_CHUNKS,
    MESSAGE_TYPES,
    UNKNOWN_TIME,
    Draft,
    Entry,
    Event,
    Fact,
    Run,
    chunk_text,
    wrap,
)
from acp_host.conversation.fold import checked_id, identify
from acp_host.conversation.state import State
from acp_host.conversation.statuses import Statuses
from acp_host.protocol import from_v1
from acp_host.store.append import Batch, Tip
from acp_host.store.errors import StoreError
from acp_host.tasks import Signal

# A producer gives way to the event loop this often, and waits for the disk past this weight.
_TIME_SLICE: Final = 0.002
_MAX_WEIGHT: Final = 512 * 1024
_ROW_WEIGHT: Final = 64
# Chunks that wait for the same commit share the first one's time, for up to this many seconds.
# So the further a host falls behind, the less each chunk costs it.
_RUN_SPAN: Final = 0.1
# Whatever is logged must be fit to import.
DEEPEST: Final = MAX_DEPTH + 20  # an update, inside all that a host may put around it
MAX_EVENT_BYTES: Final = 128 * 1024 * 1024


_random = Random()  # not os.urandom, which gives up the GIL at every call
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


def new_id(prefix: str) -> str:
    """Unique, and in order of time, so that an index of them grows at one end."""
    return f"{prefix}_{int(time() * 1000):011x}{_random.getrandbits(52):013x}"


def new_session_id() -> str:
    """Random throughout, so that a short prefix tells it from the rest."""
    return f"sess_{os.urandom(10).hex()}"


def checked(update: Any, options: list[Json]) -> Json:
    """A private copy of a caller's update, in v2's shape. Raises ValueError if it is unfit."""
    update = from_v1.as_json(update)
    kind = checked_id(update.get("sessionUpdate"), "sessionUpdate of an update")
    if kind.startswith(FACT_PREFIX) or kind == "replay_complete":
        raise ValueError(f"Only the host itself may write a {kind} update")
    # An update may wrap what a client sent, so it may be a little deeper than that.
    copy: Json = from_v1.upgrade(loads(dumps_within(update, MAX_DEPTH + 10)), options)
    if (kind in MESSAGE_CHUNKS or kind in MESSAGE_TYPES) and copy.get("messageId") in (None, ""):
        copy.pop("messageId", None)
    else:
        identify(copy)
    if kind in MESSAGE_CHUNKS:
        _check_blocks(kind, [copy.get("content")])
    elif kind in MESSAGE_TYPES:
        _check_blocks(kind, copy.get("content") or [])
    return copy


def created(cwd: str, owner: str | None) -> Json:
    if "\0" in cwd or well_formed(cwd) != cwd or len(cwd.encode()) > 2048:
        raise ValueError("A working directory must be at most 2048 bytes of UTF-8, with no NUL")
    return facts.created(cwd=cwd, owner=owner and checked_id(owner, "owner"))


def _check_blocks(kind: str, blocks: Any) -> None:
    """Bare text in place of a block is an easy slip, and no client would show it."""
    if type(blocks) is not list or not all(
        type(block) is dict
        and type(block.get("text" if block.get("type") == "text" else "type")) is str
        for block in blocks
    ):
        shape = "a block" if kind in MESSAGE_CHUNKS else "a list of blocks"
        raise ValueError(
            f'The content of {kind} must be {shape}, like {{"type": "text", "text": "Hi"}}'
        )


def _check_size(raw: bytes) -> bytes:
    if len(raw) > MAX_EVENT_BYTES:
        raise ValueError(f"An update may have at most {MAX_EVENT_BYTES:,} bytes")
    return raw


class Committer(Protocol):
    """What commits journals: `writer.Writer`."""

    last_streamed: Journal | None

    def schedule(self, journal: Journal) -> None: ...

    def hurry(self) -> None: ...


class Journal:
    """Numbers one session's events and hands them to the writer. It never blocks to take one."""

    def __init__(self, writer: Committer, tip: Tip) -> None:
        self.tip = tip
        self.committed = tip.state.head
        self.failure: StoreError | None = None
        self.on_commit: Callable[[list[Entry]], None] = lambda entries: None
        self.on_failure: Callable[[StoreError], None] = lambda error: None
        self.on_progress: Callable[[], None] = lambda: None  # text, though it was thought blocked
        self.statuses = Statuses()
        self.chooser: str | None = None  # who is setting an option, which an agent may announce
        self.withheld = False  # whether an unlisted session is still kept from the feed
        self._writer = writer
        self._state = tip.state.copy()
        self._pending = Batch(tip, [])
        self._batches_taken = self._batches_done = 0
        self._progress = Signal()
        self._weight = 0
        self._outpaces_disk = False
        self._run: Run | None = None
        self._run_ends = self._slice_start = 0.0
        self._undated = False
        # The kind and ID of the message that a chunk without an ID continues, by subagent.
        self._messages: dict[str, tuple[str, str]] = {}

    @property
    def state(self) -> State:
        """The state after everything added so far, on disk or not."""
        self._end_run()
        return self._state

    def add_text(
        self, kind: str, text: str, message_id: str | None = None, actor: str | None = None
    ) -> bool:
        """Add a plain text chunk. Returns whether the producer should now call `pace`."""
        run = self._run
        if len(text) > _MAX_WEIGHT:
            _check_size(dumps(text))
        self._weight += len(text) + _ROW_WEIGHT
        writer, now = self._writer, time()
        if writer.last_streamed is not self:  # so the event loop has run since the last chunk
            writer.last_streamed, self._slice_start = self, now
        if (
            run is not None
            and self._weight <= _MAX_WEIGHT
            and now < self._run_ends
            and run.kind == kind
            and (message_id is None or message_id == run.message_id)
            and run.actor == actor
        ):
            run.texts.append(text)
            run.last_seq += 1
            return not 0 <= now - self._slice_start < _TIME_SLICE
        self._run_ends = now + _RUN_SPAN
        message_id = self._message_id("", kind, message_id)
        seq, at, turn, _ = self._stamp(kind, {}, message_id)
        self._run = Run(seq, at, turn, message_id, actor, kind, [text])
        return self._queue(self._run)

    def add(self, update: Json, actor: str | None = None, child: str = "") -> bool:
        """Add a `checked` update or a fact. Returns whether the producer should call `pace`."""
        kind = update["sessionUpdate"]
        if not child and (text := chunk_text(update)) is not None:
            return self.add_text(kind, text, update.get("messageId"), actor)
        own_id = None
        if kind in MESSAGE_CHUNKS or kind in MESSAGE_TYPES:
            own_id = update["messageId"] = self._message_id(child, kind, update.get("messageId"))
        elif kind in ("session_message", "session_message_chunk"):
            own_id = update["messageId"]
        elif kind in (Fact.HELD, Fact.INSERTED, Fact.STEERED, Fact.DROPPED):
            own_id = update["promptId"]
            if kind == Fact.INSERTED:
                self._pending.minted.add(own_id)
        elif kind in ("tool_call_update", "tool_call_content_chunk", "compaction_update"):
            self._track_status(child, update)
        elif kind == "config_option_update":
            actor = actor or self.chooser
        update = wrap(child, update)
        raw = _check_size(dumps_within(update, DEEPEST))
        # That may stand for half a surrogate pair, which no column takes.
        if not raw.isascii() and "\ufffd".encode() in raw:
            update = loads(raw)
        was_in_turn = self.state.in_turn
        event = Event(*self._stamp(update["sessionUpdate"], update, own_id), actor, update, raw)
        self._state.apply(event)
        if kind == Fact.INSERTED or self._state.in_turn != was_in_turn:
            self._messages.clear()
            self.statuses.end_turn()
        self._weight += len(raw) + _ROW_WEIGHT
        self._writer.hurry()
        return self._queue(event)

    def add_all(self, drafts: Iterable[Draft]) -> None:
        for draft in drafts:
            self.add(*draft)

    def add_past(self, updates: Iterable[tuple[str, Json]]) -> None:
        """Add (subagent, update) pairs from before the log was kept, whose times nobody knows."""
        self.end_message()
        statuses, self.statuses, self._undated = self.statuses, Statuses(), True
        try:
            for child, update in updates:
                self.add(update, child=child)
        finally:
            self.end_message()
            # A call that they leave unfinished is not this host's to call cancelled.
            self.statuses, self._undated = statuses, False

    def end_message(self) -> None:
        """Make the next chunk without an ID begin a new message."""
        self._end_run()
        self._messages.pop("", None)

    def reply(self, command_id: int, reply: Json) -> None:
        """Answer a command from the inbox, in the same commit as the events added for it."""
        self._pending.replies.append({"id": command_id, "command": "", "reply": dumps_text(reply)})
        self._writer.schedule(self)
        self._writer.hurry()

    async def announce(self) -> None:
        """Let the feed have the session, now that it has its ID for good."""
        self.withheld = False
        self._writer.schedule(self)
        self._writer.hurry()
        await self._wait_for(self._batches_taken + 1)

    async def pace(self) -> None:
        """Let the event loop run, and wait for the disk if too much is unsaved."""
        if self._weight > _MAX_WEIGHT:
            self._writer.hurry()
            await self._progress.until(lambda: self._weight <= _MAX_WEIGHT or self.failure)
        else:
            if self._outpaces_disk:
                sleep(0)  # for the writer's thread, which seldom wins the GIL from a busy loop
            await asyncio.sleep(0)
        if self.failure:
            raise self.failure
        self._slice_start = time()

    async def flush(self) -> None:
        """Wait until everything added so far is on disk."""
        target = self._batches_taken + bool(self._pending.entries or self._pending.replies)
        if target > self._batches_taken:
            self._writer.hurry()
        await self._wait_for(target)

    async def _wait_for(self, target: int) -> None:
        await self._progress.until(lambda: self._batches_done >= target or self.failure)
        if self._batches_done < target:
            assert self.failure
            raise self.failure

    # The writer's side.

    def take(self) -> Batch:
        self._end_run()
        batch, self._pending = self._pending, Batch(self.tip, [])
        batch.withheld, batch.weight = self.withheld, self._weight
        self._batches_taken += 1
        self._outpaces_disk = self._weight > _MAX_WEIGHT
        if self._outpaces_disk:
            # The producer waits. Let it go on when it would no longer compete for the GIL.
            loop = asyncio.get_running_loop()
            batch.on_prepared = partial(loop.call_soon_threadsafe, self._make_room)
        else:
            self._weight = 0
        return batch

    def _make_room(self) -> None:
        self._weight = 0
        self._progress.notify()

    def saved(self, batch: Batch) -> None:
        self._batches_done += 1
        self._progress.notify()
        if batch.entries:
            self.committed = batch.entries[-1].last_seq
            self.on_commit(batch.entries)

    def fail(self, error: StoreError) -> None:
        """Give up for good. What was not saved is lost, and nobody has seen it."""
        if self.failure is None:
            self.failure = error
            self._end_run()
            self._progress.notify()
            self.on_failure(error)

    def _end_run(self) -> None:
        if self._run is not None:
            self._state.apply(self._run)
            self._run = None

    def _queue(self, entry: Entry) -> bool:
        if not self._pending.entries:  # the writer took the rest, so the event loop has just run
            self._slice_start = time()
            self._writer.schedule(self)
        self._pending.entries.append(entry)
        return self._weight > _MAX_WEIGHT or not 0 <= time() - self._slice_start < _TIME_SLICE

    def _stamp(
        self, kind: str, update: Json, own_id: str | None
    ) -> tuple[int, int, int | None, str | None]:
        """The next event's sequence number, time, turn and message ID."""
        if self.failure:
            raise self.failure
        state = self.state
        # A clock set back must not reorder the log.
        at = UNKNOWN_TIME if self._undated else max(int(time() * 1000), state.at)
        # A host says when its turns begin. `Store` and an agent's replay do not.
        implied = self.tip.holder is None or self._undated
        if state.starts_turn(kind, update, own_id, implied):
            return state.head + 1, at, state.turns + 1, own_id or new_id("msg")
        if state.in_turn:
            return state.head + 1, at, state.turns, own_id or state.prompt_id
        return state.head + 1, at, None, own_id

    def _message_id(self, child: str, kind: str, given: str | None) -> str:
        if self._state.asked and kind in MESSAGE_CHUNKS and not child:
            self.on_progress()
        current_kind, current_id = self._messages.get(child, ("", ""))
        continues = kind == current_kind and kind in MESSAGE_CHUNKS
        if given:
            message_id = checked_id(given, "messageId")
        elif continues:
            message_id = current_id
        else:
            self._pending.minted.add(message_id := new_id("msg"))
        self._messages[child] = kind, message_id
        return message_id

    def _track_status(self, child: str, update: Json) -> None:
        identity = identify(update)
        assert identity
        key = (child, *identity)
        if key not in self.statuses:
            self._messages.pop(child, None)
        self.statuses.note(key, update)
