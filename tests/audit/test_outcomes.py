"""Every reader says what happened to a tool call or a turn, and no more than the log supports."""

import json

import pytest

from acp_host.conversation.events import HOST_CRASHED, Fact
from acp_host.conversation.fold import encode_output
from acp_host.render import markdown
from acp_host.viewer import export
from tests.audit.readers import document, shown, statuses
from tests.support import logs
from tests.support.client import emit
from tests.support.databases import sql
from tests.support.logs import Log
from tests.support.waiting import eventually

CHOICES = ("allow_once", "allow_always", "reject_once", "reject_always")
OPTIONS = [{"optionId": kind, "name": kind, "kind": kind} for kind in CHOICES]
DECISIONS = "SELECT permission, decided_by IS NOT NULL, mode FROM acp_tool_calls ORDER BY seq"


def call(id, kind="tool_call_update", **fields):
    return emit(kind, toolCallId=id, **fields)


def run(id, command, *steps, status="completed"):
    begun = call(id, "tool_call", title=command, name="Bash", rawInput={"command": command})
    return [begun, *steps, call(id, status=status)]


def ask(id):
    return "permission", "May I?", OPTIONS, {"toolCallId": id}


def about(call_id):
    return {"type": "tool_call", "toolCall": {"toolCallId": call_id}}


def replayed(client, session):
    return [each["status"] for each in client.load(session).of("tool_call")]


def test_a_refused_call_is_never_completed(db, spawn, version):
    client = spawn(db, version)
    session = client.new_session()
    turn = client.start_prompt(
        session, ("guarded", "Edit"), *run("a", "rm x", ask("a")), ("guarded", "Yes")
    )
    for choice in ("reject_once", "reject_once", "allow_once"):
        client.choose(client.asked(), choice)
    turn.end()
    live = [each["status"] for each in client.view(session).of("tool_call")]
    expected = ["failed", "failed", "completed"]
    assert live == replayed(spawn(db, version), session) == statuses(db, session) == expected
    assert sql(db, DECISIONS) == [("reject_once", True, None)] * 2 + [("allow_once", True, None)]
    assert "Reported as: `completed`" in document(markdown, db, session)
    assert logs.problems(db) == []


def test_an_older_log_gets_the_same_readings(db, spawn):
    log = Log("s", cwd=spawn(db).cwd)
    log.prompt("go")
    refused = log.start_tool("Edit", "edit")
    log.answer(log.ask("Edit?", subject=about(refused)), "reject", "ann", 5)
    log.finish_tool(refused)
    log.end()
    unreported = log.start_tool("A subagent's command")
    log.answer(log.ask("Run?", subject=about(unreported)), "allow", "ann")
    log.finish_tool(unreported, 60, "cancelled")
    log.prompt("again")
    cut = log.start_tool("Build", status="in_progress")
    log.say("Three seconds", 3)
    log.finish_tool(cut, 420, "failed")
    log.end("error", error={"code": -32603, "message": HOST_CRASHED})
    log.save(db)
    assert statuses(db, "s") == ["failed", "unknown", "interrupted"]
    assert replayed(spawn(db), "s")[0] == "failed"
    assert sql(db, "SELECT duration_ms FROM acp_tool_calls WHERE turn = 2") == [(3000,)]
    assert sql(db, "SELECT duration_ms FROM acp_turns WHERE interrupted") == [(3000,)]
    assert "Tools <b>3.0 s</b>" in document(export, db, "s")
    assert logs.problems(db) == []


def test_a_call_that_nobody_was_asked_about_says_why(db, spawn, cli):
    client = spawn(db)
    session = client.new_session()
    turn = client.start_prompt(session, *run("a", "npm test", ask("a")))
    client.choose(client.asked(), "allow_always")
    turn.end()
    client.kill()
    client = spawn(db)
    client.load(session)
    client.prompt(session, *run("b", "npm test -- x"), *run("c", "ls"))
    client.configure(session, "mode", "code")
    client.prompt(session, *run("d", "rm -rf build"))
    assert sql(db, DECISIONS) == [
        ("allow_always", True, None),
        ("earlier_allow_always", True, "ask"),
        ("mode", False, "ask"),
        ("mode", True, "code"),
    ]
    text = cli("show", session, "--db", db).stdout
    assert "Mode set to code by" in text and "Not asked in mode code, which was set by" in text
    assert logs.problems(db) == []


