"""What the host asks of one client: permissions, elicitation, files and terminals."""

import json

from tests.support.client import PERMISSION
from tests.support.databases import sql

OPTIONS = [
    {"optionId": "once", "name": "Once", "kind": "allow_once"},
    {"optionId": "always", "name": "Always", "kind": "allow_always"},
    {"optionId": "no", "name": "No", "kind": "reject_once"},
]
FORM = {"type": "object", "properties": {"name": {"type": "string"}}}


def test_a_permission_is_granted_or_denied_and_logged(spawn, db, version):
    client = spawn(db, version)
    session = client.new_session()
    for choice, approved in [("allow_once", "true"), ("reject_once", "false")]:
        turn = client.start_prompt(session, ("approve", f"Expect {approved}?"))
        question = client.asked()
        titled = question["params"]["toolCall"] if version == 1 else question["params"]
        assert titled["title"] == f"Expect {approved}?"
        client.choose(question, choice)
        assert turn.text() == approved
    decided = "decided_by IS NOT NULL AND decided_at IS NOT NULL"
    rows = sql(db, f"SELECT title, outcome FROM acp_permissions WHERE {decided} ORDER BY turn")
    assert [title for title, _ in rows] == ["Expect true?", "Expect false?"]
    assert rows[0][1] != rows[1][1]


def test_no_answer_never_approves(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    for response in [
        {"result": {"outcome": {"outcome": "cancelled"}}},
        {"result": {"outcome": {"outcome": "selected", "optionId": "never offered"}}},
        {"result": {"outcome": {"outcome": "selected"}}},
        {"result": {"outcome": {"outcome": "_maybe", "optionId": "once"}}},
        {"result": True},
        {"error": {"code": -32601, "message": "Method not found"}},
    ]:
        turn = client.start_prompt(session, ("permission", "Go?", OPTIONS))
        client.send({"id": client.asked()["id"], **response})
        assert turn.text() == "null", response


def test_the_tool_call_in_a_question_is_part_of_the_history(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    call = {"toolCallId": "rm", "title": "Remove", "kind": "delete"}
    turn = client.start_prompt(session, ("permission", "Remove it?", OPTIONS, call))
    question = client.asked()
    about = question["params"] if version == 1 else question["params"]["subject"]
    assert call.items() <= about["toolCall"].items()
    client.choose(question, "always")
    assert turn.text() == '"always"'
    assert [(c["id"], c["kind"]) for c in client.load(session).of("tool_call")] == [
        ("rm", "delete")
    ]
    assert len(client.received(PERMISSION)) == 1


def test_cancel_does_not_wait_for_an_unanswered_question(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    turn = client.start_prompt(session, ("approve", "Go?"))
    question = client.asked()
    client.cancel(session)
    assert turn.stop_reason() == "cancelled"
    client.wait_withdrawn(question)

    following = client.start_prompt(session, ("approve", "And now?"))
    next_question = client.asked()
    client.choose(question, "allow_once")
    client.choose(next_question, "reject_once")
    assert following.text() == "false"


def test_a_form_is_put_only_to_a_client_that_offers_forms(spawn, sqlite_db, version):
    plain = spawn(sqlite_db, version)
    assert plain.prompt(plain.new_session(), ("elicit", "Name?", FORM)) == "null"

    client = spawn(sqlite_db, version, capabilities={"elicitation": {"form": {}}})
    session = client.new_session()
    for answer, given in [
        ({"action": "accept", "content": {"name": "Ada"}}, {"name": "Ada"}),
        ({"action": "decline"}, None),
        ({"action": "cancel"}, None),
    ]:
        turn = client.start_prompt(session, ("elicit", "Name?", FORM))
        question = client.asked("elicitation/create")
        assert question["params"]["requestedSchema"] == FORM
        client.answer(question, answer)
        assert json.loads(turn.text()) == given
    turn = client.start_prompt(session, ("elicit", "Name?", FORM))
    client.answer(client.asked("elicitation/create"), {"action": "accept", "content": {"name": 7}})
    assert turn.text().endswith("null")
    assert "name: Give a value of the type string" in client.load(session).notices[-1]


def test_a_v1_client_serves_the_files_and_terminals_that_it_offers(spawn, sqlite_db):
    client = spawn(sqlite_db, 1, capabilities={"fs": {"readTextFile": True}, "terminal": True})
    client.handlers["fs/read_text_file"] = lambda params: {"content": f"in {params['path']}"}
    client.handlers["terminal/create"] = lambda params: {"terminalId": params["command"]}
    session = client.new_session()

    def ask(method, **params):
        return json.loads(client.prompt(session, ("request", method, params)))

    assert ask("fs/read_text_file", path="/a") == {"content": "in /a"}
    assert ask("terminal/create", command="ls") == {"terminalId": "ls"}
    assert ask("fs/write_text_file", path="/a", content="") == {"error": -32601}

    turn = client.start_prompt(session, ("request", "terminal/output", {"terminalId": "ls"}))
    refusal = {"code": -32002, "message": "No such terminal"}
    client.send({"id": client.asked("terminal/output")["id"], "error": refusal})
    assert json.loads(turn.text()) == {"error": -32002}


def test_a_v2_client_is_never_asked_for_files(spawn, sqlite_db):
    client = spawn(sqlite_db, 2, capabilities={"fs": {"readTextFile": True}})
    answer = client.prompt(client.new_session(), ("request", "fs/read_text_file", {"path": "/a"}))
    assert json.loads(answer) == {"error": -32601}
