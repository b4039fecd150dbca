"""The fold, and the dialects that must show a client the same conversation live and replayed."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_host.codec import dumps
from acp_host.conversation.events import Event, Run
from acp_host.conversation.fold import fold
from acp_host.protocol.capabilities import Client
from acp_host.protocol.dialect import Dialect
from acp_host.protocol.dialect_v1 import V1Dialect
from tests.support.updates import chunk, text, texts, tool, updates, user
from tests.support.view import View

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
logs = st.lists(updates, max_size=12)


def events(some):
    return [
        Event(n, n, None, None, None, json.loads(dumps(u)), dumps(u)) for n, u in enumerate(some, 1)
    ]


def folded(*some):
    return [entity.update for entity in fold(events(some))]


def received(frames):
    return [json.loads(line)["params"]["update"] for line in frames.splitlines()]


def sent(dialect, some):
    return received(b"".join(dialect.live(event, {}) for event in events(some)))


def v1(capabilities=None, agent_version=None):
    return V1Dialect("s", Client.read(1, {}, capabilities or {}, {}), agent_version)


def test_an_omitted_field_keeps_a_null_clears_and_a_value_replaces():
    (call,) = folded(tool(title="A", name="a", kind="read"), tool(title="B", name=None, kind=None))
    assert call == tool(title="B", name=None, kind="other")


@pytest.mark.parametrize(
    ("statuses", "last"),
    [
        (["pending", "in_progress", "completed"], "completed"),
        (["in_progress", "pending"], "in_progress"),
        (["completed", "failed"], "completed"),
        (["cancelled", None], "cancelled"),
    ],
)
def test_a_status_never_goes_back(statuses, last):
    assert folded(*(tool(status=status) for status in statuses))[0]["status"] == last


def test_the_first_event_fixes_an_items_place():
    message, call = folded(chunk("a", "m1"), tool(), chunk("b", "m1"))
    assert (message["content"], call) == ([text("ab")], tool())


@seeded
@given(logs)
def test_folding_what_was_folded_changes_nothing(log):
    once = folded(*log)
    assert folded(*once) == once


@seeded
@given(st.lists(texts, min_size=1, max_size=5))
def test_a_run_is_the_same_as_its_events(pieces):
    run = Run(1, 0, None, "m1", None, "agent_message_chunk", pieces)
    chunks = [chunk(piece, "m1") for piece in pieces]
    assert [entity.update for entity in fold([run])] == folded(*chunks)
    for dialect in (Dialect("s", Client()), v1()):
        assert received(dialect.live(run, {})) == chunks


@seeded
@given(logs)
def test_a_v2_client_shows_the_same_live_and_replayed(log):
    def shown(some):
        # An editor that is sent each status must itself refuse those that go back.
        entries = [entry | {"status": None, "_meta": None} for entry in View(2, some).entries]
        return [{name: value for name, value in entry.items() if value} for entry in entries]

    dialect = Dialect("s", Client())
    replay = received(b"".join(map(dialect.replay, fold(events(log)))))
    assert shown(replay) == shown(sent(dialect, log))


@seeded
@given(logs)
def test_a_v1_client_is_told_of_each_call_once_and_sent_only_v1(log):
    kinds = [(update["sessionUpdate"], update.get("toolCallId")) for update in sent(v1(), log)]
    for call_id in {call_id for _, call_id in kinds if call_id}:
        first, *later = (kind for kind, each in kinds if each == call_id)
        assert first == "tool_call" and set(later) <= {"tool_call_update"}
    chunks = {f"{name}_chunk" for name in ("user_message", "agent_message", "agent_thought")}
    others = {"tool_call", "tool_call_update", "plan", "usage_update", "session_info_update"}
    assert {kind for kind, _ in kinds} <= chunks | others


@pytest.mark.parametrize(("whole", "added"), [("abcd", ["cd"]), ("ab", []), ("xy", ["\n\n", "xy"])])
def test_v1_gets_only_what_a_whole_message_adds(whole, added):
    got = sent(v1(), [chunk("ab", "m1", "user_message_chunk"), user(whole, "m1")])
    assert [update["content"]["text"] for update in got] == ["ab", *added]


@pytest.mark.parametrize(("agent_version", "passes"), [(None, False), (2, False), (1, True)])
def test_only_a_v1_agent_may_send_a_v1_client_unknown_updates(agent_version, passes):
    unknown = {"sessionUpdate": "future"}
    assert sent(v1(agent_version=agent_version), [unknown]) == [unknown] * passes
