"""The parts of a message or a tool call, for every reader to lay out in its own markup.

Stored updates are not schema-checked, so any field may have any type. Whatever is not understood
is shown as JSON.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final, Literal

from acp_host.codec import Json
from acp_host.conversation.events import objects, text_of

COLOURS: Final = re.compile(r"\x1b\[[0-9;]*[mK]")


@dataclass(frozen=True, slots=True)
class Part:
    """`label` is a caption, a step's status or a media type.

    For a patch it is "named" if the line before it names its one file.
    """

    form: Literal["prose", "code", "patch", "line", "step", "media"]
    text: str
    label: str = ""


def tool_parts(call: Json) -> list[Part]:
    output = (part for item in objects(call.get("content")) for part in tool_content(item))
    return [*tool_input(call), *output, *raw_output(call)]


def tool_input(call: Json) -> list[Part]:
    parts = arguments(call.get("rawInput"))
    if not any(item.get("type") == "diff" for item in objects(call.get("content"))):
        for place in objects(call.get("locations")):
            line = "" if place.get("line") is None else f":{place['line']}"
            parts.append(Part("line", as_text(place.get("path")) + line, "File"))
    return parts


def raw_output(call: Json) -> list[Part]:
    """Unless it only repeats the content."""
    shown = text_of([item.get("content") for item in objects(call.get("content"))])
    return [] if call.get("rawOutput") == shown else data("Raw output", call.get("rawOutput"))


def arguments(given: Any) -> list[Part]:
    """Each on its own, since JSON would escape the quotes and newlines of a command."""
    if not isinstance(given, dict):
        return data("Input", given)
    texts = {name: "null" if value is None else as_text(value) for name, value in given.items()}
    return [Part("code" if "\n" in text else "line", text, name) for name, text in texts.items()]


def tool_content(item: Json) -> Iterator[Part]:
    match item:
        case {"type": "content", "content": {"type": "text", "text": str(text)}}:
            yield Part("code", COLOURS.sub("", text), "Output")
        case {"type": "content", "content": dict(block)}:
            yield _block(block)
        case {"type": "diff", "changes": list(changes)}:
            for change in objects(changes):
                paths = (as_text(change[name]) for name in ("oldPath", "path") if name in change)
                yield Part("line", " → ".join(paths), as_text(change.get("operation")).capitalize())
            if isinstance(patch := item.get("patch"), dict):
                yield Part(
                    "patch", as_text(patch.get("text")), "named" if len(changes) == 1 else ""
                )
        case {"type": "terminal", "terminalId": str(terminal)}:
            yield Part("line", terminal, "Terminal")
        case _:
            yield from data("Content", item)


def block_parts(blocks: Any) -> list[Part]:
    return [_block(block) for block in objects(blocks)]


def _block(block: Json) -> Part:
    match block:
        case {"type": "text", "text": str(text)}:
            return Part("prose", text)
        case {"type": "image" | "audio", "data": str(encoded), "mimeType": str(media_type)}:
            return Part("media", encoded, media_type)
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return Part("code", text, as_text(resource.get("uri")))
        case {"type": "resource", "resource": {"uri": str(uri)}}:
            return Part("line", uri, "Attached")
        case {"type": "resource_link", "uri": str(uri)}:
            return Part("line", uri, "Link")
    return Part("code", as_text(block), "Content")


def lines(holder: Json, **labels: str) -> list[Part]:
    given = (name for name in labels if holder.get(name) is not None)
    return [Part("line", as_text(holder[name]), labels[name]) for name in given]


def data(label: str, value: Any) -> list[Part]:
    return [] if value in (None, {}, "") else [Part("code", as_text(value), label)]


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, indent=2, ensure_ascii=False)
