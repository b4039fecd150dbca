"""A graph's interrupts, as questions for the user."""

from typing import Any, Final

from langgraph.types import Interrupt
from pydantic import TypeAdapter
from pydantic_core import to_json

from acp_host.toolkit import Entity, Json, Turn, omit

_TITLES: Final = ("question", "message", "title", "description")


class UnansweredError(Exception):
    """A form was declined, so there is nothing to go on with."""


async def answer(turn: Turn, interrupt: Interrupt[Any]) -> Any:
    value, history = interrupt.value, await turn.session.history()
    calls = [e for e in history if e.turn == turn.number and e.status == "pending"]
    if isinstance(value, dict) and "action_requests" in value:  # LangChain's middleware
        return {
            "decisions": [await _decision(turn, each, calls) for each in value["action_requests"]]
        }
    named = (value.get(name) for name in _TITLES) if isinstance(value, dict) else [value]
    title = next((each for each in named if isinstance(each, str) and each), "Go on?")
    details = (
        None if isinstance(value, str | None) else to_json(value, indent=2, fallback=str).decode()
    )
    given = interrupt.response_schema or bool
    schema = given if isinstance(given, dict) else TypeAdapter(given).json_schema()
    if schema.get("type") == "boolean":
        about = calls[0].id if len(calls) == 1 else None  # with several, nothing says which
        return await turn.approve(title, description=details, tool_call=about)
    is_form = schema.get("type") == "object"
    named_parts = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    one_field = {"type": "object", "properties": {"answer": omit(schema, "$defs")}}
    form = schema if is_form else one_field | {"required": ["answer"]} | named_parts
    if (filled := await turn.elicit(title, form)) is None:
        raise UnansweredError
    return filled if is_form else filled.get("answer")


async def _decision(turn: Turn, action: Json, calls: list[Entity]) -> Json:
    name, arguments = action["name"], action.get("args")
    same = (
        c for c in calls if (c.update.get("name"), c.update.get("rawInput")) == (name, arguments)
    )
    if call := next(same, None):
        calls.remove(call)
    if await turn.approve(
        name, description=action.get("description"), tool_call=call.id if call else None
    ):
        return {"type": "approve"}
    return {"type": "reject", "message": "This call was not allowed, so it was not run."}
