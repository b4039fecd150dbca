"""Which of a client's answers fit a form."""

from enum import Enum

import pytest
from pydantic import BaseModel

from acp_host.conversation.forms import fields_of, flattened, misfit

FIELDS = {
    "name": {"type": "string", "maxLength": 3},
    "age": {"type": "integer", "minimum": 0},
    "size": {"type": "number", "enum": [1, 2.5]},
    "tags": {"type": "array", "items": {"enum": ["a", "b"]}},
    "other": {"$ref": "#/$defs/Other"},
}
PARAMS = {"requestedSchema": {"properties": FIELDS, "required": ["name"]}}


@pytest.mark.parametrize(
    "more", [{}, {"age": None}, {"age": 0, "size": 2.5, "tags": ["b"], "other": {}, "extra": 1}]
)
def test_these_fit(more):
    assert misfit(PARAMS, {"name": "Ada"} | more) is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("name", None), ("name", "Grace"), ("name", 1), ("age", True), ("age", -1)),
        *(("size", 2), ("tags", "a"), ("tags", ["a", {}])),
    ],
)
def test_a_misfit_is_named(name, value):
    assert misfit(PARAMS, {"name": "Ada", name: value}).startswith(f"{name}: ")


def test_a_pydantic_model_becomes_a_plain_form():
    class Form(BaseModel):
        note: str | None = None
        colors: list[Enum("Color", {"R": "red", "B": "blue"})] | None = None

    params = {"requestedSchema": flattened(Form.model_json_schema())}
    shown = [(field.kind, [*field.choices]) for field in fields_of(params)]
    assert shown == [("string", []), ("array", ["red", "blue"])]
    assert misfit(params, {"note": "a", "colors": ["red"]}) is None
    assert misfit(params, {"colors": ["green"]}) == "colors: Choose from: red, blue."
