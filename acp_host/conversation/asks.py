"""Questions for the user. The first answer wins, and no answer never approves."""

from collections.abc import Container, Iterable, Sequence
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation import facts
from acp_host.conversation.commands import Answer
from acp_host.conversation.events import Draft, objects, typed
from acp_host.conversation.fold import Key, is_id
from acp_host.conversation.state import State

PERMISSION: Final = "session/request_permission"
ELICITATION: Final = "elicitation/create"
ELICITATION_COMPLETE: Final = "elicitation/complete"
# The call in whose block a question was put. As its subject, that would hide its title in v1.
DURING_META: Final = "acp_host/during"
UNATTENDED_META: Final = "acp_host/unattended"  # on a refusal that no person chose


def no_answer(method: str) -> Json:
    return {"outcome": {"outcome": "cancelled"}} if method == PERMISSION else {"action": "cancel"}


def selection(option: Json) -> Json:
    return {"outcome": {"outcome": "selected", "optionId": option.get("optionId")}}


def option_of_kind(params: Json, kind: str) -> Json | None:
    return next((o for o in objects(params.get("options")) if o.get("kind") == kind), None)


def refusal(method: str, params: Json) -> Json:
    """A no for this once, or no answer where that is not offered."""
    if method != PERMISSION:
        return {"action": "decline"}
    option = option_of_kind(params, "reject_once")
    return selection(option) if option else no_answer(method)


def decider(ask: Json, result: Json, user: str) -> str:
    """Whom the log names for a client's answer."""
    automatic = refusal(ask["method"], ask["params"]) | {"_meta": {UNATTENDED_META: True}}
    return f"policy: nobody to ask, in a run by {user:.100}" if result == automatic else user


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


def answering(state: State, answer: Answer, actor: str) -> list[Draft]:
    fact = facts.answered(askId=answer.ask_id, result=answer.result)
    return [Draft(fact, actor)] if answer.ask_id in state.asked else []


def dismissals(state: State, ask_ids: Iterable[str], actor: str | None) -> list[Draft]:
    """Close those that are still open, with no answer."""
    return [
        Draft(facts.answered(askId=ask_id, result=no_answer(ask["method"])), actor)
        for ask_id in ask_ids
        if (ask := state.asked.get(ask_id))
    ]


def unanswerable(state: State, passed: Sequence[Container[str]]) -> list[Draft]:
    """Close what each group of clients has dismissed or cannot show. With none there, it waits."""
    hopeless = (each for each in state.asked if passed and all(each in ids for ids in passed))
    return dismissals(state, hopeless, None)


def subject_tool_call(params: Json) -> Json | None:
    subject = params.get("subject")
    tool_call = subject.get("toolCall") if isinstance(subject, dict) else None
    return tool_call if isinstance(tool_call, dict) else None


def outcome_of(params: Json, result: Any) -> str:
    """Of a permission request: the chosen option's kind, or "cancelled"."""
    return typed(chosen_option(params, result), "kind", str) or "cancelled"


def call_asked_about(params: Json) -> Key | None:
    call_id = typed(subject_tool_call(params) or params.get("subject"), "toolCallId", str)
    call_id = call_id or typed(params.get("_meta"), DURING_META, str)
    return (typed(params, "sessionId", str) or "", "tool_call", call_id) if is_id(call_id) else None


def title_of(params: Json) -> str:
    call = subject_tool_call(params) or {}
    return str(params.get("title") or params.get("message") or call.get("title") or "")
