"""The fold: how events become the messages, tool calls and plans of a conversation.

An entity is keyed by (subagent session, type, ID). Its first event fixes its position and later
ones patch it: an omitted field keeps, null clears, a value replaces, and a chunk appends.
A cleared field stays as null, so that a replay also clears it in a client that still has it.
"""

import binascii
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Final, TypeGuard

from acp_host.codec import Json
from acp_host.conversation.events import (
    FACT_PREFIX,
    FINAL_STATUSES,
    MESSAGE_CHUNKS,
    MESSAGE_TYPES,
    NOTICE_META,
    REPORTED_META,
    Entry,
    Event,
    Fact,
    Run,
    member,
    plain_text,
    text_block,
    text_of,
    typed,
    unwrap,
)

Key = tuple[str, str, str]

# Update kind -> (entity type, the field that holds its ID).
_IDENTITY: Final = {
    **{kind: (kind, "messageId") for kind in MESSAGE_TYPES},
    **{kind: (entity_type, "messageId") for kind, entity_type in MESSAGE_CHUNKS.items()},
    "session_message": ("session_message", "messageId"),
    "session_message_chunk": ("session_message", "messageId"),
    "tool_call_update": ("tool_call", "toolCallId"),
    "tool_call_content_chunk": ("tool_call", "toolCallId"),
    "terminal_update": ("terminal", "terminalId"),
    "terminal_output_chunk": ("terminal", "terminalId"),
    "compaction_update": ("compaction", "compactionId"),
    "compaction_summary_chunk": ("compaction", "compactionId"),
    "plan_update": ("plan", "planId"),
    "plan_removed": ("plan", "planId"),
    "subagent_update": ("subagent", "sessionId"),
    "cursor_update": ("cursor", "cursorId"),
    Fact.NOTE: ("note", "noteId"),
}

# Kinds that describe the session or the moment, and have no place in its history.
NOT_HISTORY: Final = frozenset(
    {
        "state_update",
        "notice",
        "usage_update",
        "token_usage",
        "session_info_update",
        "config_option_update",
        "available_commands_update",
        "prompt_suggestions_update",
        "replay_complete",
        "session_rewound",
    }
)

CHUNK_KINDS: Final = frozenset(kind for kind in _IDENTITY if kind.endswith("_chunk"))
_REPLACED_WHOLE: Final = ("plan", "note", "other")
_NULL_DEFAULTS: Final[dict[str, Json]] = {
    "tool_call": {"kind": "other", "status": "pending"},
    "compaction": {"status": "in_progress"},
}
MAX_ID_BYTES: Final = 512
HOST_NOTES: Final = "acp_host/"  # begins the names of the notes that are no backend's
REFUSALS: Final = ("reject_once", "reject_always")


def identify(update: Json) -> tuple[str, str] | None:
    """The type and ID of the entity that a known kind of update belongs to.

    Raises ValueError if the ID is missing or unusable.
    """
    kind = update["sessionUpdate"]
    identity = _IDENTITY.get(kind)
    if identity is None:
        return None
    entity_type, id_field = identity
    holder = update.get("plan") if kind == "plan_update" else update
    entity_id = holder.get(id_field) if isinstance(holder, dict) else None
    if is_id(entity_id):
        return entity_type, entity_id
    raise _not_an_id(f"{id_field} of {kind}")


def is_id(value: Any) -> TypeGuard[str]:
    """Whether both databases can store and index it. One that cannot would fail a shared commit."""
    try:
        size = len(value.encode()) if isinstance(value, str) else 0
    except UnicodeEncodeError:
        return False
    return 0 < size <= MAX_ID_BYTES and "\0" not in value


def checked_id(value: Any, name: str) -> str:
    if not is_id(value):
        raise _not_an_id(name)
    return value


def _not_an_id(name: str) -> ValueError:
    return ValueError(f"The {name} must be a string of 1 to {MAX_ID_BYTES} UTF-8 bytes, no NUL")


