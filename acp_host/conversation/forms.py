"""Reading what a person types into a form. A mistake is a ValueError that says what to type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from acp_host.codec import Json, loads
from acp_host.conversation.events import objects, typed

_BOOLEANS: Final = {
    **dict.fromkeys(("y", "yes", "true", "on"), True),
    **dict.fromkeys(("n", "no", "false", "off"), False),
}
_TYPES: Final = {
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "array": (list,),
}
_LIMITS: Final = {
    "string": ("minLength", "maxLength", " characters"),
    "array": ("minItems", "maxItems", " choices"),
}


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    schema: Json
    required: bool

    @property
    def kind(self) -> str:
        return str(self.schema.get("type"))

    @property
    def title(self) -> str:
        return str(self.schema.get("title") or self.name)

    @property
    def default(self) -> Any:
        return self.schema.get("default")

    @property
    def choices(self) -> dict[str, str]:
        """Their titles, by value."""
        schema = typed(self.schema, "items", dict) or {} if self.kind == "array" else self.schema
        if isinstance(schema.get("enum"), list):
            return {str(value): str(value) for value in schema["enum"]}
        titled = objects(schema.get("oneOf") or schema.get("anyOf"))
        return {str(o["const"]): str(o.get("title", o["const"])) for o in titled if "const" in o}

    def read(self, *texts: str) -> Any:
        """The value of what was typed. Only an array takes more than one text."""
        if not "".join(texts).strip():
            return self.default
        value = self._items(texts) if self.kind == "array" else self._value(texts[-1])
        self.check(value)
        return value

    def check(self, value: Any) -> None:
        if type(value) not in _TYPES.get(self.kind, (type(value),)):
            raise ValueError(f"Give a value of the type {self.kind}.")
        choices, picked = self.choices, value if self.kind == "array" else [value]
        if choices and not choices.keys() >= set(map(str, picked)):
            raise ValueError(f"Choose from: {', '.join(choices)}.")
        if not isinstance(value, str | list | int | float):
            return
        lowest, highest, unit = _LIMITS.get(self.kind, ("minimum", "maximum", ""))
        size = len(value) if isinstance(value, str | list) else value
        if isinstance(low := self.schema.get(lowest), int | float) and size < low:
            raise ValueError(f"Give at least {low}{unit}.")
        if isinstance(high := self.schema.get(highest), int | float) and size > high:
            raise ValueError(f"Give at most {high}{unit}.")

    def _items(self, texts: Sequence[str]) -> list[str]:
        choices = self.choices
        split = (
            part for text in texts for part in ([text] if text in choices else text.split(","))
        )
        parts = filter(None, map(str.strip, split))
        return list(dict.fromkeys(pick(part, choices) if choices else part for part in parts))

    def _value(self, text: str) -> Any:
        if self.kind == "boolean":
            return boolean(text)
        if self.kind not in ("integer", "number"):
            return pick(text, choices) if (choices := self.choices) else text
        try:
            number = loads(text)
        except ValueError:
            number = None
        if type(number) is not int and (self.kind == "integer" or type(number) is not float):
            raise ValueError("Type a whole number." if self.kind == "integer" else "Type a number.")
        return number


def flattened(schema: Json) -> Json:
    """The protocol's forms have neither references nor nulls, and pydantic's schemas have both."""
    named = typed(schema, "$defs", dict) or {}

    def plain(field: Any, is_item: bool = False) -> Any:
        if not isinstance(field, dict):
            return field
        branches = [each for each in objects(field.get("anyOf")) if each.get("type") != "null"]
        if len(branches) == 1 and "const" not in branches[0]:
            field = branches[0] | {name: field[name] for name in field if name != "anyOf"}
        target = typed(named, str(field.get("$ref")).removeprefix("#/$defs/"), dict)
        if target and "enum" in target:
            field = target | {name: field[name] for name in field if name != "$ref"}
        items = {"items": plain(field["items"], True)} if "items" in field and not is_item else {}
        return {name: value for name, value in field.items() if value is not None} | items

    if not (properties := typed(schema, "properties", dict)):
        return schema
    return schema | {"properties": {name: plain(field) for name, field in properties.items()}}


def fields_of(params: Json) -> list[Field]:
    schema = params.get("requestedSchema")
    required, properties = typed(schema, "required", list), typed(schema, "properties", dict) or {}
    return [
        Field(name, typed(properties, name, dict) or {}, name in (required or ()))
        for name in properties
    ]


def filled(params: Json, given: Mapping[str, Sequence[str]]) -> Json:
    """The content of a whole form."""
    fields, content = {field.name: field for field in fields_of(params)}, {}
    for name in given.keys() - fields.keys():
        raise ValueError(
            f"There is no field {name!r}. The form has: {', '.join(fields) or 'none'}."
        )
    for name, field in fields.items():
        try:
            value = field.read(*given.get(name, ()))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if value is not None:
            content[name] = value
        elif field.required:
            raise ValueError(f"The field {name} needs a value.")
    return content


def misfit(params: Json, content: Any) -> str | None:
    """Why what a client filled in does not fit its form, if it does not."""
    if not isinstance(content, dict):
        return "It is not an object."
    for field in fields_of(params):
        try:
            if (value := content.get(field.name)) is not None:
                field.check(value)
            elif field.required:
                raise ValueError("Give a value.")
        except ValueError as error:
            return f"{field.name}: {error}"
    return None


def boolean(text: str) -> bool:
    if (value := _BOOLEANS.get(text.strip().casefold())) is None:
        raise ValueError("Type yes or no.")
    return value


def pick(text: str, titles: dict[str, str]) -> str:
    """The value that the user means by itself, by its title or by its number in the list."""
    given = text.strip()
    if given in titles:
        return given
    for spellings in (titles, titles.values(), map(str, range(1, len(titles) + 1))):
        for value, spelling in zip(titles, spellings, strict=True):
            if spelling.casefold() == given.casefold():
                return value
    raise ValueError(f"Choose from: {', '.join(titles)}.")
