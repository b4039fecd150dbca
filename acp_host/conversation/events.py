"""The log's vocabulary: v2-shaped session updates, and the host's own facts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from hashlib import sha256
from typing import Any, Final, NamedTuple

from acp_host.codec import Json, dumps, dumps_each, storable

FACT_PREFIX: Final = "_host/"


class Fact:
    """Kinds of event that the host records about itself. Clients never receive them as such.

    `facts.py` has the fields of those that have any.
    """

    CREATED: Final = "_host/created"
    SETTINGS: Final = "_host/settings"
    HELD: Final = "_host/prompt_held"
    DROPPED: Final = "_host/prompt_dropped"
    INSERTED: Final = "_host/prompt_inserted"
    STEERED: Final = "_host/prompt_steered"
    REWOUND: Final = "_host/rewound"
    ASKED: Final = "_host/asked"
    ANSWERED: Final = "_host/answered"
    NOTE: Final = "_host/note"
    CHILD: Final = "_host/child"
    ADOPTED: Final = "_host/adopted"
    RELAYED: Final = "_host/relayed"
    MOVED: Final = "_host/moved"
    REOPENED: Final = "_host/reopened"
    INTERRUPTED: Final = "_host/interrupted"
    SUSPENDED: Final = "_host/suspended"
    RESUMED: Final = "_host/resumed"
    NOTIFIED: Final = "_host/notified"
    CANCELLED: Final = "_host/cancelled"
    CLOSED: Final = "_host/closed"
    ARCHIVED: Final = "_host/archived"
    UNARCHIVED: Final = "_host/unarchived"
    DELETED: Final = "_host/deleted"
    RESTORED: Final = "_host/restored"
    REDACTED: Final = "_host/redacted"
    PURGED: Final = "_host/purged"  # in the feed alone, as the session has no log by then


# Marks an agent message in which the host itself speaks to the user.
NOTICE_META: Final = "acp_host/notice"
ID_PREFIX_META: Final = "acp_host/idPrefix"  # narrows a `session/list`
# In an update's `_meta`: what else the notification that carried it had in its params.
ENVELOPE_META: Final = "acp_host/envelope"
# On a refused tool call that was reported as completed, and so has the status "failed".
REPORTED_META: Final = "acp_host/reportedStatus"
REDACTED: Final = "[redacted]"  # stands where a text was removed
UNKNOWN_TIME: Final = 0  # the `at` of adopted events
UNREPORTED_END: Final = "_unreported"  # the stop reason of work whose end v1 has no way to report
# How the errors begin that end a turn because its host could not go on.
HOST_STOPPED: Final = "The host was stopped during this turn"
HOST_CRASHED: Final = "The host stopped unexpectedly during this turn"
NOT_SAVED: Final = "The turn could not be saved, so it was stopped"

MESSAGE_CHUNKS: Final = {
    "user_message_chunk": "user_message",
    "agent_message_chunk": "agent_message",
    "agent_thought_chunk": "agent_thought",
}
MESSAGE_TYPES: Final = frozenset(MESSAGE_CHUNKS.values())
FROM_USER: Final = ("user_message", "user_message_chunk")
WORKING_STATES: Final = ("running", "requires_action")
FINAL_STATUSES: Final = ("completed", "failed", "cancelled")

MAX_SEQ: Final = 2**32 - 1
GENESIS: Final = bytes(32)


class Draft(NamedTuple):
    """An event that has no place in the log yet."""

    update: Json
    actor: str | None = None
    child: str = ""  # the subagent session that it belongs to


@dataclass(slots=True)
class Event:
    """One update, at its place in a session's log."""

    seq: int
    at: int  # milliseconds since the epoch, or UNKNOWN_TIME
    turn: int | None
    message_id: str | None
    actor: str | None
    update: Json
    raw: bytes  # `update` as it is stored and hashed
    kind: str = field(init=False, repr=False)
    last_seq: int = field(init=False, repr=False)  # as in a `Run`

    def __post_init__(self) -> None:
        self.kind, self.last_seq = self.update["sessionUpdate"], self.seq

    @property
    def time(self) -> datetime | None:
        return known_time(self.at)


@dataclass(slots=True)
class Run:
    """Consecutive plain text chunks of one message: many events, handled as one."""

    seq: int
    at: int
    turn: int | None
    message_id: str
    actor: str | None
    kind: str
    texts: list[str]
    last_seq: int = field(init=False, repr=False)  # whoever adds a text adds to this too
    _encoded: Sequence[bytes] = field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        self.last_seq = self.seq + len(self.texts) - 1

    @property
    def encoded(self) -> Sequence[bytes]:
        """Each text as a JSON string. An update is `opening + encoded[i] + CLOSING`."""
        if len(self._encoded) != len(self.texts):
            self._encoded = dumps_each(self.texts)
        return self._encoded

    @property
    def opening(self) -> bytes:
        return _opening(self.kind, self.message_id)

    def events(self) -> Iterator[Event]:
        opening, kind, message_id = self.opening, self.kind, self.message_id
        for seq, (encoded, text) in enumerate(zip(self.encoded, self.texts, strict=True), self.seq):
            update = {"sessionUpdate": kind, "messageId": message_id, "content": text_block(text)}
            raw = opening + encoded + CLOSING
            yield Event(seq, self.at, self.turn, message_id, self.actor, update, raw)

    def after(self, seq: int) -> Run:
        """The chunks that follow `seq`."""
        if seq < self.seq:
            return self
        texts = self.texts[seq + 1 - self.seq :]
        return Run(seq + 1, self.at, self.turn, self.message_id, self.actor, self.kind, texts)