def key_of(entry: Entry) -> Key | None:
    """The entity that an entry changes, if any."""
    if isinstance(entry, Run):
        return "", MESSAGE_CHUNKS[entry.kind], entry.message_id
    child, update = unwrap(entry.update)
    if identity := identify(update):
        return child, *identity
    kind = update["sessionUpdate"]
    if kind in NOT_HISTORY or kind.startswith(FACT_PREFIX):
        return None
    return child, "other", str(entry.seq)


def is_chunk(entry: Entry) -> bool:
    if entry.kind == Fact.CHILD and isinstance(entry, Event):
        return entry.update["update"]["sessionUpdate"] in CHUNK_KINDS
    return entry.kind in CHUNK_KINDS


def patch(fields: Json, update: Json) -> None:
    """Apply an upsert's fields. `_meta` merges one level deep."""
    meta = fields.get("_meta")
    fields.update(update)
    if "_meta" in update and isinstance(meta, dict):
        new = update["_meta"]
        fields["_meta"] = meta | new if isinstance(new, dict) else dict.fromkeys(meta)


@dataclass(slots=True)
class Entity:
    """A message, thought, tool call, terminal, plan, compaction, subagent, cursor or note."""

    child: str  # the subagent session that it belongs to, or ""
    type: str
    id: str
    seq: int = 0  # of its first event
    last_seq: int = 0
    turn: int | None = None
    at: int = 0
    updated_at: int = 0
    fields: Json = field(default_factory=dict, repr=False)
    # What other events say of a tool call (see audit.py). It is replaced, never changed.
    audit: Json = field(default_factory=dict, repr=False, compare=False)
    # Chunks wait here until someone reads, so that appending never copies what came before.
    _tail: list[Any] = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def begun_by(cls, key: Key, entry: Entry) -> Entity:
        return cls(*key, entry.seq, entry.seq - 1, entry.turn, entry.at, entry.at)

    def unborn(self) -> Entity:
        """This entity before its first event."""
        return Entity(
            *self.key, self.seq, self.seq - 1, self.turn, self.at, self.at, {}, self.audit
        )

    def copy(self) -> Entity:
        return replace(self, fields=self.update.copy(), _tail=[])

    @property
    def key(self) -> Key:
        return self.child, self.type, self.id

    @property
    def update(self) -> Json:
        """The one v2 update that recreates this entity as it stands."""
        if not self.fields:
            self._begin()
        if self._tail:
            self._join_tail()
        return self.fields

    @property
    def text(self) -> str:
        """The text of a message, or of a compaction's summary."""
        return text_of(self.update.get(self._list_field))

    @property
    def status(self) -> str | None:
        """The status of a tool call or compaction."""
        default = _NULL_DEFAULTS.get(self.type)
        return str(self.fields.get("status", default["status"])) if default else None

    @property
    def permission(self) -> str | None:
        """How the last question about a tool call was answered, as in `acp_tool_calls`."""
        return self.audit.get("permission")

    @property
    def subagent(self) -> str | None:
        """Claude's adapter names only the call that began it, unless a client asks for more."""
        meta = member(self.fields, "_meta", "claudeCode")
        return self.child or typed(meta, "parentToolUseId", str) or None

    @property
    def is_notice(self) -> bool:
        """Whether the host, not the agent, wrote this message."""
        meta = self.fields.get("_meta")
        return isinstance(meta, dict) and bool(meta.get(NOTICE_META))

    def apply(self, entry: Entry) -> None:
        """Fold in one of this entity's entries, skipping any part that it already has."""
        if (last_seq := entry.last_seq) <= self.last_seq:
            return
        if isinstance(entry, Run):
            self._tail.append("".join(entry.after(self.last_seq).texts))
        elif self.permission in REFUSALS and entry.seq >= self.audit["seq"]:
            self.absorb(as_refused(unwrap(entry.update)[1]))
        else:
            self.absorb(unwrap(entry.update)[1])
        self.last_seq, self.updated_at = last_seq, entry.at

    def absorb(self, update: Json) -> None:
        """Fold in a bare update."""
        if self.type in _REPLACED_WHOLE:
            self.fields = update
            return
        if not self.fields:
            self._begin()
        if update["sessionUpdate"] not in CHUNK_KINDS:
            self._upsert(update)
        elif self.type == "terminal":
            self._tail.append(decode_output(update.get("data")))
        elif isinstance(item := update.get("content"), dict):
            text = plain_text(item)
            self._tail.append(item if text is None else text)

    @property
    def _list_field(self) -> str:
        return "summary" if self.type == "compaction" else "content"

    def _begin(self) -> None:
        if self.type not in _REPLACED_WHOLE:
            is_message = self.type in _IDENTITY
            kind = self.type if is_message else f"{self.type}_update"
            self.fields = {"sessionUpdate": kind, _IDENTITY[kind][1]: self.id}
            if is_message:
                self.fields["content"] = []

    def _upsert(self, update: Json) -> None:
        fields = self.fields
        status, anchor = fields.get("status"), fields.get("anchor")
        if self._tail and ("output" if self.type == "terminal" else self._list_field) in update:
            self._tail.clear()
        patch(fields, update)
        if None in update.values():
            for name, default in _NULL_DEFAULTS.get(self.type, {}).items():
                if fields.get(name, default) is None:
                    fields[name] = default
        if self.type == "tool_call" and regresses(status, fields.get("status")):
            fields["status"] = status
        if self.type == "cursor" and anchor:
            fields["anchor"] = anchor

    def _join_tail(self) -> None:
        tail, self._tail = self._tail, []
        if self.type == "terminal":
            data = terminal_output(self.fields) + b"".join(tail)
            self.fields["output"] = {"data": b64encode(data).decode()}
            return
        existing = self.fields.get(self._list_field)
        blocks = list(existing) if isinstance(existing, list) else []
        texts: list[str] = []
        for item in (*tail, None):
            if isinstance(item, str):
                if not texts and blocks and plain_text(blocks[-1]) is not None:
                    texts.append(blocks.pop()["text"])
                texts.append(item)
                continue
            if texts:
                blocks.append(text_block("".join(texts)))
                texts = []
            if item is not None:
                blocks.append(item)
        self.fields[self._list_field] = blocks


