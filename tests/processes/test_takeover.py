"""Owners that die or halt lose their sessions. Owners that are only quiet never do."""

import pytest

from tests.processes.helpers import (
    let_pass,
    paused_between_commits,
    stop_reasons,
    wait_until_held,
    writes_locked,
)
from tests.support.databases import sql
from tests.support.waiting import eventually

LEASE = 2
SHORT_LEASE = ("--lease", LEASE)


def test_a_killed_owners_turn_ends_and_held_prompts_run(sharing, db, tmp_path):
    session, owner, second, third = sharing(db, 2, 1, 2)
    effects = tmp_path / "effects"
    tool = ("tool", "Deploy", ("record", str(effects), "ran"), ("approve", "Go on?"))
    owner.start_prompt(session, tool)
    question = third.asked()
    owner.start_prompt(session, "the owner's")
    wait_until_held(db, 1)
    waiting = second.start_prompt(session, "another's")
    wait_until_held(db, 2)
    owner.kill()

    assert waiting.stop_reason() == "end_turn"
    third.wait_withdrawn(question)
    third.wait_text("heard: another's")
    assert third.view(session).texts() == ["heard: the owner's", "heard: another's"]
    assert [u["status"] for u in third.updates(kind="tool_call_update")][1:] == ["failed"]
    assert stop_reasons(db) == ["error", "end_turn", "end_turn"]
    assert effects.read_text() == "ran\n"


def test_commands_left_for_a_dead_owner_are_carried_out_but_no_call_twice(
    sharing, db, gate, tmp_path
):
    session, owner, other = sharing(db, 2, 2)
    blocked, effects = gate(), tmp_path / "effects"
    owner.start_prompt(session, ("say", "go"), ("hang",))
    other.wait_text("go")
    steps = [("record", str(effects), "ran"), ("block", str(blocked.path))]
    call = other.start("_test/run", {"sessionId": session, "steps": steps})
    blocked.wait_until_reached()
    turn = other.start_prompt(session, "posted")
    eventually(lambda: sql(db, "SELECT count(*) FROM inbox WHERE reply IS NULL") == [(2,)])
    owner.kill()
    assert turn.text() == "heard: posted"
    assert "changed hands" in call.error()["message"]
    assert effects.read_text() == "ran\n"


def test_a_dead_hosts_cancel_does_not_strike_a_later_turn(sharing, db, gate):
    session, owner, other = sharing(db, 2, 2)
    blocked = gate()
    turn = owner.start_prompt(session, ("block", str(blocked.path)), ("approve", "Still here?"))
    blocked.wait_until_reached()
    other.cancel(session)
    eventually(lambda: sql(db, "SELECT 1 FROM inbox"), "the cancel to be posted")
    other.kill()
    blocked.open()
    owner.choose(owner.asked(), "allow_once")
    assert (turn.text(), turn.stop_reason()) == ("true", "end_turn")


def test_a_paused_owner_cannot_append_after_a_takeover(sharing, db, gate, tmp_path, version):
    session, owner, other = sharing(db, version, 2, options=SHORT_LEASE)
    end, effects = gate(), tmp_path / "effects"
    tool = ("tool", "Late", ("record", str(effects), "ran"))
    turn = owner.start_prompt(session, ("count_until", str(end.path)), tool)
    other.wait_text("9 ")
    with paused_between_commits(owner.wire.process.pid, db):
        assert other.start_prompt(session, "mine now").stop_reason() == "end_turn"
        end.open()
    assert turn.stop_reason() == "error"
    assert owner.start_prompt(session, "back").stop_reason() == "end_turn"
    other.wait_text("heard: back")
    assert owner.view(session).texts() == other.view(session).texts()
    assert stop_reasons(db) == ["error", "end_turn", "end_turn"]
    assert not effects.exists()


def test_a_prompt_whose_sender_is_paused_does_not_jam_the_queue(sharing, db, gate):
    session, owner, sender = sharing(db, 2, 1, options=SHORT_LEASE)
    held = gate()
    owner.start_prompt(session, held.step)
    held.wait_until_reached()
    first = sender.start_prompt(session, "first")
    wait_until_held(db, 1)
    with paused_between_commits(sender.wire.process.pid, db):
        second = owner.start_prompt(session, "second")
        held.open()
        assert second.text() == "heard: firstheard: second"
    assert first.text() == "heard: first"


def test_a_stopped_owner_leaves_held_prompts_to_the_others(sharing, db):
    session, owner, other = sharing(db, 2, 1)
    owner.start_prompt(session, ("say", "go"), ("hang",))
    other.wait_text("go")
    waiting = other.start_prompt(session, "next")
    wait_until_held(db, 1)
    owner.wire.process.terminate()
    assert waiting.stop_reason() == "end_turn"
    assert owner.wire.wait() == 0


@pytest.mark.parametrize("hindrance", ["blocked loop", "locked database"])
def test_a_silent_turn_is_not_taken_for_a_crashed_one(sharing, db, gate, hindrance):
    session, owner, other = sharing(db, 2, 2, options=SHORT_LEASE)
    held = gate()
    step = ("block", str(held.path)) if hindrance == "blocked loop" else held.step
    turn = owner.start_prompt(session, step, ("say", "alive"))
    other.wait_update("state_update", state="running")
    if hindrance == "locked database":
        with writes_locked(db):
            let_pass(LEASE * 1.5)
    let_pass(LEASE * 1.5)
    held.open()
    assert (turn.text(), turn.stop_reason()) == ("alive", "end_turn")


def test_a_host_that_was_idle_for_a_lease_keeps_its_next_turn(sharing, db, gate):
    session, owner, other = sharing(db, 2, 2, options=SHORT_LEASE)
    other.start_prompt(other.new_session(), ("hang",))  # keeps its clock going
    for pause in (0, LEASE * 1.5):
        let_pass(pause)
        held, since = gate(), other.mark()
        turn = owner.start_prompt(session, held.step)
        other.wait_update("state_update", since, session, state="running")
        other.request("session/status", {"sessionId": session})
        held.open()
        assert turn.stop_reason() == "end_turn"


def test_hosts_that_slept_together_keep_their_turns(sharing, sqlite_db, gate):
    session, owner, other = sharing(sqlite_db, 2, 2, options=SHORT_LEASE)
    held = gate()
    turn = owner.start_prompt(session, held.step)
    other.wait_update("state_update", state="running")
    with paused_between_commits(owner.wire.process.pid, sqlite_db):
        with paused_between_commits(other.wire.process.pid, sqlite_db):
            let_pass(LEASE * 1.5)
        other.request("session/status", {"sessionId": session})
    held.open()
    assert turn.stop_reason() == "end_turn"
