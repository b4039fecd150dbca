"""v2 shapes as v1 ones, where that needs no memory of what was sent before."""

import re
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.config import choices, mode_option
from acp_host.conversation.diffs import V1_DIFF_META
from acp_host.conversation.events import member, objects, text_block
from acp_host.conversation.fold import terminal_text
from acp_host.protocol.from_v1 import renamed, without_nulls

_BLOCK_TYPES: Final = ("text", "image", "audio", "resource_link", "resource")
_TOOL_KINDS: Final = (
    *("read", "edit", "delete", "move", "search", "execute"),
    *("think", "fetch", "switch_mode", "other"),
)
_OPTION_KINDS: Final = ("allow_once", "allow_always", "reject_once", "reject_always")
STOP_REASONS: Final = ("end_turn", "max_tokens", "max_turn_requests", "refusal", "cancelled")

_CONTROL: Final = re.compile(
    r"\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)?|\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)


def blocks(items: Any) -> list[Json]:
    known = (block for block in objects(items) if block.get("type") in _BLOCK_TYPES)
    return [omit(block, "icons") for block in known]


def omit(item: Json, *names: str) -> Json:
    rest = item.copy()
    for name in names:
        rest.pop(name, None)
    return rest


def tool_fields(update: Json) -> Json:
    """A tool call's fields, except its content."""
    result = without_nulls(omit(update, "sessionUpdate", "capabilities", "content"))
    if "locations" in update:
        result["locations"] = objects(update["locations"])
    if result.get("kind", "other") not in _TOOL_KINDS:
        result["kind"] = "other"
    if result.get("status", "pending") not in ("pending", "completed", "failed"):
        result["status"] = "failed" if result["status"] == "cancelled" else "in_progress"
    return result


def diff(item: Json) -> Json:
    meta, patch = item.get("_meta"), item.get("patch")
    if isinstance(meta, dict) and isinstance(meta.get(V1_DIFF_META), dict):
        return {"type": "diff", **meta[V1_DIFF_META]}
    if isinstance(patch, dict):
        return code(str(patch.get("text")), "diff")
    changes = objects(item.get("changes"))
    return code("\n".join(f"{c.get('operation')} {c.get('path')}" for c in changes))


def terminal(update: Json) -> Json:
    """A v2 terminal as text: in v1, terminals belong to the client."""
    command = f"$ {update['command']}\n" if update.get("command") else ""
    text = without_controls(command + terminal_text(update))
    if ending := exit_words(update):
        text = text.removesuffix("\n") + f"\n[{ending}]"
    return code(text)


def exit_words(terminal: Json) -> str:
    """How a terminal's command ended, if that is known."""
    number, signal = (member(terminal, "exitStatus", name) for name in ("exitCode", "signal"))
    return f"signal {signal}" if signal else "" if number is None else f"exit {number}"


def code(text: str, language: str = "") -> Json:
    fence = "`" * (max(map(len, re.findall("```+", text)), default=2) + 1)
    return {"type": "content", "content": text_block(f"{fence}{language}\n{text}\n{fence}")}


def without_controls(text: str) -> str:
    """A program's output without its colours and other control sequences."""
    return _CONTROL.sub("", text)


def mcp_server(server: Json) -> Json:
    """In v1 a stdio server has no type, and the lists are required."""
    if server.get("type", "stdio") == "stdio":
        return {"args": [], "env": [], **without_nulls(omit(server, "type"))}
    return {"headers": [], **without_nulls(server)} if "url" in server else server


def plan_entries(entries: Any) -> list[Json]:
    result = [dict(entry) for entry in objects(entries) if entry.get("status") != "cancelled"]
    for entry in result:
        if entry.get("priority") not in ("high", "medium", "low"):
            entry["priority"] = "medium"
        if entry.get("status") not in ("pending", "in_progress", "completed"):
            entry["status"] = "pending"
    return result


def commands(items: Any) -> list[Json]:
    result = [omit(item, "type") for item in objects(items) if item.get("type") == "command"]
    for command in result:
        given = command.pop("input", None)
        if isinstance(given, dict) and given.get("type") == "text":
            command["input"] = omit(given, "type")
    return result


def config_options(options: Any, booleans: bool, unknown: bool) -> list[Json]:
    """`booleans` and `unknown` say whether the client gets those types too."""
    sent = {"select": True, "boolean": booleans}
    kept = (option for option in objects(options) if sent.get(str(option.get("type")), unknown))
    result = [renamed(option, "configId", "id") for option in kept]
    for option in result:
        if "options" in option:
            option["options"] = [renamed(o, "groupId", "group") for o in objects(option["options"])]
    return result


def modes(options: Any) -> Json | None:
    mode = mode_option(objects(options))
    if mode is None:
        return None
    available = [renamed(choice, "value", "id") for choice in choices(mode)]
    return {"currentModeId": mode.get("currentValue"), "availableModes": available}


def permission_subject(ask_id: str, params: Json) -> Json:
    """The tool call that a permission request is about: v1 cannot ask without one."""
    if call := asks.subject_tool_call(params):
        return call
    call = {"toolCallId": ask_id, "title": params.get("title"), "status": "pending"}
    subject = params.get("subject")
    if isinstance(subject, dict) and subject.get("type") == "command":
        if subject.get("toolCallId"):
            call = {"toolCallId": subject["toolCallId"]}
        call |= {"kind": "execute", "rawInput": omit(subject, "type", "toolCallId", "terminalId")}
    if params.get("description"):
        call["content"] = [{"type": "content", "content": text_block(params["description"])}]
    return call


def permission_options(params: Json) -> list[Json]:
    return [o for o in objects(params.get("options")) if o.get("kind") in _OPTION_KINDS]
