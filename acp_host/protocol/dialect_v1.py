"""The v1 dialect. v1 has no upserts, so this remembers enough of what each client was sent."""

from collections.abc import Callable
from itertools import count
from typing import Any, Final
from zlib import crc32

from cachetools import FIFOCache

from acp_host.codec import Json, dumps
from acp_host.conversation import asks
from acp_host.conversation.config import commands_update
from acp_host.conversation.events import (
    FINAL_STATUSES,
    MESSAGE_CHUNKS,
    MESSAGE_TYPES,
    NOTICE_META,
    Entry,
    Fact,
    Run,
    host_message,
    is_interruption,
    member,
    objects,
    text_block,
)
from acp_host.conversation.fold import Entity, Key, identify, patch
from acp_host.conversation.state import State
from acp_host.protocol import meta_terminals, to_v1
from acp_host.protocol.anchors import Anchors
from acp_host.protocol.capabilities import Client
from acp_host.protocol.dialect import Dialect, SharedFrames
from acp_host.protocol.from_v1 import MAIN_PLAN
from acp_host.protocol.pacing import Pacing

# Kinds that keep their shape, and the feature that a client needs to be sent them.
_GATED: Final = {
    "notice": "notices",
    "token_usage": "token_usage",
    "session_rewound": "rewind",
    "compaction_summary_chunk": "compaction",
    "cursor_update": "cursors",
    "prompt_suggestions_update": "suggestions",
    "session_message": "subagents",
    "session_message_chunk": "subagents",
    "subagent_update": "subagents",
}
_ONLY_IN_V2: Final = ("state_update", "replay_complete", "compaction_update")
_REMEMBERED: Final = 1024  # messages and terminals; older ones are rarely updated again


