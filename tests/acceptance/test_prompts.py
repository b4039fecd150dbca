"""A prompt's life: insertion, states, the queue, cancelling, failing and retrying."""

import json

import pytest

from tests.support.client import text_block
from tests.support.databases import sql
from tests.support.waiting import eventually

IMAGE = {"type": "image", "data": "aGk=", "mimeType": "image/png"}
FILE = {"type": "resource", "resource": {"uri": "file:///a.py", "text": "print(1)"}}
LINK = {"type": "resource_link", "uri": "file:///b.py", "name": "b.py"}


def states(client, session):
    """The session's states, without repeats or the idle one that it starts in."""
    seen = ["idle"]
    for update in client.updates(session, kind="state_update"):
        if update["state"] != seen[-1]:
            seen.append(update["state"])
    return seen[1:]


def test_v2_answers_at_insertion_and_reports_each_state(spawn, sqlite_db):
    client = spawn(sqlite_db)
    session = client.new_session()
    turn = client.start_prompt(session, ("approve", "Go?"))
    message_id = turn.result()["messageId"]
    client.wait_update("state_update", state="requires_action")
    client.choose(client.asked(), "allow_once")

    assert turn.text() == "true"
    assert states(client, session) == ["running", "requires_action", "running", "idle"]
    assert [entry["id"] for entry in client.view(session).of("user")] == [message_id]
    kinds = [update["sessionUpdate"] for update in client.updates(session)]
    before_answer = client.updates(session)[: kinds.index("agent_message_chunk")]
    assert [u["state"] for u in before_answer if "state" in u][-1] == "running"


def test_identical_prompts_get_distinct_ids(spawn, sqlite_db):
    client = spawn(sqlite_db)
    session = client.new_session()
    assert len({client.start_prompt(session, "same").result()["messageId"] for _ in "abc"}) == 3


