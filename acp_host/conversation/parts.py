"""The parts of a message or a tool call, for every reader to lay out in its own markup.

Stored updates are not schema-checked, so any field may have any type. Whatever is not understood
is shown as JSON.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Final, Literal

from acp_host.codec import Json
from acp_host.conversation import diffs
from acp_host.conversation.events import member, objects, text_of
from acp_host.conversation.screen import as_shown

_COARSE_FROM: Final = 2000  # lines; format 0001 has patches that replace a longer stretch whole


@dataclass(frozen=True, slots=True)
class Part:
    """`label` is a caption, a step's status or a media type.

    For a patch it is "named" if the line before it names its one file. "typed" is a person's own
    text, in which nothing is markup.
    """

    form: Literal["prose", "typed", "code", "patch", "line", "step", "media"]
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
    return [] if call.get("rawOutput") == shown else data("Raw output", _on_screen(call))


def _on_screen(call: Json) -> Any:
    raw = call.get("rawOutput")
    return as_shown(raw) if isinstance(raw, str) else raw


def arguments(given: Any) -> list[Part]:
    """Each on its own, since JSON would escape the quotes and newlines of a command."""
    if not isinstance(given, dict):
        return data("Input", given)
    texts = {name: "null" if value is None else as_text(value) for name, value in given.items()}
    return [Part("code" if "\n" in text else "line", text, name) for name, text in texts.items()]


def tool_content(item: Json) -> Iterator[Part]:
    match item:
        case {"type": "content", "content": {"type": "text", "text": str(text)}}:
            yield Part("code", as_shown(text), "Output")
        case {"type": "content", "content": dict(block)}:
            yield _block(block)
        case {"type": "diff", "changes": list(changes)}:
            for change in objects(changes):
                paths = (as_text(change[name]) for name in ("oldPath", "path") if name in change)
                yield Part("line", " → ".join(paths), as_text(change.get("operation")).capitalize())
            if patch := patch_of(item):
                yield Part("patch", patch, "named" if len(changes) == 1 else "")
        case {"type": "terminal", "terminalId": str(terminal)}:
            yield Part("line", terminal, "Terminal")
        case _:
            yield from data("Content", item)


def patch_of(diff: Json) -> str:
    patch = as_text(member(diff, "patch", "text"))
    match member(diff, "_meta", diffs.V1_DIFF_META):
        case {"path": str(path), "oldText": str(old), "newText": str(new)}:
            if patch.count("\n") > _COARSE_FROM and patch.count("\n@@ ") == 1:
                return diffs.git_patch(path, old, new)
    return patch


def changed_lines(parts: Iterable[Part]) -> tuple[int, int] | None:
    """Added and removed, if there is a patch among them."""
    each = [diffs.counts(part.text) for part in parts if part.form == "patch"]
    return (sum(n for n, _ in each), sum(n for _, n in each)) if each else None


def block_parts(blocks: Any, typed: bool = False) -> list[Part]:
    parts = map(_block, objects(blocks))
    return [Part("typed", p.text) if typed and p.form == "prose" else p for p in parts]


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
