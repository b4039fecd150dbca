"""Several v1 and v2 clients on one session of one host."""

import json

import pytest

from tests.support.client import PERMISSION, counted
from tests.support.databases import sql
from tests.support.waiting import eventually

FILES = {"fs": {"readTextFile": True}}
READ = ("request", "fs/read_text_file", {"path": "/a"})


@pytest.fixture
def host(shared_host, sqlite_db):
    return shared_host(sqlite_db)


def share(*clients):
    """A new session, with all of these clients attached."""
    session = clients[0].new_session()
    for client in clients[1:]:
        client.load(session)
    return session


def test_everyone_sees_one_order_and_a_v1_sender_gets_no_echo(shared_host, db):
    host = shared_host(db)
    old, other_old, new, other_new = clients = [host.join(version) for version in (1, 1, 2, 2)]
    session = share(*clients)
    turns = [
        client.start_prompt(session, f"{name}{number}")
        for number in range(5)
        for name, client in zip("abcd", clients, strict=True)
    ]
    assert [turn.stop_reason() for turn in turns] == ["end_turn"] * 20
    new.prompt(session, "last")
    for client in clients:
        client.wait_text("heard: last")

    history = host.join(1).load(session).messages
    assert len(history) == len(set(history)) == 42
    assert history[1::2] == [("agent", f"heard: {text}") for _, text in history[::2]]
    assert new.view(session).messages == other_new.view(session).messages == history
    for client, name in [(old, "a"), (other_old, "b")]:
        own = [("user", f"{name}{number}") for number in range(5)]
        assert client.view(session).messages == [each for each in history if each not in own]
        assert client.load(session).messages == history


def test_clients_that_join_mid_stream_get_no_gap_and_no_repeat(shared_host, db, gate):
    host = shared_host(db)
    author, held = host.join(), gate()
    session = author.new_session()
    turn = author.start_prompt(session, ("count_until", str(held.path)))
    author.wait_update("agent_message_chunk")
    joiners = [host.join(version) for version in (1, 2, 1, 2)]
    for client in joiners:
        assert client.load(session).texts()[0].startswith("0 ")
    held.open()

    text = turn.text()
    assert text == counted(0, len(text.split()))
    author.prompt(session, "last")
    for client in joiners:
        client.wait_text("heard: last")
        assert client.view(session).texts() == [text, "heard: last"]


def test_any_client_cancels_the_turn_and_everyones_held_prompts(host, version):
    author, waiting, canceller = host.join(version), host.join(2), host.join(1)
    session = share(author, waiting, canceller)
    running = author.start_prompt(session, ("say", "started"), ("hang",))
    canceller.wait_text("started")
    held = waiting.start_prompt(session, "held")
    waiting.sync()
    canceller.cancel(session)
    assert running.stop_reason() == "cancelled"
    assert held.error()["code"] == -32800
    waiting.wait_update("state_update", stopReason="cancelled")


def test_a_client_that_is_not_attached_cannot_cancel(host, gate):
    author, outsider, held = host.join(), host.join(), gate()
    session = author.new_session()
    turn = author.start_prompt(session, held.step)
    held.wait_until_reached()
    outsider.cancel(session)
    outsider.sync()
    held.open()
    assert turn.stop_reason() == "end_turn"
    assert outsider.updates() == []


def test_config_and_title_changes_reach_every_client(host):
    old, new = host.join(1), host.join(2)
    session = share(old, new)
    new.configure(session, "mode", "code")
    old.wait_update("current_mode_update", currentModeId="code")
    old.request("session/set_title", {"sessionId": session, "title": "Ours"})
    new.wait_update("session_info_update", title="Ours")


def test_the_first_valid_answer_wins_and_the_rest_are_withdrawn(host, version):
    author, dismisser, leaver, decider = clients = [host.join(v) for v in (version, 1, 2, version)]
    turn = author.start_prompt(share(*clients), ("approve", "Go?"))
    questions = {client: client.asked() for client in clients}
    dismisser.choose(questions[dismisser], None)
    dismisser.sync()
    leaver.close()
    decider.choose(questions[decider], "allow_once")
    author.wait_withdrawn(questions[author])
    author.choose(questions[author], "reject_once")
    assert turn.text() == "true"
    assert decider.received("$/cancel_request") == []


def test_a_question_that_everyone_dismisses_is_denied(host):
    clients = [host.join(1), host.join(2)]
    turn = clients[1].start_prompt(share(*clients), ("approve", "Go?"))
    for client in clients:
        client.choose(client.asked(), None)
    assert turn.text() == "false"


def test_a_question_is_asked_again_after_a_reconnect(shared_host, db, version):
    host = shared_host(db)
    client = host.join(version)
    session = client.new_session()
    client.start_prompt(session, ("say", "may I? "), ("approve", "Go?"))
    first = client.asked()
    client.close()

    client = host.join(version)
    view = client.load(session)
    again = client.asked()
    assert again["params"] == first["params"]
    assert client.view(session, until=client.frames.index(again)).texts() == ["may I? "]
    if version == 2:
        assert view.latest["state_update"]["state"] == "requires_action"
    client.choose(again, "allow_once")
    client.wait_text("true")
    assert client.prompt(session, "later").endswith("heard: later")
    assert len(client.received(PERMISSION)) == 1


def test_a_form_goes_to_whoever_can_fill_it_in(host):
    author, helper = host.join(2), host.join(1, {"elicitation": {"form": {}}})
    form = {"type": "object", "properties": {}}
    turn = author.start_prompt(share(author, helper), ("elicit", "Ready?", form))
    helper.answer(helper.asked("elicitation/create"), {"action": "accept", "content": {"a": 1}})
    assert json.loads(turn.text()) == {"a": 1}


