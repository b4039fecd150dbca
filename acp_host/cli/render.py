"""A conversation as text. `chat` gives it live updates, and `show` whole entities, then updates.

A page only grows, so this remembers what it has shown of recent entities, and adds the rest.
"""

from codecs import IncrementalDecoder, getincrementaldecoder
from dataclasses import dataclass, field
from typing import Final
from zlib import crc32

from cachetools import LRUCache

from acp_host.cli import describe
from acp_host.cli.page import PROSE, Page
from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.audit import status_of
from acp_host.conversation.events import FINAL_STATUSES, objects
from acp_host.conversation.fold import Entity, Key, decode_output, identify, terminal_output
from acp_host.conversation.screen import as_shown
from acp_host.render.wording import subagent_status

_REMEMBERED: Final = 256
_BAR: Final = "│ "
_CLIPPED_LINES: Final = {"input": 8, "output": 8, "diff": 40}
_CLIPPED_LINE_LENGTH: Final = 400
_STATUS_STYLES: Final = {"completed": "green", "failed": "red", "cancelled": "yellow"}
_STEPS: Final = {
    "completed": ("[x]", "dim"),
    "in_progress": ("[>]", "bold"),
    "cancelled": ("[-]", "dim"),
}
_SEVERITY_STYLES: Final = {"warning": "yellow", "error": "red"}


@dataclass(slots=True)
class _Shown:
    """What the page already has of one entity."""

    length: int = 0
    checksum: int = 0
    parts: set[int] = field(default_factory=set)  # hashes
    entity: Entity | None = None
    decoder: IncrementalDecoder | None = None

    def add(self, data: bytes) -> bytes:
        self.length, self.checksum = self.length + len(data), crc32(data, self.checksum)
        return data

    def unseen(self, whole: bytes) -> bytes | None:
        """What a new version adds to the one shown, or None if it changes that."""
        if crc32(whole[: self.length]) == self.checksum:
            return self.add(whole[self.length :])
        self.length, self.checksum = len(whole), crc32(whole)
        return None

    def is_new(self, part: object) -> bool:
        known = len(self.parts)
        self.parts.add(hash(part))
        return len(self.parts) > known


