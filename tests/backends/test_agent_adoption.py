"""An agent's own sessions: listing them, taking them into the log, and the way back."""

import json
import time

import pytest

from tests.backends.agents import Puppet
from tests.support import logs
from tests.support.databases import sql
from tests.support.waiting import eventually

LAST_YEAR = 1_767_225_600  # 2026-01-01
KEEPS = {"can": ["list", "delete", "close"], "id_bytes": 8}


def ids(client, **params):
    return [row["sessionId"] for row in client.list_sessions(**params)]


def import_all(cli, puppet, status=0):
    return cli("import", "--db", puppet.db, "--", *puppet.command, status=status)


def test_an_old_thread_is_listed_once_and_opens_with_its_history(puppet, agent_version, version):
    puppet.set(version=agent_version, **KEEPS)
    old = puppet.has("old-1", "one", "two", title="Last year", at=LAST_YEAR)
    client = puppet.host(version)
    client.prompt(new := client.new_session(), "hi")
    assert ids(client) == [new, old]
    said = ["one", "heard: one", "two", "heard: two"]
    assert [text for _, text in client.load(old).messages] == said
    rows = client.list_sessions()
    assert [row["sessionId"] for row in rows] == [new, old]
    assert rows[1].items() >= {"title": "Last year", "_meta": {"mine": True}}.items()
    assert rows[1]["updatedAt"] == "2026-01-01T00:00:00.000Z"
    assert client.prompt(old, "three") == "heard: three" and puppet.handed_over is None
    assert ids(client) == [old, new]


def test_a_replay_that_follows_its_answer_is_adopted_whole(puppet, agent_version):
    puppet.set(version=agent_version, restore="late", **KEEPS)
    replay = puppet.host().load(puppet.has("old-1", "one", "two"))
    assert replay.texts("user") == ["one", "two"]


def test_adopted_history_has_no_times_and_no_actors(connect, tmp_path, db, cli):
    puppet = Puppet(connect, tmp_path, db)
    puppet.set(**KEEPS)
    client = puppet.host()
    client.load(old := puppet.has("old-1", "okapi", at=LAST_YEAR))
    client.prompt(old, "here")
    client.kill()
    nulls = "started_at IS NULL, ended_at IS NULL, duration_ms IS NULL, actor IS NULL"
    assert sql(db, f"SELECT adopted, {nulls} FROM acp_turns ORDER BY turn") == [(1,) * 5, (0,) * 5]
    for view, column in (("messages", "at"), ("events", "at"), ("usage", "started_at")):
        query = f"SELECT DISTINCT turn, {column} IS NULL FROM acp_{view} WHERE turn > 0 ORDER BY 1"
        assert sql(db, query) == [(1, 1), (2, 0)]
    assert sql(db, "SELECT adopted, agent, agent_session_id FROM acp_sessions") == [
        (1, "puppet", old)
    ]
    for command in (
        *(["show", old], ["show", old, "--json"], ["search", "okapi"], ["list"]),
        *(["export", old, "--format", form] for form in ("markdown", "html", "jsonl")),
    ):
        printed = cli(*command, "--db", db).stdout
        assert "adopted" in printed and "1970-" not in printed, command
    assert cli("search", "okapi", "--until", "2000-01-01", "--db", db).stdout == ""
    assert logs.problems(db) == []
    copy = str(tmp_path / "copy.db")
    cli("import", "-", "--db", copy, input=cli("export", old, "--db", db).stdout)
    assert sql(copy, "SELECT adopted, agent FROM acp_sessions") == [(1, "puppet")]


def test_pages_have_each_session_once_in_order(puppet, cli):
    puppet.set(**KEEPS)
    names = [f"old-{number}" for number in range(220)]
    for number, name in enumerate(names[::2]):
        puppet.has(name, "hi", at=LAST_YEAR + 2 * number)
    puppet.set(version=2, **KEEPS)
    assert import_all(cli, puppet).stdout == "110 sessions adopted\n"
    for number, name in enumerate(names[1::2]):
        puppet.has(name, "hi", at=LAST_YEAR + 2 * number + 1)
    assert ids(puppet.host()) == names[::-1]


@pytest.mark.parametrize("trouble", ["refuses", "gates"])
def test_a_failing_or_slow_agent_never_fails_a_list(puppet, gate, trouble):
    held = gate()
    puppet.set(**KEEPS, **{trouble: {"session/list": str(held.path)}})
    client, old = puppet.host(), puppet.has("old-1", "hi", at=LAST_YEAR)
    new = client.new_session()
    assert ids(client) == [new]
    held.open()
    assert ids(client) == ([new] if trouble == "refuses" else [new, old])


