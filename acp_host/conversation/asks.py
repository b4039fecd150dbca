"""Questions for the user, and what counts as an answer."""

from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation.events import objects

PERMISSION: Final = "session/request_permission"
ELICITATION: Final = "elicitation/create"


def no_answer(method: str) -> Json:
    return {"outcome": {"outcome": "cancelled"}} if method == PERMISSION else {"action": "cancel"}


def chosen_option(params: Json, result: Any) -> Json | None:
    """The offered permission option that a result selects."""
    outcome = result.get("outcome") if isinstance(result, dict) else None
    if not isinstance(outcome, dict) or outcome.get("outcome") != "selected":
        return None
    offered = objects(params.get("options"))
    return next((o for o in offered if o.get("optionId") == outcome.get("optionId", ...)), None)


def decides(ask: Json, result: Any) -> bool:
    """Whether a result is an answer. Dismissals, errors and unoffered options are not."""
    if ask["method"] == PERMISSION:
        return chosen_option(ask["params"], result) is not None
    return isinstance(result, dict) and result.get("action") in ("accept", "decline")


def subject_tool_call(params: Json) -> Json | None:
    subject = params.get("subject")
    tool_call = subject.get("toolCall") if isinstance(subject, dict) else None
    return tool_call if isinstance(tool_call, dict) else None
