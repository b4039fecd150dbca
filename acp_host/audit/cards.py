"""What to show of each item of a transcript, in no particular markup.

Stored updates are not schema-checked, so any field may have any type. Whatever is not understood
is shown as JSON.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from acp_host.audit import wording
from acp_host.audit.transcript import Act, Ask
from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.events import FINAL_STATUSES, objects, text_of
from acp_host.conversation.fold import Entity, terminal_text

_COLOURS: Final = re.compile(r"\x1b\[[0-9;]*[mK]")
_SPEAKERS: Final = {
    "user_message": "Prompt",
    "agent_message": "Agent",
    "agent_thought": "Thought",
    "session_message": "Message between sessions",
}


@dataclass(frozen=True, slots=True)
class Part:
    """`label` is a caption, a step's status or a media type.

    For a patch it is "named" if the line before it names its one file.
    """

    form: Literal["prose", "code", "patch", "line", "step", "media"]
    text: str
    label: str = ""


@dataclass(frozen=True, slots=True)
class Card:
    type: str  # an entity's type, "notice", "ask" or "act"
    seq: int
    at: int
    label: str
    title: str = ""
    status: str = ""
    parts: list[Part] = field(default_factory=list)
    id: str = ""
    child: str = ""
    verdict: str = ""  # of an ask, such as "Allowed once"
    actor: str | None = None  # who decided, or acted
    took: int | None = None  # milliseconds


def card_of(item: Entity | Ask | Act) -> Card:
    if isinstance(item, Act):
        return Card(
            "act", item.seq, item.at, item.label, parts=_blocks(item.prompt), actor=item.actor
        )
    if isinstance(item, Ask):
        return _ask(item)
    is_notice = item.is_notice and item.type == "agent_message"
    label, title, status, parts = _DESCRIBE.get(item.type, _unknown)(item.update)
    finished = item.type == "tool_call" and status in FINAL_STATUSES
    return Card(
        "notice" if is_notice else item.type,
        item.seq,
        item.at,
        "Host" if is_notice else label,
        title,
        status,
        parts,
        item.id,
        item.child,
        took=item.updated_at - item.at if finished and item.at else None,
    )


def tool_title(call: Json) -> str:
    return _text(call.get("title") or call.get("name") or call.get("toolCallId"))


Description = tuple[str, str, str, list[Part]]  # label, title, status, parts


def _message(update: Json) -> Description:
    parts = _lines(update, senderSessionId="From", recipientSessionId="To")
    return _SPEAKERS[update["sessionUpdate"]], "", "", parts + _blocks(update.get("content"))


def _tool_call(call: Json) -> Description:
    parts = _arguments(call.get("rawInput"))
    content = objects(call.get("content"))
    if not any(item.get("type") == "diff" for item in content):
        for place in objects(call.get("locations")):
            line = "" if place.get("line") is None else f":{place['line']}"
            parts.append(Part("line", _text(place.get("path")) + line, "File"))
    for item in content:
        parts += _tool_content(item)
    if call.get("rawOutput") != text_of([item.get("content") for item in content]):
        parts += _data("Raw output", call.get("rawOutput"))
    kind = _text(call.get("kind") or "other")
    label = {"other": "Tool", "execute": "Run"}.get(kind, kind.replace("_", " ").capitalize())
    return label, tool_title(call), _text(call.get("status") or "pending"), parts


def _arguments(given: Any) -> list[Part]:
    """Each on its own, since JSON would escape the quotes and newlines of a command."""
    if not isinstance(given, dict):
        return _data("Input", given)
    texts = {name: "null" if value is None else _text(value) for name, value in given.items()}
    return [Part("code" if "\n" in text else "line", text, name) for name, text in texts.items()]


def _tool_content(item: Json) -> Iterator[Part]:
    match item:
        case {"type": "content", "content": {"type": "text", "text": str(text)}}:
            yield Part("code", _COLOURS.sub("", text), "Output")
        case {"type": "content", "content": dict(block)}:
            yield _block(block)
        case {"type": "diff", "changes": list(changes)}:
            for change in objects(changes):
                paths = (_text(change[name]) for name in ("oldPath", "path") if name in change)
                yield Part("line", " → ".join(paths), _text(change.get("operation")).capitalize())
            if isinstance(patch := item.get("patch"), dict):
                yield Part("patch", _text(patch.get("text")), "named" if len(changes) == 1 else "")
        case {"type": "terminal", "terminalId": str(terminal)}:
            yield Part("line", terminal, "Terminal")
        case _:
            yield from _data("Content", item)


def _terminal(update: Json) -> Description:
    parts = _lines(update, cwd="Directory")
    if output := terminal_text(update):
        parts.append(Part("code", _COLOURS.sub("", output), "Output"))
    status = ""
    if isinstance(ending := update.get("exitStatus"), dict):
        status = "completed" if ending.get("exitCode") == 0 else "failed"
        parts += _lines(ending, exitCode="Exit code", signal="Signal")
    return "Terminal", _text(update.get("command") or update["terminalId"]), status, parts


def _plan(update: Json) -> Description:
    plan: Any = update.get("plan")
    match plan:
        case {"entries": list(entries)}:
            steps = [
                Part("step", _text(entry.get("content")), _text(entry.get("status")))
                for entry in objects(entries)
            ]
            done = sum(step.label == "completed" for step in steps)
            now = "".join([f": {step.text}" for step in steps if step.label == "in_progress"][:1])
            return "Plan", f"{done} of {len(steps)} done{now}", "", steps
        case {"content": str(text)}:
            return "Plan", _text(plan.get("path")), "", [Part("prose", text)]
        case None:
            return "Plan", "Removed", "", []
        case other:
            return "Plan", "", "", _data("", other)


def _compaction(update: Json) -> Description:
    parts = _lines(update, error="Error") + _blocks(update.get("summary"))
    status = _text(update.get("status") or "in_progress")
    return "Context", "Earlier messages summarized", status, parts


def _subagent(update: Json) -> Description:
    parts = _lines(update, description="Task", cwd="Directory")
    return "Subagent", _text(update.get("title") or update["sessionId"]), "", parts


def _unknown(update: Json) -> Description:
    return "Update", _text(update.get("sessionUpdate")), "", _data("", update)


_DESCRIBE: Final = {
    **dict.fromkeys(_SPEAKERS, _message),
    "tool_call": _tool_call,
    "terminal": _terminal,
    "plan": _plan,
    "compaction": _compaction,
    "subagent": _subagent,
}


def _ask(ask: Ask) -> Card:
    params = ask.params
    parts = _lines(params, description="Details", url="Address")
    if call := asks.subject_tool_call(params):
        parts += _lines(call, toolCallId="Tool call") + _tool_call(call)[3]
    elif isinstance(subject := params.get("subject"), dict):
        command = _lines(subject, command="Command", cwd="Directory", toolCallId="Tool call")
        parts += command or _data("Subject", subject)
    if offered := objects(params.get("options")):
        parts.append(Part("line", " · ".join(_text(o.get("name")) for o in offered), "Offered"))
    parts += _lines(ask.option or {}, name="Chosen") + _data("Form", params.get("requestedSchema"))
    if ask.answer and isinstance(result := ask.answer.update["result"], dict):
        parts += _data("Answer", result.get("content"))
    status, verdict = wording.verdict(ask.outcome)
    return Card(
        "ask",
        ask.seq,
        ask.at,
        "Permission" if ask.is_permission else "Question",
        ask.title,
        status,
        parts,
        verdict=verdict,
        actor=ask.decided_by,
        took=ask.answer.at - ask.at if ask.answer else None,
    )


def _blocks(blocks: Any) -> list[Part]:
    return [_block(block) for block in objects(blocks)]


def _block(block: Json) -> Part:
    match block:
        case {"type": "text", "text": str(text)}:
            return Part("prose", text)
        case {"type": "image" | "audio", "data": str(data), "mimeType": str(media_type)}:
            return Part("media", data, media_type)
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return Part("code", text, _text(resource.get("uri")))
        case {"type": "resource", "resource": {"uri": str(uri)}}:
            return Part("line", uri, "Attached")
        case {"type": "resource_link", "uri": str(uri)}:
            return Part("line", uri, "Link")
    return Part("code", _text(block), "Content")


def _lines(holder: Json, **labels: str) -> list[Part]:
    given = (name for name in labels if holder.get(name) is not None)
    return [Part("line", _text(holder[name]), labels[name]) for name in given]


def _data(label: str, value: Any) -> list[Part]:
    return [] if value in (None, {}, "") else [Part("code", _text(value), label)]


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, indent=2, ensure_ascii=False)