@pytest.mark.parametrize("restore", ["load", "late"])
def test_turns_made_elsewhere_come_before_the_next_prompt(puppet, version, restore):
    puppet.set(restore=restore, **KEEPS)
    client = puppet.host(version)
    session = client.new_session()
    client.prompt(session, "go on")
    client.kill()
    puppet.has(session, "outside", "go on")
    for prompt in ("back", "again"):
        client = puppet.host(version)
        client.load(session)
        client.prompt(session, prompt)
        client.kill()
    replay = puppet.host(version).load(session)
    assert replay.texts("user") == ["go on", "outside", "go on", "back", "again"]
    assert not replay.notices and puppet.handed_over is None


def test_turns_found_during_a_turn_are_said_to_be_missing(puppet):
    puppet.set(**KEEPS)
    client = puppet.host()
    session = client.new_session()
    client.prompt(session, ("crash", "bye"), expect="error")
    puppet.has(session, "outside")
    assert "A turn took place outside this host" in client.prompt(session, "next")
    client.request("session/close", {"sessionId": session})
    client.resume(session)
    client.wait_text("heard: outside")


def test_an_agent_that_cannot_replay_leaves_a_notice(puppet):
    puppet.set(restore="resume", **KEEPS)
    client, old = puppet.host(), puppet.has("old-1", "one")
    assert "earlier turns are missing" in client.load(old).notices[0]
    assert client.prompt(old, "two") == "heard: two"
    client.kill()
    puppet.has(old, "outside", at=time.time() + 60)
    client = puppet.host()
    client.resume(old)
    client.wait_text("Turns made outside this host may be missing")


def test_a_session_that_the_agent_does_not_have_leaves_nothing(puppet):
    puppet.set(**KEEPS)
    client = puppet.host()
    assert client.start_load("nobody").error()["code"] == -32002
    assert sql(puppet.db, "SELECT * FROM sessions") == sql(
        puppet.db, "SELECT * FROM agent_sessions"
    )
    assert client.load(puppet.has("nobody", "hi")).texts() == ["heard: hi"]


def test_two_clients_that_open_it_at_once_adopt_it_once(puppet, gate):
    puppet.set(**KEEPS, gates={"session/load": str((held := gate()).path)})
    old, clients = puppet.has("old-1", "hi"), [puppet.host(), puppet.host()]
    loads = [client.start_load(old) for client in clients]
    held.wait_until_reached()
    held.open()
    for client, load in zip(clients, loads, strict=True):
        load.result()
        client.wait_text("heard: hi")
    assert sql(puppet.db, "SELECT text FROM acp_messages ORDER BY seq") == [("hi",), ("heard: hi",)]


def test_import_takes_all_and_can_be_repeated(puppet, cli):
    puppet.set(**KEEPS)
    for number in range(3):
        puppet.has(f"old-{number}", "hi", at=LAST_YEAR + number, title="Red \x1b[31m")
    (puppet.folder / "old-1").unlink()
    first = import_all(cli, puppet, status=1)
    assert first.stdout == "2 sessions adopted\n1 session failed\n"
    assert "[2/3] failed: old-1" in first.stderr and "I have lost it" in first.stderr
    assert "\x1b" not in first.stderr
    puppet.has("old-1", "found")
    puppet.has("old-2", "more")
    again = sorted(import_all(cli, puppet).stdout.splitlines())
    assert again == ["1 session adopted", "1 session extended", "1 session unchanged"]
    events = sql(puppet.db, "SELECT count(*) FROM acp_events")
    assert import_all(cli, puppet).stdout == "3 sessions unchanged\n"
    assert sql(puppet.db, "SELECT count(*) FROM acp_events") == events


def test_import_says_why_it_cannot(puppet, cli):
    assert "cannot both list and replay" in import_all(cli, puppet, status=1).stderr
    assert "could not be started" in cli("import", "--", "no-such-agent", status=1).stderr
    assert "either a file" in cli("import", status=2).stderr


@pytest.mark.parametrize(("id_bytes", "kept"), [(8, True), (4, False)])
def test_a_new_session_has_the_agents_id_if_that_is_long(puppet, cli, id_bytes, kept):
    puppet.set(can=["list"], id_bytes=id_bytes, greeting="Hello. ")
    client = puppet.host()
    client.prompt(session := client.new_session(), "hi")
    own = puppet.heard("session/prompt")[0]["sessionId"]
    assert (session == own) == kept and ids(client) == [session]
    assert client.view(session).texts()[0] == "Hello. "
    (row,) = json.loads(cli("list", "--json", "--db", puppet.db).stdout)
    assert (row["agent"], row["agent_session_id"]) == ("puppet", own)
    for command in (["list"], ["show", session]):
        assert {"puppet", own} <= set(
            cli(*command, "--db", puppet.db).stdout.replace("(", " ").replace(")", " ").split()
        )
    if not kept:
        assert session in client.start_load(own).error()["message"]


