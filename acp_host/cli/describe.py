"""Stored JSON as text for people. No schema has checked it, so nothing is assumed."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from acp_host.codec import Json, dumps_text
from acp_host.conversation import parts
from acp_host.conversation.events import objects
from acp_host.conversation.parts import Part
from acp_host.conversation.screen import as_shown
from acp_host.render.wording import ending, lines_changed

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


def details(call: Json, brief: bool) -> Iterator[Detail]:
    """`brief` leaves out what usually repeats the rest: locations, and raw output."""
    raw_input = call.get("rawInput")
    given = parts.arguments(raw_input) if brief and raw_input else parts.tool_input(call)
    if given:
        yield Detail("input", "\n".join(_labelled(p, p.label != "Input") for p in given))
    output = []
    for item in objects(call.get("content")):
        shown = [*parts.tool_content(item)]
        if item.get("type") == "diff":
            texts = [*map(_diff_part, shown)]
            if (counts := parts.changed_lines(shown)) and len(texts) > 1:
                texts[-2] += f" ({lines_changed(counts)})"
            yield Detail("diff", "\n".join(texts))
        elif item.get("type") != "terminal":  # which is an item of its own
            output += [_labelled(part, part.label != "Output") for part in shown]
    if not (brief and call.get("content")):
        raw = parts.raw_output(call) and as_shown(plain(call["rawOutput"]))
        output += [f"Raw output: {raw}" if call.get("content") else raw] if raw else []
    if output:
        yield Detail("output", "".join(text.removesuffix("\n") + "\n" for text in output))


def _labelled(part: Part, with_label: bool) -> str:
    if part.form == "media":
        return f"[{part.label}]"
    return f"{part.label}: {part.text}" if with_label and part.label else part.text


def _diff_part(part: Part) -> str:
    if part.form != "patch":
        return f"{part.label.lower()} {part.text}"
    _, found, hunks = part.text.partition("\n@@ ")
    # For one file, the line above says all that the patch's header does.
    alone = found and part.label == "named" and part.text.startswith("diff ")
    return f"@@ {hunks}" if alone else part.text


def question(params: Json) -> str:
    return f"? {params.get('title') or params.get('message') or 'Allow this?'}"


def diff_style(line: str) -> str:
    return {"+": "green", "-": "red", "@": "cyan", " ": "dim", "\\": "dim"}.get(line[:1], "bold")


def stop(reason: str | None, error: str | None, interrupted: bool = False) -> tuple[str, str]:
    """How a turn ended, and the style for saying so."""
    words = ending(reason, interrupted=interrupted)
    return f"{words}: {error}" if error else words, _STOP_STYLES.get(reason, "yellow")