@lru_cache(4096)
def _opening(kind: str, message_id: str) -> bytes:
    start = b'{"sessionUpdate":"%b","messageId":%b,"content":{"type":"text","text":'
    return start % (kind.encode(), dumps(message_id))


CLOSING: Final = b"}}"

Entry = Event | Run


def expand(entries: Iterable[Entry]) -> Iterator[Event]:
    for entry in entries:
        if isinstance(entry, Run):
            yield from entry.events()
        else:
            yield entry


def extend_chain(chain: bytes, entry: Entry) -> bytes:
    """Hash an entry into a chain, one link per event, so that batching leaves no trace."""
    header = dumps([entry.at, entry.turn, entry.message_id, entry.actor])
    if isinstance(entry, Event):
        link = sha256(chain + header)
        link.update(entry.raw)  # which may be too large to copy in passing
        return link.digest()
    header += entry.opening
    for encoded in entry.encoded:
        chain = sha256(b"%b%b%b}}" % (chain, header, encoded)).digest()
    return chain


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def host_message(text: str) -> Json:
    """A message, not a notice: every client shows it, and a replay has it too."""
    content = [text_block(f"{text}\n\n")]
    return {"sessionUpdate": "agent_message", "content": content, "_meta": {NOTICE_META: True}}


def host_notice(text: str) -> Json:
    """For the moment alone. A client that shows no notices gets it as a message."""
    return {
        "sessionUpdate": "notice",
        "severity": "info",
        "title": text,
        "_meta": {NOTICE_META: True},
    }


def plain_text(block: Any) -> str | None:
    """The text of a content block that holds text and nothing else."""
    if type(block) is dict and len(block) == 2 and block.get("type") == "text":
        text = block.get("text")
        return text if type(text) is str else None
    return None


def chunk_text(update: Json) -> str | None:
    """The text of an update that a `Run` can stand for exactly."""
    if update["sessionUpdate"] in MESSAGE_CHUNKS and len(update) == 2 + ("messageId" in update):
        return plain_text(update.get("content"))
    return None


def text_of(blocks: Any) -> str:
    """The text in a list of content blocks."""
    if type(blocks) is list and len(blocks) == 1 and (text := plain_text(blocks[0])) is not None:
        return text
    return "".join(
        block["text"]
        for block in objects(blocks)
        if block.get("type") == "text" and isinstance(block.get("text"), str)
    )


def objects(value: Any) -> list[Json]:
    """The objects in what should be a list of them: stored updates are not schema-checked."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def member(value: Any, *path: str) -> Any:
    """What lies at a path through nested objects, or None."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def typed(holder: Any, name: str, expected: type) -> Any:
    """A field that fits a column of that type, or None: updates are not schema-checked."""
    value = holder.get(name) if isinstance(holder, dict) else None
    if type(value) is not expected or (type(value) is int and abs(value) >= 2**63):
        return None
    return storable(value) if isinstance(value, str) else value


def is_interruption(idle: Json) -> bool:
    """Whether a `state_update` ends a turn that its host cut short."""
    message = typed(idle.get("error"), "message", str) or ""
    return message.startswith((HOST_STOPPED, HOST_CRASHED, NOT_SAVED))


def fork_point(prompt_id: str) -> Json:
    """The cursor before a prompt."""
    anchor = {"type": "user_message", "messageId": prompt_id, "position": "before"}
    cursor = {"cursorId": prompt_id, "capabilities": {"fork": {}}, "anchor": anchor}
    return {"sessionUpdate": "cursor_update", **cursor}


def unwrap(update: Json) -> tuple[str, Json]:
    """The subagent session that an update belongs to ("" for none), and the update itself."""
    if update["sessionUpdate"] == Fact.CHILD:
        return update["sessionId"], update["update"]
    return "", update


def wrap(child: str, update: Json) -> Json:
    return {"sessionUpdate": Fact.CHILD, "sessionId": child, "update": update} if child else update


def to_datetime(at: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=at)


def known_time(at: int) -> datetime | None:
    return None if at == UNKNOWN_TIME else to_datetime(at)


def rfc3339(at: int) -> str | None:
    time = known_time(at)
    return timestamp(time) if time else None


def timestamp(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