def test_every_stop_reason_reaches_the_client(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    for reason in ("end_turn", "max_tokens", "max_turn_requests", "refusal", "cancelled"):
        assert client.start_prompt(session, ("stop", reason)).stop_reason() == reason
    custom = client.start_prompt(session, ("stop", "_paused")).stop_reason()
    assert custom == ("_paused" if version == 2 else "end_turn")
    assert client.start_prompt(session, ("stop", "not a reason")).stop_reason() == "error"


def test_images_and_embedded_context_reach_the_backend_and_the_replay(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    sent = [IMAGE, FILE, LINK | {"_meta": {"kept": True}}]
    assert json.loads(client.prompt(session, ("report", "blocks"), *sent))[1:] == sent
    assert client.load(session).of("user")[0]["content"][1:] == sent


def test_unusable_content_is_refused_before_insertion(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    for prompt in [
        [],
        "text",
        [{"type": "text"}],
        [text_block("fine"), {"type": "hologram"}],
        [{"type": "audio", "data": "aGk=", "mimeType": "audio/wav"}],
    ]:
        assert client.refused("session/prompt", {"sessionId": session, "prompt": prompt}) == -32602
    assert client.load(session).entries == []


def test_an_exception_ends_its_turn_and_harms_nothing_else(spawn, sqlite_db, version, gate):
    client = spawn(sqlite_db, version)
    session, other, held = client.new_session(), client.new_session(), gate()
    bystander = client.start_prompt(other, held.step, ("say", "unharmed"))
    left_open = {"sessionUpdate": "tool_call_update", "toolCallId": "t", "status": "in_progress"}
    failing = client.start_prompt(session, ("emit", left_open), ("tool", "x", ("fail", "boom")))
    following = client.start_prompt(session, "next")

    assert failing.stop_reason() == "error"
    error = failing.outcome()["error"]
    assert error["code"] == -32603
    assert "boom" in error["message"]
    calls = client.view(session, until=failing.end()).of("tool_call")
    assert [call["status"] for call in calls] == ["failed", "failed"]
    assert following.text() == "heard: next"
    held.open()
    assert bystander.text() == "unharmed"


def test_a_backend_chooses_its_error_code(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    turn = client.start_prompt(client.new_session(), ("fail", "Sign in first", -32000))
    assert turn.outcome()["error"] == {"code": -32000, "message": "Sign in first"}


def test_a_malformed_update_fails_only_its_turn(spawn, sqlite_db):
    client = spawn(sqlite_db)
    session = client.new_session()
    for update in [
        {},
        "text",
        {"sessionUpdate": 5},
        {"sessionUpdate": "tool_call_update"},
        {"sessionUpdate": "_host/deleted"},
    ]:
        assert client.prompt(session, ("say", "kept"), ("emit", update), expect="error") == "kept"
    assert client.prompt(session, ("say", 5), expect="error") == ""
    assert client.load(session).texts() == ["kept"] * 5


def test_prompts_sent_during_a_turn_run_in_order(spawn, db, version, gate):
    client = spawn(db, version)
    session, held = client.new_session(), gate()
    turns = [client.start_prompt(session, held.step, ("say", "first"))]
    turns += [client.start_prompt(session, text) for text in "abc"]
    held.wait_until_reached()
    client.sync()
    assert not any(turn.done for turn in turns[1:])
    assert len(client.view(session).of("user")) == (1 if version == 2 else 0)

    held.open()
    assert [turn.stop_reason() for turn in turns] == ["end_turn"] * 4
    answers = ["first", "heard: a", "heard: b", "heard: c"]
    for number, turn in enumerate(turns, 1):
        assert client.view(session, until=turn.end()).texts() == answers[:number]
    assert states(client, session) == (["running", "idle"] * 4 if version == 2 else [])


def test_cancel_stops_the_turn_and_drops_earlier_prompts_only(spawn, db, version):
    client = spawn(db, version)
    session = client.new_session()
    work = [["tool", "build", ["say", "started"], ["hang"]]]
    running = client.start_prompt(session, ("finally_", work, [["say", "tidied"]]))
    client.wait_text("started")
    dropped = [client.start_prompt(session, text) for text in "ab"]
    client.cancel(session)
    later = client.start_prompt(session, "later")

    assert running.stop_reason() == "cancelled"
    assert running.text() == "startedtidied"
    [call] = client.view(session, until=running.end()).of("tool_call")
    assert call["status"] == ("cancelled" if version == 2 else "failed")
    assert all(prompt.was_dropped() for prompt in dropped)
    assert later.stop_reason() == "end_turn"
    assert client.view(session, running.end()).texts() == ["heard: later"]
    assert client.load(session).texts("user")[1:] == ["later"]


def test_cancel_right_behind_its_prompt_is_not_lost(spawn, db, version):
    client = spawn(db, version)
    session = client.new_session()
    for _ in range(10):
        turn = client.start_prompt(session, ("hang",))
        client.cancel(session)
        assert turn.was_dropped() or turn.stop_reason() == "cancelled"
    assert client.prompt(session, "next") == "heard: next"


def test_a_backend_that_ignores_cancel_is_cut_off(spawn, sqlite_db, version, gate):
    client = spawn(sqlite_db, version)
    session, stubborn, has_spoken = client.new_session(), gate(), gate()
    late = [stubborn.stubborn_step, ("say", "too late")]
    running = client.start_prompt(
        session, ("finally_", late, [("record", str(has_spoken.path), "")])
    )
    dropped = [client.start_prompt(session, text) for text in "ab"]
    stubborn.wait_until_reached()
    client.cancel(session)

    assert running.stop_reason() == "cancelled"
    assert all(prompt.was_dropped() for prompt in dropped)
    following = client.start_prompt(session, ("say", "next"), has_spoken.step)
    client.wait_text("next")
    stubborn.open()
    assert following.text() == "next"
    assert client.load(session).texts() == ["next"]


def test_an_exception_while_cancelling_still_counts_as_cancelled(spawn, sqlite_db, version, gate):
    client = spawn(sqlite_db, version)
    session, held = client.new_session(), gate()
    turn = client.start_prompt(session, ("finally_", [held.step], [["fail", "aborted"]]))
    held.wait_until_reached()
    client.cancel(session)
    assert turn.stop_reason() == "cancelled"


def test_a_backend_that_never_pauses_can_be_cancelled(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    turn = client.start_prompt(session, ("count", 0, 10**12))
    client.wait_update("agent_message_chunk")
    client.cancel(session)
    assert turn.stop_reason() == "cancelled"
    client.sync()
    assert client.updates(session, turn.end(), kind="agent_message_chunk") == []


def test_cancelling_an_idle_session_does_not_affect_the_next_prompt(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    client.cancel(session)
    assert client.prompt(session, "hello") == "heard: hello"


def test_cancel_request_withdraws_one_held_prompt(spawn, sqlite_db, version, gate):
    client = spawn(sqlite_db, version)
    session, held = client.new_session(), gate()
    client.start_prompt(session, held.step, ("say", "first"))
    withdrawn, kept = (client.start_prompt(session, text) for text in "ab")
    withdrawn.cancel()
    assert withdrawn.error()["code"] == -32800
    held.open()
    kept.end()
    assert client.view(session).texts() == ["first", "heard: b"]


def test_cancel_request_never_fails_an_inserted_prompt(spawn, sqlite_db):
    client = spawn(sqlite_db)
    session = client.new_session()
    inserted = []
    for number in range(30):
        turn = client.start_prompt(session, f"race {number}")
        if number % 2:
            client.sync()
        turn.cancel()
        if not turn.was_dropped():
            assert turn.stop_reason() == "end_turn"
            inserted.append(f"race {number}")
    assert client.load(session).texts("user") == inserted


def test_an_idempotency_key_inserts_once_even_across_a_restart(spawn, db):
    client = spawn(db)
    session, other = client.new_session(), client.new_session()
    first = client.start_prompt(session, "once", idempotencyKey="Key-1")
    first.end()
    assert client.start_prompt(session, "once", idempotencyKey="Key-1").result() == first.result()
    client.prompt(session, "other case", idempotencyKey="key-1")
    client.prompt(other, "other session", idempotencyKey="Key-1")
    client.kill()

    second = spawn(db)
    second.resume(session)
    assert second.start_prompt(session, "once", idempotencyKey="Key-1").result() == first.result()
    changed = second.start_prompt(session, "changed", idempotencyKey="Key-1").response()
    assert changed.get("result") == first.result() or changed["error"]["code"] == -32602
    for _ in range(2):
        second.prompt(session, "no key", idempotencyKey=None)
    assert second.load(session).texts("user") == ["once", "other case", "no key", "no key"]
    second.list_sessions()
    assert "Key-1" not in json.dumps(client.frames + second.frames)


def test_a_key_is_a_string_of_1_to_255_characters(spawn, db):
    client = spawn(db)
    session = client.new_session()
    for key in ("", "k" * 256, 5, ["k"]):
        assert client.start_prompt(session, "x", idempotencyKey=key).error()["code"] == -32602
    for key in ("😀" * 255, "nul\0"):
        calls = [client.start_prompt(session, "x", idempotencyKey=key) for _ in range(2)]
        assert calls[0].result() == calls[1].result()
    assert client.load(session).texts("user") == ["x", "x"]


@pytest.mark.parametrize("withdraw", [False, True], ids=["inserted", "withdrawn"])
def test_retries_of_a_held_prompt_share_its_outcome(spawn, sqlite_db, gate, withdraw):
    client = spawn(sqlite_db)
    session, held = client.new_session(), gate()
    client.start_prompt(session, held.step)
    first, retry = (client.start_prompt(session, "x", idempotencyKey="k") for _ in range(2))
    if withdraw:
        retry.cancel()
        assert first.error()["code"] == retry.error()["code"] == -32800
        first = retry = client.start_prompt(session, "x", idempotencyKey="k")
    held.open()
    assert first.result() == retry.result()
    first.end()
    assert client.view(session).texts() == ["heard: x"]


def test_the_log_records_what_became_of_each_prompt(spawn, db, gate):
    client = spawn(db)
    session, held = client.new_session(), gate()
    running = client.start_prompt(session, held.step)
    client.start_prompt(session, "never runs")
    held.wait_until_reached()
    eventually(lambda: "never runs" in repr(sql(db, "SELECT * FROM acp_events")))
    client.cancel(session)
    running.end()
    client.configure(session, "mode", "code")
    client.request("session/close", {"sessionId": session})
    client.request("session/delete", {"sessionId": session})

    numbers, kinds = zip(*sql(db, "SELECT seq, kind FROM acp_events ORDER BY seq"), strict=True)
    assert numbers == tuple(range(1, len(numbers) + 1))
    facts = ("prompt_held", "prompt_inserted", "prompt_dropped", "closed", "deleted")
    assert {"config_option_update", *(f"_host/{fact}" for fact in facts)} <= set(kinds)
    assert sql(db, "SELECT stop_reason FROM acp_turns") == [("cancelled",)]