class V1Dialect(Dialect):
    version = 1

    def __init__(self, session_id: str, client: Client, agent_version: int | None = None) -> None:
        super().__init__(session_id, client, agent_version)
        # What a v1 agent says beyond the schema, it would also have said to this client directly.
        self._as_sent = agent_version == 1
        self._blocks: Callable[[Any], list[Json]] = objects if self._as_sent else to_v1.blocks
        self.own_prompt: str | None = None  # a v1 client shows its own prompt itself
        self.own_steers: set[str] = set()
        self.own_terminals: set[str] = set()
        self._snapshots: dict[tuple[str, str], Json] = {}
        self._mode: Any = None
        self._ids = (f"notice_{number}" for number in count(1))
        self.restart()

    def restart(self) -> None:
        self.own_prompt = None
        self.own_steers.clear()
        self._meta_terminals: set[str] = set()  # that the client follows in `_meta`
        # The length and checksum of each message so far.
        self._sent: FIFOCache[Key, list[int]] = FIFOCache(_REMEMBERED)
        self._announced: set[tuple[str, str]] = set()
        self._unfinished: dict[Key, Entity] = {}
        self._terminals: FIFOCache[str, Entity] = FIFOCache(_REMEMBERED)
        self._shown_plan: str | None = None
        self._pacing = Pacing()
        self._anchors = Anchors()

    def prime(self, entity: Entity) -> None:
        self.translate(entity.update, entity.child)

    def live(self, entry: Entry, shared: SharedFrames) -> bytes:
        if isinstance(entry, Run):
            self._count(("", MESSAGE_CHUNKS[entry.kind], entry.message_id), "".join(entry.texts))
            return self._run(entry, shared)
        if entry.kind == "state_update" and entry.message_id != self.own_prompt:
            told = self._told(member(entry.update, "error", "message"), entry.seq, is_live=True)
            return super().live(entry, shared) + told
        if entry.kind == Fact.REWOUND:
            self._anchors.rewind(entry.update["cursorId"])
        return super().live(entry, shared)

    def _told(self, error: Any, seq: int, is_live: bool = False) -> bytes:
        """In v1 only a prompt's sender gets its error. To others the turn would look finished."""
        if not is_interruption({"error": {"message": error}}):
            return b""
        notice = host_message(f"Interrupted. {error}.") | {"messageId": f"interrupted_{seq}"}
        return self.frames(notice, seq=seq if is_live else None)  # a replay numbers only its end

    def replay(self, entity: Entity) -> bytes:
        if entity.type == "error":
            return self._told(entity.fields["words"], entity.seq)
        # Folding has kept only the last piece of output in the call's `_meta`.
        if entity.type == "tool_call" and (reported := meta_terminals.reports(entity.update)):
            terminal = self._terminals.get(next(iter(reported.values()))["terminal_id"])
            if terminal and "terminal_output" in self.features:
                updates = meta_terminals.replay(entity.update, terminal.update)
                return b"".join(self.frames(update, entity.child) for update in updates)
        return super().replay(entity)

    def setup(self, state: State) -> Json:
        result = self._agents_setup(state)
        if modes := to_v1.modes(state.config_options):
            result["modes"], self._mode = modes, modes["currentModeId"]
        if options := to_v1.config_options(
            state.config_options, "booleans" in self.features, self._as_sent
        ):
            result["configOptions"] = options
        return result

    def after_setup(self, state: State) -> bytes:
        update = commands_update(state.commands)
        return self.frames(update) if state.commands else b""

    def ask(self, ask_id: str, ask: Json) -> Json | None:
        params = super().ask(ask_id, ask)
        if params is None:
            return None
        if "subagents" not in self.features:
            params["sessionId"] = self.session_id
        if ask["method"] != asks.PERMISSION:
            return params
        options = params.get("options") if self._as_sent else to_v1.permission_options(params)
        call = self._tool_fields(to_v1.permission_subject(ask_id, params))
        rest = to_v1.omit(params, "title", "description", "subject")
        return rest | {"toolCall": call, "options": options} if options else None

    def translate(self, update: Json, child: str) -> list[Json]:
        kind = update["sessionUpdate"]
        if child and "subagents" not in self.features:
            return []
        if kind in MESSAGE_CHUNKS or kind in MESSAGE_TYPES:
            return self._message(update, child)
        if kind in _GATED and _GATED[kind] in self.features:
            return self._cursor(update, child) if kind == "cursor_update" else [update]
        if kind == "notice" and member(update, "_meta", NOTICE_META):
            return self._message(
                host_message(update["title"]) | {"messageId": next(self._ids)}, child
            )
        if kind in _GATED:
            return []
        match kind:
            case "tool_call_update" | "tool_call_content_chunk":
                return self._tool_call(update, child)
            case "terminal_update" | "terminal_output_chunk":
                return self._terminal(update, child)
            case "plan_update" | "plan_removed":
                return self._plan(update)
            case "compaction_update" if "compaction" in self.features:
                if not child and ("", "compaction", update["compactionId"]) not in self._unfinished:
                    self._anchors.began("compaction", update["compactionId"])
                return [update | {"status": self._follow(update, child).status}]
            case "available_commands_update":
                commands = to_v1.commands(update.get("availableCommands"))
                return [update | {"availableCommands": commands}]
            case "config_option_update":
                return self._config(update)
            case "session_info_update" | "usage_update":
                return self._snapshot(update, child)
        return [update] if self._as_sent and kind not in _ONLY_IN_V2 else []

    def _cursor(self, update: Json, child: str) -> list[Json]:
        anchored_to = member(update, "anchor", "messageId")
        if anchored_to and anchored_to in (self.own_prompt, *self.own_steers):
            if (anchor := self._anchors.before(anchored_to)) is None:
                return []
            return [each | {"anchor": anchor} for each in super().translate(update, child)]
        return super().translate(update, child)

    def _message(self, update: Json, child: str) -> list[Json]:
        kind, message_id = update["sessionUpdate"], update["messageId"]
        key: Key = (child, MESSAGE_CHUNKS.get(kind) or kind, message_id)
        if key[:2] == ("", "user_message") and message_id in (self.own_prompt, *self.own_steers):
            self._anchors.began("user_message", message_id, is_sent=False)
            return []
        if kind in MESSAGE_CHUNKS:
            blocks = self._blocks([update.get("content")])
            self._count(key, _outline(blocks))
            return [update | {"content": block} for block in blocks]
        if "content" not in update:
            return []
        chunk = {"sessionUpdate": f"{kind}_chunk", "messageId": message_id}
        if update.get("_meta"):
            chunk["_meta"] = update["_meta"]
        unsent = self._unsent(key, self._blocks(update["content"]))
        return [chunk | {"content": block} for block in unsent]

    def _count(self, key: Key, outline: str) -> None:
        try:
            length, checksum = sent = self._sent[key]
        except KeyError:
            length, checksum = sent = self._sent[key] = [0, 0]
        if outline and not length and not key[0]:
            self._anchors.began(*key[1:])
        sent[:] = length + len(outline), crc32(outline.encode(), checksum)

    def _unsent(self, key: Key, blocks: list[Json]) -> list[Json]:
        """What a whole message adds to the chunks already sent."""
        length, checksum = self._sent.get(key, (0, 0))
        outline = _outline(blocks)
        if not length:
            self._count(key, outline)
            return blocks
        self._sent[key] = [len(outline), crc32(outline.encode())]
        if crc32(outline[:length].encode()) != checksum:
            # v1 cannot take text back, so a revised message follows its first version.
            return [text_block("\n\n"), *blocks] if blocks else []
        unsent = []
        for block in blocks:
            size = len(_outline([block]))
            if length < size:
                unsent.append(block | {"text": block["text"][length:]} if length > 0 else block)
            length -= size
        return unsent

    def _follow(self, update: Json, child: str) -> Entity:
        """Fold an update into what is known of its entity, which is kept until it finishes."""
        identity = identify(update)
        assert identity
        key = (child, *identity)
        entity = self._unfinished.get(key) or self._unfinished.setdefault(key, Entity(*key))
        entity.absorb(update)
        if entity.status in FINAL_STATUSES:
            del self._unfinished[key]
        return entity

    def _tool_call(self, update: Json, child: str) -> list[Json]:
        call = self._follow(update, child)
        if update["sessionUpdate"] == "tool_call_content_chunk":
            if not self._pacing.is_due(call.key, update):
                return []
            update = {"toolCallId": call.id, "content": call.update.get("content")}
        elif call.status in FINAL_STATUSES:
            terminals = shown_terminals(call) if self._terminals else ()
            shown = [("", "terminal", terminal_id) for terminal_id in terminals]
            if any(map(self._pacing.is_behind, [call.key, *shown])):
                update = update | {"content": call.update.get("content")}
            self._pacing.forget(call.key)
        fields = self._tool_fields(update)
        if (child, call.id) in self._announced:
            return [{"sessionUpdate": "tool_call_update", **fields}]
        self._announced.add((child, call.id))
        if not child:
            self._anchors.began("tool_call", call.id)
        return [{"sessionUpdate": "tool_call", "title": fields.get("name", "Tool call"), **fields}]

    def _tool_fields(self, update: Json) -> Json:
        if reported := {r["terminal_id"] for r in meta_terminals.reports(update).values()}:
            # The sender of a prompt gets what the agent made for it, whatever it advertises.
            if "terminal_output" in self.features or self.own_prompt:
                self._meta_terminals |= reported
            elif not reported <= self._meta_terminals:
                update = meta_terminals.without_reports(update)
        fields = to_v1.tool_fields(update)
        if self._as_sent and update.get("kind"):
            fields["kind"] = update["kind"]
        if "content" in update:
            items = map(self._tool_content, objects(update["content"]))
            fields["content"] = [item for item in items if item]
        return fields

    def _tool_content(self, item: Json) -> Json | None:
        match item.get("type"):
            case "content":
                blocks = self._blocks([item.get("content")])
                return item | {"content": blocks[0]} if blocks else None
            case "diff":
                return to_v1.diff(item)
            case "terminal" if self._shows_itself(str(item.get("terminalId"))):
                return item
            case "terminal":
                return to_v1.terminal(self._known_terminal(str(item.get("terminalId"))).update)
            case "session":
                return item if "subagents" in self.features else None
        return item if self._as_sent else None

    def _shows_itself(self, terminal_id: str) -> bool:
        return terminal_id in self.own_terminals or terminal_id in self._meta_terminals

    def _known_terminal(self, terminal_id: str) -> Entity:
        return self._terminals.setdefault(terminal_id, Entity("", "terminal", terminal_id))

    def _terminal(self, update: Json, child: str) -> list[Json]:
        terminal_id = update["terminalId"]
        if self._shows_itself(terminal_id):
            return []
        terminal = self._known_terminal(terminal_id)
        terminal.absorb(update)
        is_chunk = update["sessionUpdate"] != "terminal_update"
        if is_chunk and not self._pacing.is_due(terminal.key, update):
            return []
        return [
            {"sessionUpdate": "tool_call_update", "toolCallId": call.id}
            | self._tool_fields({"content": call.update["content"]})
            for call in self._unfinished.values()
            if call.child == child and terminal_id in shown_terminals(call)
        ]

    def _plan(self, update: Json) -> list[Json]:
        if update["sessionUpdate"] == "plan_removed":
            if update["planId"] == self._shown_plan:
                return [{"sessionUpdate": "plan", "entries": []}]
            return [update] if "plans" in self.features else []
        plan = update["plan"]
        if plan.get("type") != "items":
            return [update] if "plans" in self.features and plan.get("type") == "markdown" else []
        entries = plan.get("entries") if self._as_sent else to_v1.plan_entries(plan.get("entries"))
        if "plans" in self.features and plan["planId"] != MAIN_PLAN:
            return [update | {"plan": plan | {"entries": entries}}]
        self._shown_plan = plan["planId"]
        return [to_v1.omit(update, "plan") | {"sessionUpdate": "plan", "entries": entries}]

    def _config(self, update: Json) -> list[Json]:
        options = update.get("configOptions")
        shown = to_v1.config_options(options, "booleans" in self.features, self._as_sent)
        updates = [update | {"configOptions": shown}]
        if (modes := to_v1.modes(options)) and modes["currentModeId"] != self._mode:
            self._mode = modes["currentModeId"]
            updates.append({"sessionUpdate": "current_mode_update", "currentModeId": self._mode})
        return updates

    def _snapshot(self, update: Json, child: str) -> list[Json]:
        if self._as_sent:
            return [update]
        merged = self._snapshots.setdefault((child, update["sessionUpdate"]), {})
        patch(merged, update)
        if isinstance(merged.get("_meta"), dict) and "_meta" in update:
            update = update | {"_meta": {k: v for k, v in merged["_meta"].items() if v is not None}}
        if update["sessionUpdate"] == "session_info_update":
            return [update]
        sizes = {name: merged.get(name) for name in ("used", "size")}
        return [] if None in sizes.values() else [update | sizes]


def shown_terminals(call: Entity) -> list[str]:
    """The terminals in a tool call's content."""
    items = objects(call.update.get("content")) if call.type == "tool_call" else []
    return [str(item.get("terminalId")) for item in items if item.get("type") == "terminal"]


def _outline(blocks: list[Json]) -> str:
    """Blocks as one string, in which each block that is not text takes one character."""
    return "".join(
        block["text"]
        if block.get("type") == "text" and isinstance(block.get("text"), str)
        else chr(0xE000 + crc32(dumps(block)) % 0x1000)
        for block in blocks
    )