def regresses(old: Any, new: Any) -> bool:
    """Whether a tool call's status would leave a final one, or return to pending."""
    if old is None or new == old:
        return False
    return old in FINAL_STATUSES or new in ("pending", None)


def as_refused(update: Json) -> Json:
    """A call that was refused is never completed. What was reported is kept beside that."""
    if update.get("status") != "completed":
        return update
    meta = update["_meta"] if isinstance(update.get("_meta"), dict) else {}
    return update | {"status": "failed", "_meta": meta | {REPORTED_META: "completed"}}


def decode_output(data: Any) -> bytes:
    try:
        return b64decode(data)
    except binascii.Error, TypeError, ValueError:
        return b""


def terminal_output(update: Json) -> bytes:
    output = update.get("output")
    return decode_output(output.get("data")) if isinstance(output, dict) else b""


def terminal_text(update: Json) -> str:
    return terminal_output(update).decode(errors="replace")


def encode_output(text: str) -> str:
    return b64encode(text.encode(errors="replace")).decode()


def fold(entries: Iterable[Entry]) -> list[Entity]:
    """The conversation that these entries describe, in order of first appearance."""
    entities: dict[Key, Entity] = {}
    for entry in entries:
        if key := key_of(entry):
            if key not in entities:
                entities[key] = Entity.begun_by(key, entry)
            entities[key].apply(entry)
    return list(entities.values())


def from_summary(entities: Iterable[Entity]) -> list[Entity]:
    """What an agent or a model is to see: the last summary, its turn's prompt, and what followed.

    Subagents' work is left out.
    """
    kept: list[Entity] = []
    for entity in (each for each in entities if not each.child):
        if entity.type != "compaction":
            kept.append(entity)
        elif entity.status == "completed" and entity.text.strip():
            prompts = (e for e in kept if e.type == "user_message" and e.turn == entity.turn)
            kept = [entity, *prompts]
    return kept