def test_an_id_that_is_taken_is_not_used_again(puppet):
    puppet.set(can=["list"], opened={"sessionId": "the-same-long-id-every-time"})
    first = puppet.host().new_session()
    assert first == "the-same-long-id-every-time" != puppet.host().new_session()
    puppet.set(name="another", **KEEPS)
    puppet.has(first, "mine")
    client = puppet.host(env={"SETTING": "changed"})
    (alias,) = ids(client)
    assert alias != first and client.load(alias).texts() == ["heard: mine"]
    assert ids(client) == [alias]


@pytest.mark.parametrize("opened", [True, False])
@pytest.mark.parametrize("deletes", [True, False])
def test_a_delete_reaches_the_agent_and_is_final(puppet, cli, opened, deletes):
    puppet.set(can=["list", "delete"] if deletes else ["list"])
    client, old = puppet.host(), puppet.has("old-1", "hi")
    if opened:
        client.load(old)
    client.request("session/delete", {"sessionId": old, "_meta": {"why": 1}})
    assert puppet.heard("session/delete") == [{"sessionId": old, "_meta": {"why": 1}}] * deletes
    assert ids(client) == [] and client.start_load(old).error()["code"] == -32002
    assert "adopted" not in import_all(cli, puppet).stdout


def test_a_delete_that_the_agent_refuses_is_reported(puppet):
    puppet.set(refuses=["session/delete"], **KEEPS)
    client = puppet.host()
    client.prompt(session := client.new_session(), "hi")
    error = client.start("session/delete", {"sessionId": session}).error()
    assert "but the agent has not" in error["message"] and ids(client) == []


def test_a_purged_session_is_not_adopted_again(puppet, cli):
    puppet.set(can=["list"])
    client = puppet.host()
    client.prompt(session := client.new_session(), "hi")
    client.kill()
    cli("purge", session, "--yes", "--db", puppet.db)
    client, own = puppet.host(), puppet.heard("session/prompt")[0]["sessionId"]
    assert ids(client) == [] and client.start_load(own).error()["code"] == -32002
    assert import_all(cli, puppet).stdout == "1 session left deleted\n"


def test_a_whole_fork_is_the_agents_own(puppet, agent_version):
    puppet.set(version=agent_version, can=["fork"], id_bytes=8)
    client = puppet.host()
    session = client.new_session()
    for prompt in ("one", "two"):
        client.prompt(session, prompt)
    fork = client.request("session/fork", client.setup_params(session))["sessionId"]
    assert client.prompt(fork, "three") == "heard: three" and puppet.handed_over is None
    assert puppet.heard("session/prompt")[-1]["sessionId"] == fork
    assert client.load(fork).texts() == ["heard: one", "heard: two", "heard: three"]
    cursor = client.updates(session, kind="cursor_update")[-1]["cursorId"]
    cut = client.request("session/fork", client.setup_params(session, cursorId=cursor))["sessionId"]
    client.prompt(cut, "other")
    assert "User: one" in puppet.handed_over and "two" not in puppet.handed_over
    assert len(puppet.heard("session/fork")) == 1


def test_a_title_that_is_only_in_the_agents_list_is_taken_but_a_users_wins(puppet):
    puppet.set(can=["list", "title"], id_bytes=8, results={"session/set_title": {}})
    client = puppet.host()
    session = puppet.has(client.new_session(), title="Made by the agent")
    client.prompt(session, "hi")
    eventually(lambda: sql(puppet.db, "SELECT title FROM acp_sessions") == [("Made by the agent",)])
    client.request("session/set_title", {"sessionId": session, "title": "Mine"})
    assert puppet.heard("session/set_title") == [{"sessionId": session, "title": "Mine"}]
    assert client.list_sessions()[0]["title"] == "Mine"


def test_a_remote_user_gets_none_of_the_agents_sessions(puppet, serve):
    puppet.set(offers={"providers": {}}, results={"providers/list": {"providers": []}}, **KEEPS)
    old = puppet.has("old-1", "private")
    server = serve(puppet.db, "--root", "/", "--", *puppet.command, backend=None)
    for role in ("user", "admin"):
        client = server.join(2, role, role=role)
        assert old not in ids(client) and client.start_load(old).error()["code"] == -32002
        client.request("session/delete", {"sessionId": old})
        news = ("send", {"method": "auth/status_update", "params": {"state": "authenticated"}})
        client.prompt(client.new_session(), news)
        assert len(client.received("auth/status_update")) == (role == "admin")
        assert "providers" not in client.agent["capabilities"]
        assert client.refused("providers/list") == -32601
        assert client.refused("session/new", client.setup_params(cwd="D:\\work")) == -32602
    assert not puppet.heard("session/delete")
