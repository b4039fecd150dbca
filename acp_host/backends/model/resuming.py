"""Going on with a turn from the log. A call runs only if the log shows that it never began."""

from dataclasses import replace
from typing import Final

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from acp_host.backends.model import context
from acp_host.toolkit import MASK, REDACTED, Entity, Json, dumps_text

_GO_ON: Final = (
    "(Your last message was cut off when the host restarted. The user has seen it. "
    "Go on from where it stops, and do not repeat it.)"
)


def latest_note(turn: list[Entity]) -> Json:
    return next(filter(None, map(context.note_in, reversed(turn))), {})


def is_answered(turn: list[Entity]) -> bool:
    """Whether the model had said all that it had to say."""
    said = (e for e in reversed(turn) if e.type.endswith("_message") or context.note_in(e))
    note = context.note_in(next(said))
    kinds = {part["kind"] for part in note["parts"]} if note else set()
    return "text" in kinds and "tool-call" not in kinds


def runnable(turn: list[Entity]) -> dict[str, Entity]:
    """The latest response's calls that have not begun, by the provider's IDs.

    One with a secret masked in its arguments is not among them: the log lacks what it was given.
    """
    pending = {e.id: e for e in turn if e.type == "tool_call" and e.status == "pending"}
    found = {}
    for part in latest_note(turn).get("parts", ()):
        if call := pending.get(part.get("entity")):
            arguments = dumps_text(call.update.get("rawInput"))
            if MASK not in arguments and REDACTED not in arguments:
                found[context.provider_id(call, part)] = call
    return found


def continued(messages: list[ModelMessage], waiting: dict[str, Entity]) -> list[ModelMessage]:
    """Messages that end with the calls to run, or else with a request."""
    *earlier, last = messages
    if isinstance(last, ModelResponse):
        return [*messages, ModelRequest([UserPromptPart(_GO_ON)])]
    if not waiting or not isinstance(response := earlier.pop(), ModelResponse):
        return messages
    calls = [p for p in response.parts if isinstance(p, ToolCallPart) and p.tool_call_id in waiting]
    results = [
        p for p in last.parts if isinstance(p, ToolReturnPart) and p.tool_call_id not in waiting
    ]
    if not results:
        return [*earlier, response]
    done = replace(response, parts=[part for part in response.parts if part not in calls])
    return [*earlier, done, ModelRequest(results), replace(response, parts=calls)]
