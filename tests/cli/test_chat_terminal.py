import re

import pytest

from tests.cli.programs import ALT_ENTER, CTRL_C, CTRL_D, LEFT, UP, script

READY = "/help · Ctrl-D leaves"


@pytest.fixture
def open_chat(start, sqlite_db):
    def open_chat(*args):
        chat = start("chat", "--db", sqlite_db, *args, tty=True)
        chat.expect(READY)
        chat.session = re.search(r"sess_\w+", chat.text)[0]
        return chat

    return open_chat


def test_editing_streaming_cancelling_and_leaving(open_chat, version, gate):
    chat, held = open_chat("--max-protocol", version), gate()
    chat.send(f"helo{LEFT}l")
    chat.expect("> hello\n\n  heard: hello\n")
    chat.send(f"{UP}{ALT_ENTER}again")
    chat.expect("> hello\n> again\n\n  heard: hello\n  again\n")

    chat.send(script(["count", 0, 3], held.step, ["count", 3, 5], ["hang"]))
    chat.expect("  0 1 2\n")
    chat.type("a draft")
    held.open()
    chat.expect("  0 1 2 3 4\n\n> a draft\n")
    chat.type(CTRL_C)
    chat.expect(f"Cancelled\n\n> a draft\n  {READY}")
    chat.send("")
    chat.expect(f"heard: a draft\n\n>\n  {READY}")

    chat.type(CTRL_C)
    chat.expect("again to leave")
    chat.type(CTRL_C)
    assert chat.wait() == 0
    assert f"chat --session {chat.session}" in chat.text.replace("\n", "")


def test_a_draft_is_never_taken_for_an_answer(open_chat, version, gate):
    chat, held = open_chat("--max-protocol", version), gate()
    chat.send(script(held.step, ["approve", "Go?"]))
    chat.type("y")
    chat.expect("\n> y\n")
    held.open()
    chat.expect("? Go?\n│ [1/y] Allow\n│ [2/n] Reject\n└ >\n")
    chat.type("\rmaybe\rn\r")
    chat.expect("└ Reject\n\n  false\n\n> y\n")


def test_a_form_asks_again_after_a_bad_value(open_chat):
    chat = open_chat()
    schema = {"type": "object", "properties": {"age": {"type": "integer", "minimum": 1}}}
    chat.send(script(["elicit", "Tell me", schema]))
    chat.expect("age (Enter to skip)")
    chat.type("old\r0\r36\r")
    chat.expect('│ Type a whole number.\n│ Give at least 1.\n│ age: 36\n└ Sent\n\n  {"age": 36}')


def test_another_client_prompts_and_answers(open_chat, spawn, sqlite_db, version):
    chat, editor = open_chat("--max-protocol", version), spawn(sqlite_db)
    editor.resume(chat.session)
    editor.prompt(chat.session, "from the editor")
    chat.expect("From another client:\n> from the editor\n\n  heard: from the editor")
    editor.start_prompt(chat.session, ("approve", "Go?"))
    chat.expect("[1/y] Allow")
    editor.choose(editor.asked(), "allow_once")
    chat.expect("? Go?\n└ Withdrawn: answered elsewhere, or no longer needed\n\n  true\n")
    chat.send("mine")
    chat.expect("> mine\n\n  heard: mine")
    assert chat.text.count("From another client") == 2


def test_a_question_shows_all_that_it_would_allow(open_chat):
    chat = open_chat()
    command = "\n".join(f"step{number}" for number in range(30))
    call = {"toolCallId": "c", "title": "Run", "rawInput": {"command": command}}
    options = [{"optionId": "ok", "name": "Allow", "kind": "allow_once"}]
    chat.send(script(["permission", "Run it?", options, call]))
    chat.expect("│ step28\n│ step29\n\n? Run it?")
    chat.expect("Ctrl-D dismisses")
    chat.type(CTRL_D)
    chat.expect("└ Not answered\n\n  null")


def test_stored_text_cannot_drive_the_terminal(open_chat):
    chat = open_chat()
    chat.send(script(["say", "\x1b]0;owned\x07\x9b2J\u202e[red]end"]))
    chat.expect(r"  \x1b]0;owned\x07\x9b2J\u202e[red]end")
    assert chat.screen.title == ""


def test_a_turn_goes_on_in_the_background_host(open_chat, start, sqlite_db, gate, monkeypatch):
    monkeypatch.delenv("ACP_HOST_IN_PROCESS")
    chat, held = open_chat("--idle", 0.5), gate()
    chat.send(script(["count", 0, 2], held.step, ["count", 2, 4]))
    chat.expect("  0 1\n")
    chat.type(CTRL_D)
    assert chat.wait() == 0
    assert "The turn goes on" in chat.text

    again = start("chat", "--db", sqlite_db, "--idle", 0.5, "--continue", tty=True)
    again.expect("Working")
    held.open()
    again.expect(f"  0 1 2 3\n\n>\n  {READY}")
    again.send("/quit")
    assert again.wait() == 0


def test_steering_the_queue_and_rewinding(open_chat, version, spawn, sqlite_db):
    chat, other = open_chat("--max-protocol", version), spawn(sqlite_db, env={"LOGNAME": "bob"})
    other.load(chat.session)
    chat.send(script(["steerable"], ["say", "Begun"], ["steered"]))
    chat.expect("  Begun")
    chat.send("never mind")
    chat.expect("1. waiting: never mind")
    theirs = other.start_prompt(chat.session, "from afar")
    chat.expect("2. waiting from bob: from afar")
    chat.send("/withdraw 2")
    chat.expect("Only bob can")
    chat.send("/withdraw")
    chat.expect("Withdrawn: never mind")
    chat.send("/steer left")
    chat.expect("steered: left")
    theirs.end()
    chat.expect(f"heard: from afar\n\n>\n  {READY}")
    chat.send("/rewind")
    chat.expect("> from afar\n  /help")
    chat.send(", edited")
    chat.expect("heard: from afar, edited")
    assert other.load(chat.session).texts("user")[1:] == ["left", "from afar, edited"]
