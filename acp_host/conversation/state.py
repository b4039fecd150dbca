"""A session's state machine: what its log says about it now, apart from its history.

    idle --prompt inserted, or "running"--> running <--> requires_action
    any  --"idle"--> idle

A turn is everything from leaving idle to returning there. Prompts that arrive meanwhile are
held, and each held prompt is later inserted, steered or dropped. Every ask is answered once.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation import usage
from acp_host.conversation.agent_note import NOTE_PREFIX, AgentNote
from acp_host.conversation.config import mode_option, options_after
from acp_host.conversation.events import (
    FACT_PREFIX,
    FROM_USER,
    WORKING_STATES,
    Entry,
    Event,
    Fact,
    is_interruption,
    member,
    objects,
    text_block,
    text_of,
    typed,
)
from acp_host.conversation.fold import CHUNK_KINDS, Key, is_id, patch
from acp_host.conversation.titles import title_of

# Raise it when `State` gains a field, or folds an event differently. A snapshot of any other
# version is then passed over, and the state is folded again from the log.
SNAPSHOT_VERSION: Final = 5
_VERSION: Final = "needs a newer acp-host"  # a 0.1.0 that is still running quotes it in its error

ACTIVITIES: Final = ("working", "waiting", "interrupted", "idle")
PREVIEW: Final = 200  # the characters by which a prompt is shown in a list

_BACKGROUND_IDS: Final = {
    "terminal": "terminalId",
    "tool_call": "toolCallId",
    "subagent": "sessionId",
}


def idle() -> Json:
    return {"sessionUpdate": "state_update", "state": "idle"}


@dataclass(slots=True)
class State:
    """Fields are replaced, never changed in place, so `copy` is cheap and its result stable."""

    head: int = 0
    at: int = 0  # of the last event
    updated_at: int = 0  # of the last activity that a user would call one
    created_at: int = 0
    deleted_at: int | None = None
    archived_at: int | None = None
    cwd: str = ""
    owner: str | None = None
    forked_from: str | None = None
    settings: Json = field(default_factory=dict)
    turns: int = 0
    in_turn: bool = False
    prompt_id: str | None = None  # of the latest turn
    status: Json = field(default_factory=idle)
    held: dict[str, Json] = field(default_factory=dict)  # by prompt ID, in arrival order
    asked: dict[str, Json] = field(default_factory=dict)  # by ask ID
    info: Json = field(default_factory=dict)
    titled_by_user: bool = False
    first_words: str = ""  # the title, where no host is there to log one
    usage: Json = field(default_factory=dict)
    config_options: list[Json] = field(default_factory=list)
    commands: list[Json] = field(default_factory=list)
    inherited: int = 0  # the events that a fork copied
    interrupted: bool = False  # whether its host cut the latest turn short
    agent: str | None = None  # the backend, or the name that a wrapped one gives itself
    mode: Json = field(default_factory=dict)  # its `value`, and `by` whom and `at` what time
    spent: Json = field(default_factory=dict)  # by the latest turn; see usage.py
    meter: Json = field(default_factory=dict)
    rewinds: list[list[int]] = field(default_factory=list)  # each one's first event, and its own
    resumable: Json = field(default_factory=dict)  # if the running turn is; see resuming.py

    @property
    def title(self) -> str | None:
        title = self.info.get("title", self.first_words or None)
        return title if isinstance(title, str) else None

    @property
    def config(self) -> dict[str, Any]:
        return {option["configId"]: option.get("currentValue") for option in self.config_options}

    @property
    def chosen(self) -> Json:
        """`config`, with the values of options that the backend does not offer just now."""
        earlier: Json = self.settings.get("chosen", {})
        return earlier | self.config

    @property
    def busy(self) -> bool:
        """Whether there is work that only the session's present owner can go on with."""
        return self.in_turn or bool(self.held or self.asked or self.status.get("background"))

    @property
    def activity(self) -> str:
        """One of ACTIVITIES, as far as the log knows: its host may have died since."""
        if self.asked:
            return "waiting"
        if self.interrupted and not self.status.get("background"):
            return "interrupted"
        return "working" if self.busy else "idle"

    @property
    def only_waits(self) -> bool:
        """Whether nothing will happen until a person answers."""
        is_blocked = self.status.get("state") == "requires_action"
        return bool(self.asked) and (is_blocked if self.in_turn else not self.background)

    @property
    def model(self) -> str | None:
        """The one that is chosen, which may be an alias."""
        options = (option for option in self.config_options if option.get("category") == "model")
        chosen = typed(next(options, None), "currentValue", str)
        name: str | None = chosen or typed(
            member(self.settings, "setup", "models"), "currentModelId", str
        )
        return name

    @property
    def background(self) -> list[Key]:
        """The entities that go on working between turns."""
        return [
            ("", item["type"], item[id_field])
            for item in objects(self.status.get("background"))
            if (id_field := _BACKGROUND_IDS.get(str(item.get("type"))))
            and is_id(item.get(id_field))
        ]

    def copy(self) -> State:
        return replace(self)

    def as_json(self) -> Json:
        return {_VERSION: SNAPSHOT_VERSION} | {name: getattr(self, name) for name in _FIELD_NAMES}

    def starts_turn(self, kind: str, update: Json, message_id: str | None, implied: bool) -> bool:
        if kind == Fact.INSERTED:
            return True
        if kind == "state_update":
            return not self.in_turn and update.get("state") in WORKING_STATES
        # Where turns are only `implied`, each new user message begins one.
        working = self.in_turn and self.status.get("state") in WORKING_STATES
        return implied and kind in FROM_USER and message_id != self.prompt_id and not working

    def apply(self, entry: Entry) -> None:
        self.head, self.at = entry.last_seq, entry.at
        if entry.turn is not None and entry.turn > self.turns:
            self.turns, self.in_turn, self.prompt_id = entry.turn, True, entry.message_id
            self.interrupted, self.spent, self.resumable = False, {}, {}
            if entry.kind in FROM_USER and not self.first_words:
                self.first_words = title_of(_opening_blocks(entry))
        if entry.kind not in CHUNK_KINDS and isinstance(entry, Event):
            if entry.kind.startswith(FACT_PREFIX):
                self._apply_fact(entry)
            else:
                self._apply_update(entry)

    def _apply_update(self, event: Event) -> None:
        update = event.update
        # An adopted session keeps the agent's place in the list until it has a turn here.
        # Closing a dead host's turn is no activity either.
        if event.at and (
            not self.interrupted if self.in_turn else not self.settings.get("adopted")
        ):
            self.updated_at = event.at
        match event.kind:
            case "state_update":
                self.status = update
                if self.in_turn and update.get("state") == "idle":
                    self.in_turn, self.interrupted = False, is_interruption(update)
                    self.resumable = {}
                    self._spend(usage.with_count(self.spent, update))
            case "token_usage":
                self._spend(usage.with_count(self.spent, update))
            case "session_info_update":
                self.info = _patched(self.info, update)
                self.titled_by_user |= "title" in update and event.actor is not None
            case "usage_update":
                self.usage = _patched(self.usage, update)
                spent, self.meter = usage.with_totals(self.spent, self.meter, update)
                self._spend(spent)
            case "config_option_update":
                self.config_options = options_after(self.config_options, update)
                mode = typed(mode_option(self.config_options), "currentValue", str)
                if mode != self.mode.get("value"):
                    self.mode = {"value": mode, "by": event.actor, "at": event.at}
            case "available_commands_update":
                self.commands = objects(update.get("availableCommands"))

    def _spend(self, spent: Json) -> None:
        if spent != self.spent:
            self.spent = {"model": self.model or ""} | spent

    def _apply_fact(self, event: Event) -> None:
        fact = event.update
        match event.kind:
            case Fact.CREATED:
                # A fork repeats this after the history that it copied.
                self.cwd, self.owner = fact["cwd"], fact.get("owner")
                self.forked_from = fact.get("forkedFrom")
                self.created_at = self.updated_at = event.at
                self.deleted_at = self.archived_at = None
                self.inherited, self.interrupted = event.seq - 1, False
                self.meter = _without(self.meter, "sum")
            case Fact.INTERRUPTED if self.in_turn:
                self.interrupted = True
            case Fact.SUSPENDED | Fact.RESUMED if self.resumable:
                count = event.kind.removeprefix(FACT_PREFIX)
                self.resumable = self.resumable | {count: self.resumable[count] + 1}
                self.interrupted = False
            case Fact.CANCELLED:
                self.resumable = {}
            case Fact.REOPENED:
                self.meter = usage.reopened(self.meter, fact["fresh"])
            case Fact.NOTE if fact["noteId"].startswith(NOTE_PREFIX):
                self.agent = note.agent if (note := AgentNote.read(fact["value"])) else self.agent
            case Fact.NOTE if model := typed(fact["value"], "model_name", str):
                self.spent = self.spent | {"model": model}  # as the model backend keeps it
            case Fact.CHILD if fact["update"]["sessionUpdate"] == "token_usage":
                self._spend(usage.with_count(self.spent, fact["update"]))
            case Fact.SETTINGS:
                if (backend := fact.get("backend")) not in (None, self.settings.get("backend")):
                    if self.agent not in (None, backend):
                        self.meter = usage.reopened(_without(self.meter, "restarts"), fresh=True)
                    self.agent = backend
                self.settings = self.settings | _without(fact, "sessionUpdate")
            case Fact.MOVED:
                self.cwd = fact["cwd"]
            case Fact.ADOPTED:
                self.settings = self.settings | {"adopted": True}
                self.updated_at = fact.get("activeAt") or event.at
            case Fact.HELD:
                prompt = {"seq": event.seq, "at": event.at, "actor": event.actor}
                prompt |= {"key": fact.get("key"), "host": fact.get("host"), "size": len(event.raw)}
                prompt |= {
                    "steer": bool(fact.get("steer")),
                    "text": text_of(fact["prompt"])[:PREVIEW],
                }
                self.held = self.held | {fact["promptId"]: prompt}
            case Fact.REWOUND:
                self.rewinds = [*self.rewinds, [max(min(fact["seq"], event.seq), 0), event.seq]]
                self.updated_at, self.interrupted, self.status = event.at, False, idle()
            case Fact.INSERTED | Fact.STEERED | Fact.DROPPED:
                self.held = _without(self.held, fact["promptId"])
                if by := fact.get("resumableBy"):
                    self.resumable = {"by": by, "seq": event.seq, "suspended": 0, "resumed": 0}
            case Fact.ASKED:
                ask = {"method": fact["method"], "params": fact["params"]}
                self.asked = self.asked | {fact["askId"]: ask | {"seq": event.seq, "at": event.at}}
            case Fact.NOTIFIED if fact["askId"] in self.asked:
                ask = self.asked[fact["askId"]] | {"notified": True}
                self.asked = self.asked | {fact["askId"]: ask}
            case Fact.ANSWERED:
                self.asked = _without(self.asked, fact["askId"])
            case Fact.ARCHIVED | Fact.UNARCHIVED:
                self.archived_at = event.at if event.kind == Fact.ARCHIVED else None
            case Fact.DELETED | Fact.RESTORED:
                self.deleted_at = event.at if event.kind == Fact.DELETED else None


_FIELD_NAMES: Final = [each.name for each in fields(State)]


def snapshot_fields(snapshot: Json) -> Json | None:
    """The fields of a stored `State.as_json`, or None if it has another version's."""
    is_current = snapshot.get(_VERSION) == SNAPSHOT_VERSION
    return _without(snapshot, _VERSION) if is_current else None


def _opening_blocks(entry: Entry) -> list[Json]:
    if not isinstance(entry, Event):  # only the first, as chunks are batched by chance
        return [text_block(entry.texts[0])]
    content = entry.update.get("content")
    return objects(content if isinstance(content, list) else [content])


def _patched(current: Json, update: Json) -> Json:
    result = dict(current)
    patch(result, update)
    return result


def _without(mapping: Json, key: str) -> Json:
    return {name: value for name, value in mapping.items() if name != key}
