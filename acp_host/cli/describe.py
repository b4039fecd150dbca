"""Stored JSON as text for people. No schema has checked it, so nothing is assumed."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from acp_host.audit.wording import ending
from acp_host.codec import Json, dumps_text
from acp_host.conversation.events import objects

_STOP_STYLES: Final = {None: "dim", "end_turn": "dim", "error": "red"}


class Detail(NamedTuple):
    """One part of a tool call."""

    kind: str  # input, diff or output
    text: str


def content(blocks: Any) -> str:
    return "".join(map(_block, objects(blocks)))


def _block(block: Json) -> str:
    if block.get("type") == "text":
        return str(block.get("text", ""))
    resource = block.get("resource")
    source = resource if isinstance(resource, dict) else block
    name = source.get("uri") or source.get("name") or source.get("mimeType") or ""
    return f"[{block.get('type')} {name}]"


def plain(value: Any) -> str:
    """A JSON value, with an object's members on a line each."""
    if isinstance(value, dict):
        return "\n".join(f"{name}: {_scalar(member)}" for name, member in value.items())
    return _scalar(value)


def _scalar(value: Any) -> str:
    return value if isinstance(value, str) else dumps_text(value)


def details(call: Json) -> Iterator[Detail]:
    items = objects(call.get("content"))
    if call.get("rawInput") not in (None, {}):
        yield Detail("input", plain(call["rawInput"]))
    elif locations := objects(call.get("locations")):
        yield Detail("input", "\n".join(str(place.get("path")) for place in locations))
    for item in items:
        if item.get("type") == "diff":
            yield Detail("diff", _diff(item))
    blocks = (content([item.get("content")]) for item in items if item.get("type") == "content")
    if output := "".join(text if text.endswith("\n") else f"{text}\n" for text in blocks):
        yield Detail("output", output)
    elif not items and call.get("rawOutput") is not None:
        yield Detail("output", plain(call["rawOutput"]))


def _diff(item: Json) -> str:
    lines = [
        " ".join(str(change[name]) for name in ("operation", "oldPath", "path") if name in change)
        for change in objects(item.get("changes"))
    ]
    if isinstance(patch := item.get("patch"), dict):
        text = str(patch.get("text", ""))
        _, found, hunks = text.partition("\n@@ ")
        # For one file, the line above says all that the patch's header does.
        alone = found and len(lines) == 1 and text.startswith("diff ")
        lines.append(f"@@ {hunks}" if alone else text)
    return "\n".join(lines)


def question(params: Json) -> str:
    return f"? {params.get('title') or params.get('message') or 'Allow this?'}"


def diff_style(line: str) -> str:
    return {"+": "green", "-": "red", "@": "cyan", " ": "dim", "\\": "dim"}.get(line[:1], "bold")


def stop(reason: str | None, error: str | None) -> tuple[str, str]:
    """How a turn ended, and the style for saying so."""
    words = ending(reason)
    return f"{words}: {error}" if error else words, _STOP_STYLES.get(reason, "yellow")
