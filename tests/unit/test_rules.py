"""The rules for the queue, turns, statuses and questions: state and a command in, events out."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acp_host.codec import dumps, loads
from acp_host.conversation import asks, commands, facts, queue, turns
from acp_host.conversation.events import FINAL_STATUSES, Draft, Event, Fact
from acp_host.conversation.fold import Entity
from acp_host.conversation.phases import Phase, Step
from acp_host.conversation.queue import Fate
from acp_host.conversation.state import State
from acp_host.conversation.statuses import Statuses
from tests.support.updates import state as report
from tests.support.updates import tool
from tests.unit.test_fold import seeded
from tests.unit.test_state import add, insert, prompt

FAILURE = {"stopReason": "error", "error": {"code": -32603, "message": "It died"}}
IN_BACKGROUND = [{"type": "tool_call", "toolCallId": "server"}]


def held(name, **fields):
    return facts.held(**prompt(name, **fields))


def asked(name):
    return facts.asked(askId=name, method=asks.PERMISSION, params={})


def kinds(drafts):
    return [draft.update["sessionUpdate"] for draft in drafts]


def call(name):
    return "", "tool_call", name


@pytest.mark.parametrize(
    "command",
    [
        commands.Prompt(prompt("a", key="k"), overtaken=True),
        commands.Forward("_a/b", {"n": None}, False),
        commands.Rewind("a"),
        commands.Answer("q", {"action": "accept"}),
        commands.Retitle(None),
        commands.Close(),
        commands.Delete(),
    ],
)
def test_a_command_reaches_another_process_as_it_was(command):
    assert commands.from_json(loads(dumps(command.as_json("ann")))) == (command, "ann")


def test_only_an_idle_owner_begins_work_and_none_comes_back_from_a_stop():
    for step in (Step.BEGIN_TURN, Step.FETCH, Step.PREPARE):
        assert [phase for phase in Phase if phase.after(step) is not phase] == [Phase.IDLE]
    for phase in Phase:
        assert all(phase.after(Step.STOP).after(step).is_final for step in Step)


@pytest.mark.parametrize("late", [Step.FETCHED, Step.PREPARED, Step.TURN_ENDED])
def test_work_that_ends_during_a_close_lets_no_command_in(late):
    closing = Phase.RUNNING.after(Step.CLOSE).after(late)
    assert not closing.takes_commands and closing.after(Step.CLOSED) is Phase.IDLE


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("host", ["here", "there"])
@pytest.mark.parametrize("ahead", [[], [held("first")]])
def test_a_prompt_runs_at_once_only_in_its_own_idle_host_with_none_ahead(phase, host, ahead):
    command = commands.Prompt(prompt("a", host=host))
    drafts = queue.holding(add(State(), *ahead), phase, command, "ann", "here")
    runs = (phase, host, ahead) == (Phase.IDLE, "here", [])
    assert drafts == ([] if runs else [Draft(held("a", host=host), "ann")])


def test_a_prompt_that_a_cancel_overtook_is_logged_and_never_runs():
    drafts = queue.holding(State(), Phase.IDLE, commands.Prompt(prompt("a"), True), "ann", "here")
    assert kinds(drafts) == [Fact.HELD, Fact.DROPPED] and not add(State(), *drafts).busy


def test_a_prompt_is_held_and_then_either_inserted_or_dropped():
    state = insert(add(State(), held("a"), held("b"), held("c")), "a")
    assert (list(state.held), state.prompt_id, state.turns) == (["b", "c"], "a", 1)
    dropped = queue.drops(state, ["a", "c", "c", "unknown"], "withdrawn", "ann")
    assert list(add(state, *dropped).held) == ["b"] and len(dropped) == 1


def test_a_full_queue_refuses():
    state = add(State(), *(held(str(n)) for n in range(queue.MAX_HELD - 1)))
    assert queue.refusal(state, prompt("last")) is None
    assert "100 prompts" in queue.refusal(add(state, held("last")), prompt("more"))


@pytest.mark.parametrize(
    ("sent", "known", "background", "fate"),
    [
        ({}, {"awaited"}, None, Fate.RUN),
        ({"host": "there"}, set(), None, Fate.RUN),
        ({"host": "there"}, {"stale"}, None, Fate.EXPIRE),
        ({"host": "there"}, {"imported"}, None, Fate.EXPIRE),
        ({"host": "there"}, {"awaited", "stale"}, [], Fate.HAND_OVER),
        ({"host": "there"}, {"awaited"}, IN_BACKGROUND, Fate.RUN),
        ({"host": "there", "backend": "another"}, {"awaited"}, IN_BACKGROUND, Fate.HAND_OVER),
    ],
)
def test_what_becomes_of_the_oldest_prompt(sent, known, background, fate):
    state = add(State(), facts.settings(backend="ours"), report("idle", background=background))
    event = Event(3, 1, None, "a", "ann", held("a", **sent), b"")
    flags = {name: name in known for name in ("imported", "awaited", "stale")}
    assert queue.fate(state, event, "here", **flags) is fate


def test_only_the_first_prompt_gives_a_title():
    state = add(insert(State(), "a"), report("idle"))
    assert insert(state, "b").title == "Say a"


def test_a_state_is_reported_only_when_it_changes():
    state = insert(State(), "a")
    assert turns.report(state, True) == []
    assert turns.report(add(state, asked("q")), True, blocked=True) == [
        Draft(report("requires_action"))
    ]
    add(state, *turns.report(state, True, background=IN_BACKGROUND))
    ended = report("idle", stopReason="end_turn", background=IN_BACKGROUND)
    assert turns.report(state, False, {"stopReason": "end_turn"}) == [Draft(ended)]


def test_a_cancel_is_recorded_once_and_only_if_it_stops_something():
    assert turns.cancellation(State(), "ann", False) == []
    state = add(insert(State(), "a"), held("b"), asked("q"))
    drafts = turns.cancellation(state, "ann", False)
    assert kinds(drafts) == [Fact.DROPPED, Fact.CANCELLED, Fact.ANSWERED]
    assert {draft.actor for draft in drafts} == {"ann"}
    assert turns.cancellation(add(state, *drafts), "ann", True) == []


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ({"stopReason": "end_turn"}, None),
        ({"stopReason": "cancelled"}, "cancelled"),
        (FAILURE, "failed"),
    ],
)
def test_the_end_of_a_turn_spares_what_outlives_it(ending, status):
    state = add(insert(State(), "a"), asked("of the turn"), asked("lasting"))
    add(state, *turns.report(state, True, background=IN_BACKGROUND))
    statuses = Statuses()
    statuses.note(call("left by an earlier turn"), {})
    statuses.end_turn()
    for name, reported in {"done": "completed", "t": "pending", "server": "pending"}.items():
        statuses.note(call(name), {"status": reported})
    drafts = turns.end(state, statuses, ending, {"lasting"})
    ended = [draft.update for draft in drafts if "toolCallId" in draft.update]
    assert ended == ([tool("t", status=status)] if status else [])
    add(state, *drafts)
    assert (list(state.asked), state.background, state.in_turn) == (
        ["lasting"],
        [call("server")],
        False,
    )


def test_the_first_answer_wins():
    state = add(State(), asked("q"))
    add(state, *asks.answering(state, commands.Answer("q", {}), "ann"))
    assert not state.asked and asks.answering(state, commands.Answer("q", {}), "bob") == []


@pytest.mark.parametrize(("passed", "closed"), [([], 0), ([{"q"}, set()], 0), ([{"q"}, {"q"}], 1)])
def test_a_question_is_given_up_once_every_client_has_passed(passed, closed):
    drafts = asks.unanswerable(add(State(), asked("q")), passed)
    assert [draft.update["result"] for draft in drafts] == [
        asks.no_answer(asks.PERMISSION)
    ] * closed


@seeded
@given(st.lists(st.sampled_from([None, "pending", "in_progress", *FINAL_STATUSES]), min_size=1))
def test_a_writer_knows_the_status_that_the_fold_gives_and_ends_a_call_once(given_statuses):
    statuses, entity = Statuses(), Entity(*call("t"))
    for status in given_statuses:
        update = statuses.admit(entity.key, tool("t", status=status), announced=False)
        statuses.note(entity.key, update)
        entity.absorb(update)
        assert statuses[entity.key] == entity.status
    endings = statuses.endings([entity.key] * 2, "failed")
    assert len(endings) == (entity.status not in FINAL_STATUSES)


@seeded
@given(
    st.lists(
        st.sampled_from(
            ["prompt", "take", "ask", "answer", "withdraw", "cancel", "end", "detach", "crash"]
        )
    )
)
def test_in_any_order_each_prompt_and_question_has_one_outcome(steps):
    state, log = State(), []

    def write(drafts):
        log.extend(draft.update for draft in drafts)
        add(state, *drafts)

    for name, step in enumerate([*steps, "cancel", "crash"]):
        phase, name = Phase.RUNNING if state.in_turn else Phase.IDLE, str(name)
        if step == "prompt":
            waits = queue.holding(state, phase, commands.Prompt(prompt(name)), "ann", "here")
            write(waits or turns.insertion(state, prompt(name), "ann"))
        elif step == "take" and state.held and not state.in_turn:
            write(turns.insertion(state, prompt(next(iter(state.held))), "ann"))
        elif step == "ask":
            write([Draft(asked(name))])
        elif step == "answer":
            write(asks.answering(state, commands.Answer(str(int(name) // 2), {}), "ann"))
        elif step == "withdraw":
            write(queue.drops(state, [str(int(name) // 2)], "withdrawn", "ann"))
        elif step == "cancel":
            write(turns.cancellation(state, "ann", False))
        elif step == "end" and state.in_turn:
            write(turns.end(state, Statuses(), {"stopReason": "end_turn"}, ()))
        elif step == "detach":
            write(turns.report(state, state.in_turn, background=IN_BACKGROUND))
        elif step == "crash":
            write(turns.recovery(state, [], FAILURE))
        write(turns.report(state, state.in_turn))

    def each(field, *some):
        return Counter(update[field] for update in log if update["sessionUpdate"] in some)

    def begun_by(step):
        return Counter(str(n) for n, taken in enumerate(steps) if taken == step)

    assert each("promptId", Fact.INSERTED, Fact.DROPPED) == begun_by("prompt")
    assert each("askId", Fact.ANSWERED) == begun_by("ask")
    ran = [*map(int, each("promptId", Fact.INSERTED))]
    assert ran == sorted(ran) and len(ran) == state.turns == sum("stopReason" in u for u in log)
    assert not state.busy
