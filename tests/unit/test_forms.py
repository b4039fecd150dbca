"""Which of a client's answers fit a form."""

import pytest

from acp_host.conversation.forms import misfit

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
