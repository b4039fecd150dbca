"""What to show of each item of a transcript, in no particular markup."""

from dataclasses import dataclass, field
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.events import FINAL_STATUSES, REPORTED_META, member, objects
from acp_host.conversation.fold import REFUSALS, Entity, terminal_text
from acp_host.conversation.parts import (
    Part,
    as_text,
    block_parts,
    changed_lines,
    data,
    lines,
    tool_parts,
)
from acp_host.conversation.screen import as_shown
from acp_host.render import wording
from acp_host.store.queries.transcript import Act, Ask

_SPEAKERS: Final = {
    "user_message": "Prompt",
    "agent_message": "Agent",
    "agent_thought": "Thought",
    "session_message": "Message between sessions",
}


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
    verdict: str = ""  # of an ask or a tool call, such as "Allowed once"
    actor: str | None = None  # who decided, or acted
    took: int | None = None  # milliseconds
    decided_at: int | None = None
    is_refused: bool = False
    changed: tuple[int, int] | None = None  # lines added and removed


def card_of(item: Entity | Ask | Act) -> Card:
    if isinstance(item, Act):
        return Card(
            "act",
            item.seq,
            item.at,
            item.label,
            parts=block_parts(item.prompt, typed=True),
            actor=item.actor,
        )
    if isinstance(item, Ask):
        return _ask(item)
    is_notice = item.is_notice and item.type == "agent_message"
    label, title, status, parts = _DESCRIBE.get(item.type, _unknown)(item.update)
    audit = item.audit
    status, ended_at = audit.get("status", status), audit.get("ended_at", item.updated_at)
    finished = item.type == "tool_call" and status in (*FINAL_STATUSES, "interrupted")
    return Card(
        "notice" if is_notice else item.type,
        item.seq,
        item.at,
        "Host" if is_notice else label,
        title,
        status,
        parts,
        item.id,
        item.subagent or "",
        wording.permission(audit),
        audit.get("by"),
        ended_at - item.at if finished and item.at else None,
        audit.get("at"),
        audit.get("permission") in REFUSALS,
        changed_lines(parts),
    )


def tool_title(call: Json) -> str:
    return as_text(call.get("title") or call.get("name") or call.get("toolCallId"))


Description = tuple[str, str, str, list[Part]]  # label, title, status, parts


def _message(update: Json) -> Description:
    parts = lines(update, senderSessionId="From", recipientSessionId="To")
    kind = update["sessionUpdate"]
    return (
        _SPEAKERS[kind],
        "",
        "",
        parts + block_parts(update.get("content"), kind == "user_message"),
    )


def _tool_call(call: Json) -> Description:
    kind = as_text(call.get("kind") or "other")
    label = {"other": "Tool", "execute": "Run"}.get(kind, kind.replace("_", " ").capitalize())
    meta = member(call, "_meta", REPORTED_META)
    parts = tool_parts(call) + lines({"status": meta}, status="Reported as")
    return label, tool_title(call), as_text(call.get("status") or "pending"), parts


def _terminal(update: Json) -> Description:
    parts = lines(update, cwd="Directory")
    if output := terminal_text(update):
        parts.append(Part("code", as_shown(output), "Output"))
    status = ""
    if isinstance(ending := update.get("exitStatus"), dict):
        is_known = ending.get("exitCode") is not None or ending.get("signal")
        status = "completed" if ending.get("exitCode") == 0 else "failed" if is_known else "unknown"
        parts += lines(ending, exitCode="Exit code", signal="Signal")
    return "Terminal", as_text(update.get("command") or update["terminalId"]), status, parts


def _plan(update: Json) -> Description:
    plan: Any = update.get("plan")
    match plan:
        case {"entries": list(entries)}:
            steps = [
                Part("step", as_text(entry.get("content")), as_text(entry.get("status")))
                for entry in objects(entries)
            ]
            done = sum(step.label == "completed" for step in steps)
            now = "".join([f": {step.text}" for step in steps if step.label == "in_progress"][:1])
            return "Plan", f"{done} of {len(steps)} done{now}", "", steps
        case {"content": str(text)}:
            return "Plan", as_text(plan.get("path")), "", [Part("prose", text)]
        case None:
            return "Plan", "Removed", "", []
        case other:
            return "Plan", "", "", data("", other)


def _compaction(update: Json) -> Description:
    parts = lines(update, error="Error") + block_parts(update.get("summary"))
    status = as_text(update.get("status") or "in_progress")
    return "Context", "Earlier messages summarized", status, parts


def _subagent(update: Json) -> Description:
    parts = lines(update, description="Task", cwd="Directory")
    return (
        "Subagent",
        as_text(update.get("title") or update["sessionId"]),
        wording.subagent_status(update),
        parts,
    )


def _unknown(update: Json) -> Description:
    return "Update", as_text(update.get("sessionUpdate")), "", data("", update)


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
    parts = lines(params, description="Details", url="Address")
    if call := asks.subject_tool_call(params):
        parts += lines(call, toolCallId="Tool call") + tool_parts(call)
    elif isinstance(subject := params.get("subject"), dict):
        command = lines(subject, command="Command", cwd="Directory", toolCallId="Tool call")
        parts += command or data("Subject", subject)
    if offered := objects(params.get("options")):
        parts.append(Part("line", " · ".join(as_text(o.get("name")) for o in offered), "Offered"))
    parts += lines(ask.option or {}, name="Chosen") + data("Form", params.get("requestedSchema"))
    if ask.answer and isinstance(result := ask.answer.update["result"], dict):
        parts += data("Answer", result.get("content"))
    status, verdict = wording.verdict(ask.outcome)
    # One that a host closed may have been open while none was running.
    decided_at = ask.answer.at if ask.answer and ask.decided_by else None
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
        took=decided_at and decided_at - ask.at,
        decided_at=decided_at,
    )
