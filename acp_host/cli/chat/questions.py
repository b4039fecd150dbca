"""Putting permission requests and forms to the user. Nothing but an answer approves."""

from collections.abc import Callable
from typing import Any, Final

from acp_host.cli import describe
from acp_host.cli.chat.console import Console, Query
from acp_host.codec import Json
from acp_host.conversation import asks, forms
from acp_host.conversation.events import objects

# "y" is never taken for "always", even where that is the only way to allow.
_WORDS: Final = {
    "allow_once": ("y", "yes", "allow"),
    "allow_always": ("always",),
    "reject_once": ("n", "no", "reject", "deny"),
    "reject_always": ("never",),
}


class DismissedError(Exception):
    """The user gave no answer."""


async def permission(console: Console, params: Json) -> Json:
    options = objects(params.get("options"))
    meanings: dict[str, Json] = {}
    choices = []
    for number, option in enumerate(options, 1):
        words = [word for word in _WORDS.get(str(option.get("kind")), ()) if word not in meanings]
        meanings |= dict.fromkeys([str(number), *words], option)
        choices.append(f"[{'/'.join([str(number), *words[:1]])}] {option.get('name')}")
    for option in options:
        meanings.setdefault(str(option.get("name")).casefold(), option)

    def parse(text: str) -> Json:
        if (chosen := meanings.get(text.strip().casefold())) is None:
            raise ValueError("Type one of the choices in brackets.")
        return chosen

    option = await _read(console, Query("", tuple(choices)), parse)
    allows = str(option.get("kind")).startswith("allow")
    console.renderer.decision(params, str(option.get("name")), "green" if allows else "red")
    return asks.selection(option)


async def form(console: Console, params: Json) -> Json:
    content = {}
    for field in forms.fields_of(params):
        if (value := await _field(console, field)) is not None:
            content[field.name] = value
    # A form with no fields is a plain "go on?".
    if not content and not await _read(console, Query("Go on? [y/n]"), forms.boolean):
        console.renderer.decision(params, "Declined", "red")
        return {"action": "decline"}
    console.renderer.decision(params, "Sent", "green")
    return {"action": "accept", "content": content}


async def _read[T](
    console: Console, query: Query, parse: Callable[[str], T], blank_counts: bool = False
) -> T:
    while (line := await console.answer(query)) is not None:
        try:
            if line.strip() or blank_counts:
                return parse(line)
        except ValueError as error:
            if not console.ask_again(line, str(error)):
                break
    raise DismissedError


async def _field(console: Console, field: forms.Field) -> Any:
    default, title = field.default, field.title
    notes = {"boolean": ["y/n"], "array": ["separate with commas"]}.get(field.kind, [])
    if default is not None:
        notes.append(f"Enter for {describe.plain(default)}")
    elif not field.required:
        notes.append("Enter to skip")
    label = " - ".join(filter(None, [title, str(field.schema.get("description") or "")]))
    query = Query(
        f"{label} ({'; '.join(notes)})" if notes else label,
        tuple(f"[{number}] {text}" for number, text in enumerate(field.choices.values(), 1)),
    )
    value = await _read(console, query, field.read, default is not None or not field.required)
    if value is not None:
        console.page.block(describe.plain({title: value}), "", "│ ")
    return value