class Renderer:
    """`indent` goes before the agent's words; `clip` shortens a tool's long input and output."""

    def __init__(self, page: Page, *, indent: str = "  ", clip: bool = False) -> None:
        self.page = page
        self._clip = clip
        self._shown: LRUCache[Key, _Shown] = LRUCache(_REMEMBERED)
        self._current: Key | None = None  # whose text is last on the page
        self._voices = {
            "user_message": ("bold", "> "),
            "agent_message": (PROSE, indent),
            "agent_thought": ("dim italic", "~ "),
            "session_message": ("dim", "» "),
        }

    def entity(self, entity: Entity, permission: str) -> None:
        """Show all that an entity has so far."""
        if entity.type == "tool_call":
            words = [str(status_of(entity)).replace("_", " "), permission]
            self._tool_call(entity.key, entity.update, " · ".join(filter(None, words)))
        else:
            self.update(entity.update, entity.child)

    def update(self, update: Json, child: str = "") -> None:
        if update["sessionUpdate"] == "notice":
            style = _SEVERITY_STYLES.get(str(update.get("severity")), "dim")
            self.note(f"! {update.get('title')}", style)
            self.page.block(str(update.get("description") or ""), style, "  ")
        if (identity := identify(update)) is None:
            return
        key = (child, *identity)
        if key[1] in self._voices:
            self._message(key, update)
        elif key[1] == "tool_call":
            self._tool_call(key, update)
        elif key[1] == "terminal":
            self._terminal(key, update)
        elif key[1] == "plan":
            self._plan(key, update.get("plan"))
        elif key[1] in ("compaction", "subagent"):
            self._activity(key, update)

    def note(self, text: str, style: str = "dim", *, joined: bool = False) -> None:
        """A line of our own, set apart. With `joined`, it heads whatever comes next."""
        self._current = None
        self.page.gap()
        self.page.line((text, style))
        if joined:
            self.page.skip_gap()

    def aside(self, text: str, style: str, margin: str = "  ") -> None:
        """Lines that belong to no entity."""
        self._current = None
        self.page.gap()
        self.page.block(text, style, margin)

    def own_prompt(self, text: str) -> None:
        self.aside(text, *self._voices["user_message"])

    def question(self, params: Json, child: str = "") -> None:
        """A permission request or a form, after the whole of what it is about."""
        if (call := asks.subject_tool_call(params)) and isinstance(call.get("toolCallId"), str):
            key = (child, "tool_call", call["toolCallId"])
            if len(call) > 1 or key in self._shown:
                update = call | {"sessionUpdate": "tool_call_update"}
                # v1 makes up a tool call for a question that has none.
                if key in self._shown or any(describe.details(update, brief=True)):
                    self._tool_call(key, update, in_question=True)
        self._current = None
        self.return_to(params)
        subject = params.get("subject")
        if isinstance(subject, dict) and subject.get("type") == "command":
            self.page.block(f"$ {subject.get('command')}\nin {subject.get('cwd')}", "", _BAR)
        for name in ("description", "url"):
            self.page.block(str(params.get(name) or ""), "", _BAR)

    def is_last(self, question: Json) -> bool:
        return self._current == ("", "question", describe.question(question))

    def return_to(self, question: Json) -> None:
        """Repeat a question if something has come since, so that it is clear what is decided."""
        if not self.is_last(question):
            self.note(describe.question(question), "bold yellow")
            self._current = "", "question", describe.question(question)

    def decision(self, question: Json, text: str, style: str) -> None:
        self.return_to(question)
        self._close(text, style)

    def _close(self, text: str, style: str) -> None:
        self._current = None
        self.page.line(("└ ", "dim"), (text, style))

    def _state(self, key: Key) -> _Shown:
        return self._shown.setdefault(key, _Shown())

    def _begin(self, key: Key) -> bool:
        """Make an entity the last on the page. Returns whether it has to be introduced."""
        if self._current == key:
            return False
        self._current = key
        self.page.gap()
        if key[0]:
            self.page.line((f"Subagent {key[0]}:", "magenta"))
        return True

    def _folded(self, key: Key, update: Json) -> tuple[_Shown, Entity]:
        shown = self._state(key)
        shown.entity = shown.entity or Entity(*key)
        shown.entity.absorb(update)
        return shown, shown.entity

    def _message(self, key: Key, update: Json) -> None:
        shown = self._state(key)
        if update["sessionUpdate"].endswith("_chunk"):
            text = shown.add(describe.content([update.get("content")]).encode()).decode()
        elif "content" not in update:
            return
        else:
            text = describe.content(update["content"])
            if (unseen := shown.unseen(text.encode())) is None:
                self.note("Revised:" if text else "The message above was withdrawn.")
            else:
                text = unseen.decode()
        if text:
            self._begin(key)
            self.page.text(text, *self._voices[key[1]])

    def _tool_call(
        self, key: Key, update: Json, outcome: str = "", in_question: bool = False
    ) -> None:
        """With an `outcome` to close it, or in a question, all of it is shown."""
        whole = bool(outcome) or in_question
        shown, call = self._folded(key, update)
        status = str(call.status)
        finished = status in FINAL_STATUSES
        if update["sessionUpdate"].endswith("_chunk") and not finished:
            return
        fields = call.update
        title = str(fields.get("title") or fields.get("name") or "Tool call")
        # Output is often sent again and again as it grows, so it waits for the end.
        details = describe.details(fields, brief=self._clip)
        ready = [d for d in details if whole or finished or d.kind != "output"]
        clipped = [self._clipped(detail) if not in_question else detail for detail in ready]
        fresh = [
            part
            for detail, part in zip(ready, clipped, strict=True)
            if hash(detail) not in shown.parts and shown.is_new(part)
        ]
        ends = (finished or (whole and not in_question)) and shown.is_new(("status", status))
        renamed = shown.is_new(("title", title))
        if not (fresh or ends or renamed):
            return
        if self._begin(key) or renamed:
            kind = fields.get("kind", "other")
            label = f"  {kind}" if kind != "other" else ""
            self.page.line(("● ", "blue"), (title, "bold"), (label, "dim"))
        for detail in fresh:
            if detail.kind == "diff":
                for line in detail.text.replace("\r\n", "\n").removesuffix("\n").split("\n"):
                    self.page.block(line or " ", describe.diff_style(line), _BAR)
            else:
                self.page.block(detail.text, "dim" if detail.kind == "output" else "", _BAR)
        if ends:
            self._close(outcome or status.replace("_", " "), _STATUS_STYLES.get(status, "dim"))
        if finished:  # all that is still needed of it is its name
            named = {"sessionUpdate": "tool_call_update", "title": title, "status": status}
            call.fields = named | {"kind": fields.get("kind", "other")}

    def _clipped(self, detail: describe.Detail) -> describe.Detail:
        if not self._clip:
            return detail
        lines, limit = detail.text.removesuffix("\n").split("\n"), _CLIPPED_LINES[detail.kind]
        if len(lines) > limit + 1:
            lines[limit:] = [f"… {len(lines) - limit:,} more lines"]
        elif max(map(len, lines)) <= _CLIPPED_LINE_LENGTH:
            return detail
        cut = _CLIPPED_LINE_LENGTH
        text = "\n".join(line if len(line) <= cut else f"{line[:cut]}…" for line in lines)
        return describe.Detail(detail.kind, text)

    def _terminal(self, key: Key, update: Json) -> None:
        shown = self._state(key)
        if update["sessionUpdate"].endswith("_chunk"):
            data = shown.add(decode_output(update.get("data")))
        else:
            data = terminal_output(update)
            if "output" in update and (unseen := shown.unseen(data)) is not None:
                data = unseen
        shown.decoder = shown.decoder or getincrementaldecoder("utf-8")("replace")
        text, command = as_shown(shown.decoder.decode(data)), update.get("command")
        if command and shown.is_new(("command", str(command))):
            self._begin(key)
            self.page.block(str(command), "bold", "$ ")
        if text:
            self._begin(key)
            self.page.text(text, "dim", _BAR)
        if isinstance(ending := update.get("exitStatus"), dict) and shown.is_new("exit"):
            self._begin(key)
            code, signal = ending.get("exitCode"), ending.get("signal")
            words = f"signal {signal}" if signal else "ended" if code is None else f"exit {code}"
            self._close(words, "green" if code == 0 else "red")

    def _plan(self, key: Key, plan: object) -> None:
        shown, fields = self._state(key), plan if isinstance(plan, dict) else {}
        if shown.checksum == (checksum := crc32(describe.plain(fields).encode())):
            return
        shown.checksum = checksum
        self._current = None
        self._begin(key)
        self.page.line(("Plan" if fields else "The plan was removed.", "bold magenta"))
        for entry in objects(fields.get("entries")):
            box, style = _STEPS.get(str(entry.get("status")), ("[ ]", ""))
            self.page.block(f"{box} {entry.get('content')}", style, _BAR)
        self.page.block(str(fields.get("content") or ""), PROSE, _BAR)

    def _activity(self, key: Key, update: Json) -> None:
        shown, entity = self._folded(key, update)
        if entity.type == "subagent":
            stage: str | None = subagent_status(entity.update)
            name = f"Subagent {entity.update.get('title') or entity.id}"
        else:
            name, stage = "Compacting the context", entity.status
        line = f"{name}: {str(stage or 'started').replace('_', ' ')}"
        if shown.is_new(line):
            self.note(line, "magenta")
            if not self._clip:
                self.page.block(entity.text, "dim", _BAR)
