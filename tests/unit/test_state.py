"""A session's state, with no host around it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acp_host.codec import dumps
from acp_host.conversation import turns
from acp_host.conversation.events import Draft, Event, wrap
from acp_host.conversation.state import State, snapshot_fields
from tests.support.updates import text, updates, user
from tests.unit.test_fold import seeded


def add(state, *some, implied=False):
    """Each is an update or a draft."""
    for update, actor, child in (each if isinstance(each, Draft) else Draft(each) for each in some):
        update = wrap(child, update)
        named = update.get("promptId") or update.get("messageId")
        begins = state.starts_turn(update["sessionUpdate"], update, named, implied)
        turn = state.turns + begins if begins or state.in_turn else None
        state.apply(Event(state.head + 1, 1, turn, named, actor, update, dumps(update)))
    return state


def prompt(name, **fields):
    return {"promptId": name, "prompt": [text(f"Say {name}")], "host": "here", **fields}


def insert(state, name):
    add(state, *turns.insertion(state, prompt(name), "ann"))
    return add(state, *turns.report(state, True))


@pytest.mark.parametrize(("implied", "count"), [(True, 2), (False, 0)])
def test_user_messages_begin_turns_only_where_nothing_else_does(implied, count):
    messages = user("one", "1"), user("one, revised", "1"), user("two", "2")
    assert add(State(), *messages, implied=implied).turns == count


def test_a_user_message_during_a_running_turn_is_part_of_it():
    assert add(insert(State(), "a"), user("also", "2"), implied=True).turns == 1


@seeded
@given(st.lists(updates, max_size=10), st.lists(updates, max_size=10))
def test_a_snapshot_goes_on_as_the_log_does_and_a_copy_stays_as_it_was(first, rest):
    state = add(State(), *first, implied=True)
    snapshot, copy = dumps(state.as_json()), state.copy()
    restored = State(**snapshot_fields(json.loads(snapshot)))
    assert add(restored, *rest, implied=True) == add(state, *rest, implied=True)
    assert dumps(copy.as_json()) == snapshot
