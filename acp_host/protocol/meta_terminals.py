"""Terminals that a v1 agent runs itself, and reports in a tool call's `_meta` as Zed reads them."""

from typing import Final

from acp_host.codec import Json
from acp_host.conversation.events import member
from acp_host.conversation.fold import encode_output, is_id, terminal_text
from acp_host.protocol.to_v1 import omit

_OUTPUTS: Final = ("terminal_output", "terminal_output_delta")
_NAMES: Final = ("terminal_info", *_OUTPUTS, "terminal_input", "terminal_exit")


def reports(call: Json) -> dict[str, Json]:
    """What a tool call's update says about terminals, by the name that it has in `_meta`."""
    meta = call.get("_meta")
    if not isinstance(meta, dict):
        return {}
    return {name: meta[name] for name in _NAMES if is_id(member(meta, name, "terminal_id"))}


def with_terminals(call: Json) -> list[Json]:
    """A tool call's update, with the same about its terminals in v2's terms."""
    updates, reported = [], reports(call)
    for name, report in reported.items():
        update = {"sessionUpdate": "terminal_update", "terminalId": report["terminal_id"]}
        if name == "terminal_info":
            updates.append(update | ({"cwd": report["cwd"]} if report.get("cwd") else {}))
        elif name == "terminal_exit":
            ending = {"exitCode": report.get("exit_code"), "signal": report.get("signal")}
            updates.append(update | {"exitStatus": ending})
        elif name in _OUTPUTS and isinstance(text := report.get("data"), str):
            chunk = {"sessionUpdate": "terminal_output_chunk", "data": encode_output(text)}
            updates.append(update | chunk)
    # Output comes before the status that ends its call, but a call before its terminal.
    return [call, *updates] if reported.keys() == {"terminal_info"} else [*updates, call]


def without_reports(call: Json) -> Json:
    if not (reported := reports(call)):
        return call
    meta = omit(call["_meta"], *reported)
    return call | {"_meta": meta} if meta else omit(call, "_meta")


def replay(call: Json, terminal: Json) -> list[Json]:
    """A whole tool call and its terminal, as the two updates that an agent would send."""
    reported, named = reports(call), {"terminal_id": terminal["terminalId"]}
    first = without_reports(call)
    info = {"terminal_info": reported.get("terminal_info", named)}
    rest: Json = {}
    if text := terminal_text(terminal):
        rest["terminal_output"] = named | {"data": text}
    if isinstance(ending := terminal.get("exitStatus"), dict):
        status = {"exit_code": ending.get("exitCode"), "signal": ending.get("signal")}
        rest["terminal_exit"] = reported.get("terminal_exit", named | status)
    more = {"sessionUpdate": "tool_call_update", "toolCallId": call["toolCallId"], "_meta": rest}
    return [first | {"_meta": first.get("_meta", {}) | info}, *([more] if rest else [])]
