"""Putting permission requests and forms to the user. Nothing but an answer approves."""

from collections.abc import Callable
from typing import Any, Final

from acp_host.cli import describe
from acp_host.cli.chat.console import Console, Query
from acp_host.codec import Json, loads
from acp_host.conversation.events import objects

# "y" is never taken for "always", even where that is the only way to allow.
_WORDS: Final = {
    "allow_once": ("y", "yes", "allow"),
    "allow_always": ("always",),
    "reject_once": ("n", "no", "reject", "deny"),
    "reject_always": ("never",),
}
_BOOLEANS: Final = {
    **dict.fromkeys(("y", "yes", "true", "on"), True),
    **dict.fromkeys(("n", "no", "false", "off"), False),
}
_LIMITS: Final = {
    "string": ("minLength", "maxLength", " characters"),
    "array": ("minItems", "maxItems", " choices"),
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
    return {"outcome": {"outcome": "selected", "optionId": option.get("optionId")}}


async def form(console: Console, params: Json) -> Json:
    schema = _object(params.get("requestedSchema"))
    content = {}
    for name, field in _object(schema.get("properties")).items():
        required = isinstance(schema.get("required"), list) and name in schema["required"]
        if (value := await _field(console, name, _object(field), required)) is not None:
            content[name] = value
    # A form with no fields is a plain "go on?".
    if not content and not await _read(console, Query("Go on? [y/n]"), boolean):
        console.renderer.decision(params, "Declined", "red")
        return {"action": "decline"}
    console.renderer.decision(params, "Sent", "green")
    return {"action": "accept", "content": content}


def boolean(text: str) -> bool:
    if (value := _BOOLEANS.get(text.strip().casefold())) is None:
        raise ValueError("Type yes or no.")
    return value


def pick(text: str, titles: dict[str, str]) -> str:
    """The value that the user means by itself, by its title or by its number in the list."""
    typed = text.strip()
    if typed in titles:
        return typed
    for spellings in (titles, titles.values(), map(str, range(1, len(titles) + 1))):
        for value, spelling in zip(titles, spellings, strict=True):
            if spelling.casefold() == typed.casefold():
                return value
    raise ValueError(f"Choose from: {', '.join(titles)}.")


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


async def _field(console: Console, name: str, field: Json, required: bool) -> Any:
    kind, default = field.get("type"), field.get("default")
    titles = _titles(_object(field.get("items")) if kind == "array" else field)
    notes = {"boolean": ["y/n"], "array": ["separate with commas"]}.get(str(kind), [])
    if default is not None:
        notes.append(f"Enter for {describe.plain(default)}")
    elif not required:
        notes.append("Enter to skip")
    title = str(field.get("title") or name)
    label = " - ".join(filter(None, [title, str(field.get("description") or "")]))
    query = Query(
        f"{label} ({'; '.join(notes)})" if notes else label,
        tuple(f"[{number}] {text}" for number, text in enumerate(titles.values(), 1)),
    )

    def parse(text: str) -> Any:
        return _within_limits(_value(text, kind, titles), field) if text.strip() else default

    value = await _read(console, query, parse, blank_counts=default is not None or not required)
    if value is not None:
        console.page.block(describe.plain({title: value}), "", "│ ")
    return value


def _titles(field: Json) -> dict[str, str]:
    if isinstance(field.get("enum"), list):
        return {str(value): str(value) for value in field["enum"]}
    titled = objects(field.get("oneOf") or field.get("anyOf"))
    return {str(each.get("const")): str(each.get("title", each.get("const"))) for each in titled}


def _value(text: str, kind: Any, titles: dict[str, str]) -> Any:
    if kind == "boolean":
        return boolean(text)
    if kind == "array":
        parts = filter(None, map(str.strip, text.split(",")))
        return list(dict.fromkeys(pick(part, titles) if titles else part for part in parts))
    if kind in ("integer", "number"):
        try:
            number = loads(text)
        except ValueError:
            number = None
        if type(number) is not int and (kind == "integer" or type(number) is not float):
            raise ValueError("Type a whole number." if kind == "integer" else "Type a number.")
        return number
    return pick(text, titles) if titles else text


def _within_limits(value: Any, field: Json) -> Any:
    lowest, highest, unit = _LIMITS.get(str(field.get("type")), ("minimum", "maximum", ""))
    size = len(value) if isinstance(value, str | list) else value
    if isinstance(low := field.get(lowest), int | float) and size < low:
        raise ValueError(f"Give at least {low}{unit}.")
    if isinstance(high := field.get(highest), int | float) and size > high:
        raise ValueError(f"Give at most {high}{unit}.")
    return value


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