def test_a_reused_id_is_another_call_also_after_a_restart(db, spawn):
    client = spawn(db)
    session = client.new_session()
    client.prompt(session, *run("call_0", "first"), *run("call_0", "second", status="failed"))
    client.kill()
    client = spawn(db)
    client.load(session)
    turn = client.start_prompt(session, *run("call_0", "third", ask("call_0")))
    client.choose(client.asked(), "allow_once")
    turn.end()
    assert sql(db, "SELECT tool_call_id, command, status FROM acp_tool_calls ORDER BY seq") == [
        ("call_0", "first", "completed"),
        ("call_0~2", "second", "failed"),
        ("call_0~3", "third", "completed"),
    ]
    assert sql(db, "SELECT tool_call_id FROM acp_permissions") == [("call_0~3",)]


def test_the_host_gives_no_outcome_to_a_call_that_was_left_open(db, spawn):
    client = spawn(db)
    session = client.new_session()
    client.prompt(session, call("left", title="Left", status="in_progress"))
    failing = client.start_prompt(session, call("cut", title="Cut"), ("fail", "No", -32000))
    assert failing.stop_reason() == "error"
    client.request("session/close", {"sessionId": session})
    assert statuses(db, session) == ["unknown", "interrupted"]
    assert replayed(client, session) == ["in_progress", "failed"]
    client.prompt(session, call("left", status="completed"))
    assert statuses(db, session) == ["completed", "interrupted"]
    assert logs.problems(db) == []


@pytest.fixture
def crashed(db, spawn):
    client = spawn(db)
    session = client.new_session()
    client.start_prompt(session, call("a", title="Build", status="in_progress"), ask("a"))
    client.asked()
    client.start_prompt(session, "held")
    client.request("session/set_title", {"sessionId": session, "title": "Cut"})
    assert sql(db, "SELECT state FROM acp_sessions") == [("waiting",)]
    client.kill()
    return session


def check_interrupted(db, cli, session):
    def listed():
        return json.loads(cli("list", "--state", "interrupted", "--json", "--db", db).stdout)

    assert [row["session_id"] for row in eventually(listed)] == [session]
    assert statuses(db, session) == ["interrupted"]
    *_, question, ending = shown(db, session)["items"]
    assert (question["outcome"], ending["interrupted"]) == ("cancelled", True)
    assert sql(db, "SELECT state FROM acp_sessions") == [("interrupted",)]
    assert sql(db, "SELECT interrupted, error FROM acp_turns") == [(True, HOST_CRASHED)]
    assert sql(db, "SELECT outcome FROM acp_permissions") == [("cancelled",)]
    assert sql(db, "SELECT permission FROM acp_tool_calls") == [("cancelled",)]
    for module in (markdown, export):
        text = document(module, db, session)
        assert "Interrupted" in text and "Waiting for an answer" not in text


def test_readers_that_find_no_live_owner_say_interrupted(db, cli, crashed):
    sql(db, "UPDATE hosts SET beat = beat - 60000")  # as a minute later, for the views
    sql(db, "UPDATE sessions SET updated_at = updated_at - 60000")
    check_interrupted(db, cli, crashed)
    assert "[busy]" not in cli("list", "--db", db).stdout


def test_any_host_closes_dead_work_and_leaves_held_prompts_to_a_client(db, cli, spawn, crashed):
    [(beat,)] = sql(db, "SELECT beat FROM hosts")
    client = spawn(db, 1)
    eventually(lambda: sql(db, "SELECT 1 FROM sessions WHERE holder IS NULL"), "a host to close it")
    check_interrupted(db, cli, crashed)
    *_, before, fact, _, _, _ = logs.events(db, crashed)
    assert (fact.kind, fact.update["aliveAt"]) == (Fact.INTERRUPTED, beat)
    assert sql(db, "SELECT ended_at FROM turns") == [(max(beat, before.at),)]

    assert client.load(crashed).notices[0].startswith("Interrupted. The host stopped")
    client.wait_text("heard: held", session=crashed)
    assert logs.problems(db) == []


def test_a_v1_client_that_watches_from_another_host_is_told(db, spawn):
    owner, watcher = spawn(db), spawn(db, 1)
    session = owner.new_session()
    watcher.load(session)
    owner.start_prompt(session, ("say", "Half"), ("hang",))
    watcher.wait_text("Half", session=session)
    owner.kill()
    watcher.wait_text("Interrupted", session=session)


