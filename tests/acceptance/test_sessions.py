"""Creating, listing, naming, configuring, closing and deleting sessions."""

import asyncio
import json
import sqlite3
from datetime import datetime

import psycopg
import pytest

from acp_host import Store
from tests.support.client import blocks
from tests.support.databases import sql, tables
from tests.support.waiting import eventually

BOOLEANS = {"session": {"configOptions": {"boolean": {}}}}


def values(holder):
    options = holder["configOptions"]
    return {option.get("id") or option["configId"]: option["currentValue"] for option in options}


def stdio_server(version, **fields):
    server = {"name": "tools", "command": "/bin/true", "args": [], "env": [], **fields}
    return server if version == 1 else server | {"type": "stdio"}


def test_the_response_to_new_comes_before_any_update(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    calls = [client.start("session/new", client.setup_params()) for _ in range(20)]
    for call in calls:
        session = call.result()["sessionId"]
        client.prompt(session, "hello")
        assert client.updates(session, until=call.position()) == []


def test_commands_are_announced_for_new_and_reopened_sessions(spawn, sqlite_db, version):
    def announced(client):
        if version == 2:
            return client.setup["availableCommands"]
        return client.wait_update("available_commands_update")["availableCommands"]

    first, second = spawn(sqlite_db, version), spawn(sqlite_db, version)
    second.load(first.new_session())
    for client in (first, second):
        [command] = announced(client)
        assert (command["name"], command["input"]["hint"]) == ("review", "what to review")


def test_an_unknown_session_is_not_found_and_nothing_is_created(spawn, db, version):
    client = spawn(db, version)
    for id in ("missing", "", "nul\0", "x" * 5000):
        named = {"sessionId": id}
        for call in [
            client.start_load(id, **named),
            client.start("session/resume", client.setup_params(**named)),
            client.start("session/prompt", named | {"prompt": blocks("hello")}),
            client.start("session/set_title", named | {"title": "Title"}),
            client.start_configure(id, "mode", "code"),
        ]:
            assert (call.error()["code"], call.error()["data"]) == (-32002, named), call.method
        assert client.request("session/close", named) == {}
        assert client.request("session/delete", named) == {}
    assert client.updates() == []
    assert sql(db, "SELECT count(*) FROM acp_sessions") == [(0,)]
    assert client.prompt(client.new_session(), "hello") == "heard: hello"


def test_relative_paths_and_unoffered_transports_are_refused(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    remote = {"name": "remote", "url": "https://example.invalid", "headers": []}
    for bad in [
        {"cwd": "relative"},
        {"additionalDirectories": ["relative"]},
        {"mcpServers": [remote | {"type": "http"}]},
        {"mcpServers": [remote | {"type": "sse"}]},
        {"mcpServers": [remote | {"type": "pigeon"}]},
    ]:
        assert client.refused("session/new", client.setup_params(**bad)) == -32602, bad
        assert client.start_load(session, **bad).error()["code"] == -32602, bad
    assert client.refused("session/list", {"cwd": "relative"}) == -32602
    assert len(client.list_sessions()) == 1


def test_mcp_secrets_are_neither_stored_nor_echoed(spawn, db, version):
    secret = "hunter2-do-not-keep"
    servers = [stdio_server(version, env=[{"name": "TOKEN", "value": secret}])]
    client = spawn(db, version)
    session = client.new_session(mcpServers=servers)
    client.prompt(session, "hello")
    client.load(session, mcpServers=servers)
    client.list_sessions()
    malformed = [stdio_server(version, env=[{"value": secret}])]
    assert client.refused("session/new", client.setup_params(mcpServers=malformed)) == -32602

    stored = repr([sql(db, f"SELECT * FROM {table}") for table in tables(db)])
    assert "heard: hello" in stored
    assert secret not in stored + json.dumps(client.frames) + client.wire.stderr


def test_additional_directories_are_listed_and_replaced_on_resume(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session(additionalDirectories=["/a", "/b"])
    assert client.list_sessions()[0]["additionalDirectories"] == ["/a", "/b"]
    client.resume(session, additionalDirectories=["/c"])
    assert client.list_sessions()[0]["additionalDirectories"] == ["/c"]
    client.resume(session)
    assert not client.list_sessions()[0].get("additionalDirectories")


def test_lists_are_newest_first_and_filtered_by_exact_directory(spawn, db, version):
    client = spawn(db, version)
    old, _, new = (client.new_session(cwd=cwd) for cwd in ("/p", "/p/sub", "/p"))

    def is_first_after_a_prompt(session):
        client.prompt(session, "hello")  # Repeated if it ties with another session's time.
        return client.list_sessions()[0]["sessionId"] == session

    eventually(lambda: is_first_after_a_prompt(old), timeout=10)
    rows = client.list_sessions(cwd="/p")
    assert [row["sessionId"] for row in rows] == [old, new]
    assert datetime.fromisoformat(rows[0]["updatedAt"]).tzinfo
    assert client.request("session/list", {"cwd": "/elsewhere"}) == {"sessions": []}
    for cursor in ("nonsense", "e30=", "1:2:3", "9" * 40, "\0"):
        assert client.refused("session/list", {"cursor": cursor}) == -32602, cursor


def test_a_list_can_be_narrowed_to_the_start_of_an_id(spawn, db):
    client = spawn(db)
    wanted, _ = client.new_session(), client.new_session()
    for typed, expected in ((wanted, [wanted]), (wanted[5:17].upper(), [wanted]), ("%\0", [])):
        rows = client.list_sessions(_meta={"acp_host/idPrefix": typed})
        assert [row["sessionId"] for row in rows] == expected


def test_a_title_comes_from_the_first_prompt_unless_one_is_given(spawn, db, version):
    client = spawn(db, version)
    automatic, by_backend, by_user = (client.new_session() for _ in range(3))
    client.prompt(automatic, "Fix the login page")
    client.prompt(automatic, "And the tests")
    client.prompt(by_backend, ("emit", {"sessionUpdate": "session_info_update", "title": "Its"}))
    client.prompt(by_backend, "More")
    named = client.request("session/set_title", {"sessionId": by_user, "title": "Mine"})
    assert named == {"title": "Mine"}
    client.prompt(by_user, ("emit", {"sessionUpdate": "session_info_update", "title": "Its"}))

    titles = {automatic: "Fix the login page", by_backend: "Its", by_user: "Mine"}
    assert {session: client.view(session).info["title"] for session in titles} == titles
    client.kill()
    assert {row["sessionId"]: row["title"] for row in spawn(db).list_sessions()} == titles


def test_an_inactive_session_can_be_named(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    named = {"sessionId": client.new_session()}
    client.request("session/close", named)
    assert client.refused("session/set_title", named | {"title": ""}) == -32602
    client.request("session/set_title", named | {"title": "Later"})
    assert client.list_sessions()[0]["title"] == "Later"


def test_config_survives_a_kill_and_the_backend_uses_it(spawn, db, version):
    capabilities = BOOLEANS if version == 1 else None
    chosen = {"mode": "code", "model": "large", "verbose": True}
    client = spawn(db, version, capabilities=capabilities)
    session = client.new_session()
    assert values(client.setup) == {"mode": "ask", "model": "small", "verbose": False}
    for id, value in chosen.items():
        call = client.start_configure(session, id, value)
        assert values(call.result())[id] == value
        [update] = client.updates(session, call.since, call.position(), "config_option_update")
        assert values(update) == values(call.result())
    client.kill()

    client = spawn(db, version, capabilities=capabilities)
    client.load(session)
    assert values(client.setup) == values(client.resume(session)) == chosen
    assert json.loads(client.prompt(session, ("report", "config"))) == chosen


def test_v1_modes_mirror_the_mode_option_and_booleans_need_their_gate(spawn, sqlite_db):
    client = spawn(sqlite_db, 1)
    session = client.new_session()
    assert [mode["id"] for mode in client.setup["modes"]["availableModes"]] == ["ask", "code"]
    assert client.request("session/set_mode", {"sessionId": session, "modeId": "code"}) == {}
    client.wait_update("current_mode_update", currentModeId="code")
    assert client.refused("session/set_mode", {"sessionId": session, "modeId": "nope"}) == -32602
    client.kill()

    client = spawn(sqlite_db, 1)
    client.load(session)
    assert client.setup["modes"]["currentModeId"] == "code"
    assert values(client.setup) == {"mode": "code", "model": "small"}


def test_bad_config_values_are_refused(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    for id, value in [("nope", "code"), ("mode", "nope"), ("mode", True), ("verbose", "true")]:
        assert client.start_configure(session, id, value).error()["code"] == -32602
    assert client.updates(kind="config_option_update") == []


def test_config_can_change_during_a_turn(spawn, sqlite_db, gate):
    client = spawn(sqlite_db)
    session, held = client.new_session(), gate()
    turn = client.start_prompt(session, held.step, ("report", "config"))
    held.wait_until_reached()
    client.configure(session, "model", "large")
    held.open()
    assert json.loads(turn.text())["model"] == "large"


@pytest.mark.parametrize("method", ["session/close", "session/delete"])
def test_closing_settles_all_work_before_its_response(spawn, db, version, method):
    client = spawn(db, version)
    session = client.new_session()
    running = client.start_prompt(session, ("tool", "build", ("approve", "Go?")))
    held = client.start_prompt(session, "held")
    question = client.asked()

    closing = client.start(method, {"sessionId": session})
    assert closing.result() == {}
    assert running.stop_reason() == "cancelled"
    assert running.end() < closing.position()
    assert client.wait_withdrawn(question) < closing.position()
    assert held.was_dropped()

    client.choose(question, "allow_once")
    assert client.start_prompt(session, "late").error()["code"] == -32002
    assert client.updates(session, closing.position()) == []
    assert "true" not in client.view(session).texts()


def test_close_frees_the_backend_and_keeps_the_history(spawn, sqlite_db, version, tmp_path):
    lifecycle = tmp_path / "lifecycle"
    client = spawn(sqlite_db, version, env={"SCRIPTED_LIFECYCLE": str(lifecycle)})
    session = client.new_session()
    client.prompt(session, "one")
    client.request("session/close", {"sessionId": session})
    eventually(lambda: lifecycle.read_text().split() == ["open", "close"])
    assert client.load(session).texts() == ["heard: one"]
    assert client.prompt(session, "two") == "heard: two"
    assert lifecycle.read_text().split() == ["open", "close", "open"]


def test_a_deleted_session_is_gone_for_clients_and_kept_for_audit(spawn, db, version):
    client = spawn(db, version)
    session, other = client.new_session(), client.new_session()
    client.prompt(session, "hello")
    for _ in range(2):
        assert client.request("session/delete", {"sessionId": session}) == {}

    for each in (client, spawn(db, version)):
        assert [row["sessionId"] for row in each.list_sessions()] == [other]
        assert each.start_load(session).error()["code"] == -32002
        assert each.refused("session/resume", each.setup_params(session)) == -32002
        assert each.refused("session/set_title", {"sessionId": session, "title": "x"}) == -32002
    deleted = sql(db, "SELECT session_id FROM acp_sessions WHERE deleted_at IS NOT NULL")
    assert deleted == [(session,)]
    assert sql(db, "SELECT text FROM acp_messages WHERE role = 'agent'") == [("heard: hello",)]


@pytest.mark.anyio
async def test_ten_thousand_sessions_with_tied_times_are_each_listed_once(spawn, db):
    directories = [f"/project/{number}" for number in range(50)]
    async with Store(db) as store:
        created = await asyncio.gather(*(store.create(cwd) for cwd in directories * 200))
    sql(db, "UPDATE sessions SET updated_at = 1000 * (key % 7)")
    client = spawn(db)
    sql(db, "ALTER TABLE events RENAME TO out_of_reach")  # A list must read no event.

    rows = client.list_sessions()
    assert sorted(row["sessionId"] for row in rows) == sorted(created)
    times = [row["updatedAt"] for row in rows]
    assert times == sorted(times, reverse=True)
    assert len(set(times)) == 7
    assert client.list_sessions(cwd="/project/1") == [r for r in rows if r["cwd"] == "/project/1"]
    pages = [frame["result"]["sessions"] for frame in client.frames[1:]]
    assert all(0 < len(page) < 1000 for page in pages)


def test_the_database_itself_refuses_to_change_an_event(spawn, db):
    client = spawn(db)
    session = client.new_session()
    client.prompt(session, "hello")
    for statement in ("UPDATE events SET text = 'forged'", "DELETE FROM events"):
        with pytest.raises((sqlite3.IntegrityError, psycopg.Error), match="append-only"):
            sql(db, statement)
    assert client.load(session).texts() == ["heard: hello"]
