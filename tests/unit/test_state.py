"""A session's state, and the rules for its queue and turns, with no host around them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acp_host.codec import dumps
from acp_host.conversation import turns
from acp_host.conversation.events import Event, Fact
from acp_host.conversation.state import State, snapshot_fields
from tests.support.updates import state as report
from tests.support.updates import text, updates, user
from tests.unit.test_fold import seeded


def add(state, *some, actor=None, implied=False):
    for update in some:
        named = update.get("promptId") or update.get("messageId")
        begins = state.starts_turn(update["sessionUpdate"], update, named, implied)
        turn = state.turns + begins if begins or state.in_turn else None
        state.apply(Event(state.head + 1, 1, turn, named, actor, update, dumps(update)))
    return state


def prompt(name):
    return {"promptId": name, "prompt": [text(f"Say {name}")], "host": "h"}


def held(name):
    return {"sessionUpdate": Fact.HELD, **prompt(name)}


def insert(state, name):
    senders, hosts = turns.insertion(state, prompt(name))
    return add(state, *senders, *hosts, turns.state_report(state, True, None, {}))


def test_a_prompt_is_held_and_then_either_inserted_or_dropped():
    state = insert(add(State(), held("a"), held("b"), held("c")), "a")
    assert (list(state.held), state.prompt_id, state.turns) == (["b", "c"], "a", 1)
    dropped = turns.drops(state, ["a", "c", "unknown"], "withdrawn")
    assert list(add(state, *dropped).held) == ["b"] and len(dropped) == 1


def test_only_the_first_prompt_gives_a_title():
    state = add(insert(State(), "a"), report("idle"))
    assert insert(state, "b").title == "Say a"


def test_a_state_is_reported_only_when_it_changes():
    state = insert(State(), "a")
    assert turns.state_report(state, True, None, {}) is None
    add(state, {"sessionUpdate": Fact.ASKED, "askId": "q", "method": "m", "params": {}})
    assert turns.state_report(state, True, None, {}) == report("requires_action")
    ending = turns.state_report(state, False, [], {"stopReason": "end_turn"})
    assert ending == report("idle", stopReason="end_turn", background=[])
    assert add(state, ending).busy and not state.in_turn
    assert not add(state, {"sessionUpdate": Fact.ANSWERED, "askId": "q"}).busy


@pytest.mark.parametrize(("implied", "count"), [(True, 2), (False, 0)])
def test_user_messages_begin_turns_only_where_nothing_else_does(implied, count):
    messages = user("one", "1"), user("one, revised", "1"), user("two", "2")
    assert add(State(), *messages, implied=implied).turns == count


def test_a_user_message_during_a_running_turn_is_part_of_it():
    assert add(insert(State(), "a"), user("also", "2"), implied=True).turns == 1


@pytest.mark.parametrize(
    ("known", "ends"), [(None, True), ("in_progress", True), ("failed", False)]
)
def test_a_call_gets_one_ending(known, ends):
    key = ("", "tool_call", "t")
    assert bool(turns.final_update(key, {key: known}, "cancelled")) == ends


@seeded
@given(st.lists(updates, max_size=10), st.lists(updates, max_size=10))
def test_a_snapshot_goes_on_as_the_log_does_and_a_copy_stays_as_it_was(first, rest):
    state = add(State(), *first, implied=True)
    snapshot, copy = dumps(state.as_json()), state.copy()
    restored = State(**snapshot_fields(json.loads(snapshot)))
    assert add(restored, *rest, implied=True) == add(state, *rest, implied=True)
    assert dumps(copy.as_json()) == snapshot