def test_files_come_from_the_prompts_author_or_else_from_another_client(host):
    first, second, without = host.join(1, FILES), host.join(1, FILES), host.join(2)
    first.handlers["fs/read_text_file"] = lambda _: {"content": "first"}
    second.handlers["fs/read_text_file"] = lambda _: {"content": "second"}
    session = share(first, second, without)
    for author, source in [(second, "second"), (first, "first")]:
        assert json.loads(author.prompt(session, READ)) == {"content": source}
        for client in (first, second, without):
            client.wait_text(source)
    first.request("session/close", {"sessionId": session})
    assert json.loads(without.prompt(session, READ)) == {"content": "second"}


def test_a_file_request_fails_when_its_client_vanishes(host):
    author, server = host.join(2), host.join(1, FILES)
    turn = author.start_prompt(share(author, server), READ)
    server.asked("fs/read_text_file")
    server.close()
    assert "error" in json.loads(turn.text())


def test_one_clients_close_leaves_the_work_and_the_others_alone(host, version, gate):
    leaver, stayer, held = host.join(version), host.join(2), gate()
    session = share(leaver, stayer)
    running = leaver.start_prompt(session, held.step, ("say", "finished"))
    held.wait_until_reached()
    leavers_prompt = leaver.start_prompt(session, "dropped")
    stayers_prompt = stayer.start_prompt(session, "kept")
    closing = leaver.start("session/close", {"sessionId": session})
    assert closing.result() == {}
    assert leavers_prompt.was_dropped()

    held.open()
    stayers_prompt.end()
    assert stayer.view(session).texts() == ["finished", "heard: kept"]
    assert "result" in running.response()
    leaver.sync()
    assert leaver.updates(session, closing.position()) == []


def test_delete_ends_the_session_for_everyone(host, version):
    author, deleter = host.join(version), host.join(2)
    session = author.new_session()
    running = author.start_prompt(session, ("approve", "Go?"))
    question = author.asked()
    assert deleter.request("session/delete", {"sessionId": session}) == {}
    assert running.stop_reason() == "cancelled"
    author.wait_withdrawn(question)
    assert author.start_prompt(session, "late").error()["code"] == -32002
    assert author.list_sessions() == []


def test_work_and_held_prompts_go_on_when_their_client_vanishes(shared_host, db, version, gate):
    host = shared_host(db)
    client, held = host.join(version), gate()
    session = client.new_session()
    client.start_prompt(session, ("say", "before "), held.step, ("say", "after"))
    client.start_prompt(session, "held")
    client.wait_text("before")
    client.sync()
    client.close()
    held.open()
    eventually(lambda: sql(db, "SELECT stop_reason FROM acp_turns") == [("end_turn",)] * 2)
    assert host.join(version).load(session).texts() == ["before after", "heard: held"]


def test_a_turn_that_nobody_attends_is_cancelled(shared_host, sqlite_db, tmp_path):
    lifecycle = tmp_path / "lifecycle"
    host = shared_host(sqlite_db, wait=0.2, env={"SCRIPTED_LIFECYCLE": str(lifecycle)})
    client = host.join()
    session = client.new_session()
    client.start_prompt(session, ("approve", "Go?"))
    client.asked()
    client.close()
    eventually(lambda: sql(sqlite_db, "SELECT stop_reason FROM acp_turns") == [("cancelled",)])
    eventually(lambda: lifecycle.read_text().split() == ["open", "close"])

    client = host.join()
    assert "true" not in client.load(session).texts()
    assert client.prompt(session, "back") == "heard: back"
    assert client.received(PERMISSION) == []


def test_whoever_comes_back_is_told_why_work_stopped_and_what_was_dropped(shared_host, sqlite_db):
    host = shared_host(sqlite_db, unattended=0.2)
    client = host.join()
    session = client.new_session()
    client.start_prompt(session, ("hang",)).result()
    client.start_prompt(session, "my follow-up " * 50)
    eventually(lambda: sql(sqlite_db, "SELECT 1 FROM acp_events WHERE kind = '_host/prompt_held'"))
    client.close()
    eventually(lambda: sql(sqlite_db, "SELECT stop_reason FROM acp_turns") == [("cancelled",)])
    why, dropped = host.join(1).load(session).notices
    assert "No client was attached for 0.2 seconds" in why and "--unattended" in why
    assert "my follow-up " * 50 in dropped


def test_a_stalled_client_delays_nobody_and_later_misses_nothing(shared_host, db, version):
    host = shared_host(db)
    author, stalled = host.join(), host.join(version)
    session = share(author, stalled)
    stalled.stop_reading()
    own = stalled.start_prompt(session, ("count", 0, 6000, 4000), ("tool", "build"))
    author.wait_update("state_update", stopReason="end_turn")
    assert author.prompt(session, "next") == "heard: next"
    assert len(stalled.frames) < 20

    stalled.start_reading()
    assert own.stop_reason() == "end_turn"
    assert own.text() == counted(0, 6000, 4000)
    stalled.wait_for(lambda frame: "heard: next" in str(frame), own.end())
    assert stalled.view(session).of("agent") == author.view(session).of("agent")


def test_a_client_that_stays_stalled_is_disconnected(shared_host, sqlite_db, capfd):
    host = shared_host(sqlite_db, stall_timeout=0.1)
    author, stalled = host.join(), host.join()
    session = share(author, stalled)
    stalled.stop_reading()
    author.prompt(session, ("repeat", 100, ("say", "x" * 20_000), ("flush",)))
    eventually(lambda: "stopped reading" in capfd.readouterr().err)
    stalled.start_reading()
    stalled.wait_ended()
    assert author.prompt(session, "next") == "heard: next"
