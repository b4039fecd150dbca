"""Forking and archiving sessions, and asking for their status."""

from tests.support.databases import sql
from tests.support.logs import events, found, problems
from tests.support.waiting import eventually

INVALID_PARAMS, NOT_FOUND = -32602, -32002


def fork(client, session, **extra):
    return client.request("session/fork", client.setup_params(session, **extra))["sessionId"]


def status(client, session):
    return client.request("session/status", {"sessionId": session})


def listed(client, **params):
    return {row["sessionId"]: row["archived"] for row in client.list_sessions(**params)}


def test_a_fork_has_the_history_and_goes_its_own_way(db, spawn, version):
    client = spawn(db, version)
    source = client.new_session()
    client.configure(source, "model", "large")
    client.prompt(source, "shared")
    copy = fork(client, source)
    assert client.prompt(copy, "left") == "heard: left"
    client.prompt(source, "right")
    assert client.load(copy).texts() == ["heard: shared", "heard: left"]
    assert client.load(source).texts() == ["heard: shared", "heard: right"]
    assert '"model": "large"' in client.prompt(copy, ("report", "config"))
    history = client.prompt(copy, ("history",))
    assert "heard: shared" in history and "right" not in history
    assert sql(db, "SELECT forked_from FROM acp_sessions WHERE session_id = ?", copy) == [(source,)]
    assert problems(db) == []


def test_a_fork_at_a_cursor_leaves_out_that_turn_and_the_rest(db, spawn):
    client = spawn(db)
    source = client.new_session()
    for text in ("one", "two", "three"):
        client.prompt(source, text)
    cursors = [update["cursorId"] for update in client.updates(source, kind="cursor_update")]
    copies = [fork(client, source, cursorId=cursor) for cursor in cursors]
    assert [client.load(copy).texts() for copy in copies] == [
        [],
        ["heard: one"],
        ["heard: one", "heard: two"],
    ]
    assert client.prompt(copies[1], "again") == "heard: again"
    unknown = client.setup_params(source, cursorId="nonesuch")
    assert client.refused("session/fork", unknown) == INVALID_PARAMS
    assert client.refused("session/fork", client.setup_params("nonesuch")) == NOT_FOUND
    assert len(listed(client)) == 4
    assert problems(db) == []


def test_a_fork_takes_no_running_turn_and_no_held_prompt(db, spawn, gate, tmp_path):
    client, first, effects = spawn(db), gate(), tmp_path / "effects"
    source = client.new_session()
    client.start_prompt(source, ("say", "done"), first.step)
    client.start_prompt(source, ("say", "running"), ("approve", "Go on?"))
    client.start_prompt(source, ("record", str(effects), "ran"))
    eventually(lambda: [e.kind for e in events(db, source)].count("_host/prompt_held") >= 2)
    first.open()
    client.asked()
    copy = fork(client, source)
    assert client.prompt(copy, "next") == "heard: next"
    assert client.load(copy).texts() == ["done", "heard: next"]
    assert not effects.exists()


def test_a_fork_survives_the_purge_of_its_source(db, spawn, cli):
    client = spawn(db)
    source = client.new_session()
    client.prompt(source, "inheritance")
    copy = fork(client, source)
    assert f"The fork {copy} keeps" in cli("purge", source, "--yes", "--db", db).stdout
    later = spawn(db)
    assert later.load(copy).texts() == ["heard: inheritance"]
    assert later.prompt(copy, "on") == "heard: on"
    assert later.start_load(source).error()["code"] == NOT_FOUND
    assert {hit.session_id for hit in found(db, "inheritance")} == {copy}
    assert problems(db) == []


def test_archiving_moves_a_session_out_of_the_list_and_back(db, spawn, version):
    client = spawn(db, version)
    session, other = client.new_session(), client.new_session()
    client.prompt(session, "kept")
    for _ in range(2):
        assert client.request("session/archive", {"sessionId": session}) == {}
    assert listed(client) == {other: False}
    assert listed(client, archived="only") == {session: True}
    assert listed(client, archived="include") == {session: True, other: False}
    elsewhere = spawn(db, version)
    assert elsewhere.load(session).texts() == ["heard: kept"]
    for _ in range(2):
        assert elsewhere.request("session/unarchive", {"sessionId": session}) == {}
    assert listed(client) == {session: False, other: False}
    facts = [event.kind for event in events(db, session) if "archived" in event.kind]
    assert facts == ["_host/archived", "_host/unarchived"]
    for method in ("session/archive", "session/unarchive", "session/status"):
        assert client.refused(method, {"sessionId": "nonesuch"}) == NOT_FOUND


def test_archiving_stops_the_work(db, spawn):
    client = spawn(db)
    session = client.new_session()
    running = client.start_prompt(session, ("approve", "Go on?"))
    client.asked()
    spawn(db).request("session/archive", {"sessionId": session})
    assert running.stop_reason() == "cancelled"


def test_status_tells_any_host_whether_a_session_is_open_and_changes_nothing(db, spawn):
    client, watcher, old = spawn(db), spawn(db), spawn(db, 1)
    session = client.new_session()
    running = client.start_prompt(session, ("approve", "Go on?"))
    question = client.asked()
    assert status(watcher, session)["state"]["state"] == "requires_action"
    assert status(old, session) == {"status": "open"}
    client.choose(question, "allow_once")
    running.end()
    assert status(client, session)["state"]["state"] == "idle"
    client.request("session/close", {"sessionId": session})
    before = events(db, session)
    eventually(lambda: status(watcher, session) == {"status": "saved"})
    assert events(db, session) == before
