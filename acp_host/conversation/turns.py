"""What is logged as turns begin and end, and as work is cut short.

Each function takes a session's state and returns events. The runner only writes them down.
An `ending` is the `stopReason` of a turn, with whatever else its last `state_update` says.
"""

from collections.abc import Collection, Container, Iterable

from acp_host.codec import Json
from acp_host.conversation import asks, facts, queue
from acp_host.conversation.events import FROM_USER, Draft, Fact, fork_point
from acp_host.conversation.fold import Key
from acp_host.conversation.state import State
from acp_host.conversation.statuses import Statuses
from acp_host.conversation.titles import title_of


def insertion(
    state: State,
    prompt: facts.Held,
    actor: str | None,
    *more: Json,
    resumable_by: str | None = None,
) -> list[Draft]:
    """What begins a prompt's turn. `more` is what else its sender is recorded to have said."""
    prompt_id, blocks = prompt["promptId"], prompt["prompt"]
    fact = facts.inserted(promptId=prompt_id)
    if key := prompt.get("key"):
        fact["key"] = key
    if resumable_by:
        fact["resumableBy"] = resumable_by
    message = {"sessionUpdate": "user_message", "messageId": prompt_id, "content": blocks}
    drafts = [Draft(update, actor) for update in (fact, message, *more)]
    drafts.append(Draft(fork_point(prompt_id)))
    if "title" not in state.info and (title := title_of(blocks)):
        drafts.append(Draft({"sessionUpdate": "session_info_update", "title": title}))
    return drafts


def recorded(state: State, updates: list[Json], actor: str | None) -> list[Draft]:
    """What a writer with no host appends. No question outlives its turn."""
    ends = (each["sessionUpdate"] in FROM_USER or each.get("state") == "idle" for each in updates)
    closing = asks.dismissals(state, state.asked, None) if state.asked and any(ends) else []
    return [*closing, *(Draft(update, actor) for update in updates)]


def report(
    state: State,
    running: bool,
    ending: Json | None = None,
    background: list[Json] | None = None,
    blocked: bool | None = None,
) -> list[Draft]:
    """The `state_update` that is due, if any. What is not given stays as it is.

    A turn is `blocked` while it does nothing but wait for an answer.
    """
    if blocked is None:
        blocked = state.status.get("state") == "requires_action"
    working = "requires_action" if blocked and state.asked else "running"
    update: Json = {"sessionUpdate": "state_update", "state": working if running else "idle"}
    update |= ending or {}
    listed = state.status.get("background") if background is None else background
    if listed is not None:
        update["background"] = listed
    changed = any(state.status.get(name) != update.get(name) for name in ("state", "background"))
    return [Draft(update)] if ending or changed else []


def cancellation(state: State, actor: str | None, repeated: bool) -> list[Draft]:
    """Drop what waits, and say who stopped the work, unless its turn is being stopped already."""
    is_news = actor and state.busy and not repeated
    noted = [Draft({"sessionUpdate": Fact.CANCELLED}, actor)] if is_news else []
    dropped = queue.drops(state, state.held, "cancelled", actor)
    return [*dropped, *noted, *asks.dismissals(state, state.asked, actor)]


def end(state: State, statuses: Statuses, ending: Json, lasting: Container[str]) -> list[Draft]:
    """The `lasting` questions stay open, and background work goes on."""
    drafts = asks.dismissals(state, (each for each in state.asked if each not in lasting), None)
    if ending["stopReason"] in ("error", "cancelled"):
        spared, failed = state.background, "error" in ending
        calls = (key for key in statuses.unfinished() if key not in spared)
        if endings := statuses.endings(calls, "failed" if failed else "cancelled"):
            drafts += [Draft(facts.interrupted())] * failed + endings
    return drafts + report(state, False, ending)


def background_end(state: State, statuses: Statuses, running: bool) -> list[Draft]:
    """The work that went on between turns has stopped."""
    drafts = statuses.endings(state.background, "cancelled")
    return drafts + report(state, running, background=_emptied(state))


def recovery(
    state: State, leftovers: Iterable[Key], failure: Json, alive_at: int | None = None
) -> list[Draft]:
    """Close what the last owner left open, who was last `alive_at`. None of it is run again."""
    drafts = asks.dismissals(state, state.asked, None)
    if state.in_turn or state.background:
        others = (key for key in state.background if key[1] != "tool_call")
        drafts += Statuses().endings([*leftovers, *others], "failed")
        if drafts or state.status.get("state") != "idle":
            fact = facts.interrupted(aliveAt=alive_at) if alive_at else facts.interrupted()
            drafts.insert(0, Draft(fact))
    # A turn that was written through `Store` may have no states, and was not cut short.
    ending = {"stopReason": "end_turn"} if state.status.get("state") == "idle" else failure
    return drafts + report(state, False, ending if state.in_turn else None, _emptied(state))


def resumption(state: State, ended: Collection[Key], alive_at: int) -> list[Draft]:
    """Go on with the last owner's turn. What has `ended` with that owner is not run again."""
    moot = [
        id_ for id_, ask in state.asked.items() if asks.call_asked_about(ask["params"]) in ended
    ]
    drafts = asks.dismissals(state, moot, None)
    if ended:
        status = "requires_action" if state.only_waits and not moot else "running"
        update: Json = {"sessionUpdate": "state_update", "state": status}
        drafts += [Draft(facts.interrupted(aliveAt=alive_at)), *Statuses().endings(ended, "failed")]
        drafts.append(Draft(update | ({"background": []} if state.background else {})))
    return [*drafts, Draft({"sessionUpdate": Fact.RESUMED})]


def _emptied(state: State) -> list[Json] | None:
    """A session that has never listed background work does not begin to."""
    return [] if state.status.get("background") else None