def test_a_forks_copies_are_marked_everywhere(db, spawn, cli):
    client = spawn(db)
    session = client.new_session()
    located = call("a", locations=[{"path": "/f"}])
    turn = client.start_prompt(session, *run("a", "make", located, ask("a")), ("count", 0, 3))
    client.choose(client.asked(), "allow_once")
    turn.end()
    client.request("session/archive", {"sessionId": session})
    fork = client.request("session/fork", client.setup_params(session))["sessionId"]
    client.prompt(fork, "its own")
    for view in ("turns", "messages", "tool_calls", "permissions", "files", "events"):
        query = f"SELECT DISTINCT turn, inherited FROM acp_{view} WHERE turn > 0 AND session_id = ?"
        assert all(copied == (turn == 1) for turn, copied in sql(db, query, fork)), view
        assert sql(db, query, session) == [(1, False)]
    text = cli("show", fork, "--db", db).stdout
    for said in (text, document(markdown, db, fork), document(export, db, fork)):
        assert said.lower().count("copied by the fork") == 1
        assert (
            said.index("Archived before the fork")
            < said.index("was copied from")
            < said.rindex("its own")
        )
    assert [hit.inherited for hit in logs.found(db, "make") if hit.type == "tool_call"] == [
        True,
        False,
    ]


def test_search_covers_questions_errors_and_paths(db):
    log = Log("s")
    log.prompt({"type": "resource_link", "name": "n", "uri": "file:///srv/okapi.py"})
    log.ask("Allow rm -rf build?")
    log.ask("Run it?", subject={"type": "command", "command": "rm -rf build", "cwd": "/"})
    log.add("terminal_update", terminalId="t", command="rm -rf build")
    log.start_tool("Left open", content=logs.output("a quagga"))
    log.end("error", error={"code": 1, "message": "Quota exhausted"})
    log.save(db)
    for words, types in {
        "rm -rf build": ["terminal", "question", "question"],
        "okapi.py": ["user_message"],
        "quagga": ["tool_call"],
        "quota": ["error"],
    }.items():
        assert [hit.type for hit in logs.found(db, words)] == types
    assert [entity[0][1] for entity in logs.transcript(db, "s")] == [
        "user_message",
        "terminal",
        "tool_call",
    ]


def test_subagents_have_their_calls_and_their_failures(db):
    log = Log("s")
    log.prompt("go")
    log.start_tool("ls", _meta={"claudeCode": {"parentToolUseId": "task_1"}})
    log.add("subagent_update", sessionId="child", state={"state": "idle", "stopReason": "error"})
    log.save(db)
    assert sql(db, "SELECT subagent FROM acp_tool_calls") == [("task_1",)]
    text = document(markdown, db, "s")
    assert "ls (subagent task_1)" in text and "### Subagent: child\n\n**Failed**" in text


def test_a_question_inside_a_calls_block_is_about_that_call(sqlite_db, spawn, cli, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    turn = client.start_prompt(
        session, ("tool", "Migrate", ("approve", "Run?"), ("approve", "Too?"))
    )
    for title, choice in (("Run?", "allow_once"), ("Too?", "reject_once")):
        asked = client.asked()
        assert asked["params"].get("toolCall", asked["params"])["title"] == title
        client.choose(asked, choice)
    turn.end()
    assert statuses(sqlite_db, session) == ["failed"]
    assert "Allowed at first. Then: Rejected once" in cli("show", session, "--db", sqlite_db).stdout


def test_always_is_credited_only_for_a_like_command_and_until_it_is_refused(db, spawn):
    client = spawn(db)
    session = client.new_session()
    others = ["git status -s", "git push", "git status && rm -rf x"]
    unasked = (step for n, command in enumerate(others) for step in run(f"u{n}", command))
    turn = client.start_prompt(
        session, *run("a", "git status", ask("a")), *unasked, *run("b", "git status", ask("b"))
    )
    client.choose(client.asked(), "allow_always")
    client.choose(client.asked(), "reject_always")
    turn.end()
    client.prompt(session, *run("c", "git status"))
    credited = "SELECT command FROM acp_tool_calls WHERE permission = 'earlier_allow_always'"
    assert sql(db, credited) == [("git status -s",)] and logs.problems(db) == []


def test_closing_dead_work_is_no_activity(db, spawn, crashed):
    before = sql(db, "SELECT updated_at FROM acp_sessions")
    spawn(db).new_session()
    eventually(lambda: sql(db, "SELECT 1 FROM acp_turns WHERE ended_at IS NOT NULL"))
    assert sql(db, "SELECT updated_at FROM acp_sessions WHERE turns = 1") == before


def test_text_that_overwrites_a_line_is_found(sqlite_db):
    log = Log("s")
    log.prompt("go")
    log.add("terminal_update", terminalId="t", output={"data": encode_output("first\rsecond\n")})
    log.end()
    log.save(sqlite_db)
    assert logs.found(sqlite_db, "first") and logs.found(sqlite_db, "second")
