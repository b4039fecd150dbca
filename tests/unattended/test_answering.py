"""`pending`, `answer`, `run`, notifications, and what `serve` refuses."""

import json
import re
import stat
from pathlib import Path

import httpx2
import pytest

from acp_host import App, Host, testing
from tests.support.backends import scripted
from tests.support.client import blocks
from tests.support.databases import sql
from tests.support.processes import SCRIPTED
from tests.support.waiting import eventually

FORM = {
    "type": "object",
    "required": ["count"],
    "properties": {
        "count": {"type": "integer", "maximum": 5},
        "tags": {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}},
    },
}


def steps(*given):
    return json.dumps(given)


def test_a_question_is_answered_once_from_the_terminal(spawn, db, cli, pending):
    client = spawn(db)
    session = client.new_session()
    turn = client.start_prompt(session, ("run_command", "make \x1b[2J"), ("elicit", "How?", FORM))
    shown = client.asked()
    (first,) = pending("--db", db)
    assert (first["command"], first["session_id"]) == ("make \x1b[2J", session)
    listed = cli("pending", "--db", db).stdout
    assert first["id"] in listed and "make \\x1b[2J" in listed
    assert "not on offer" in cli("answer", first["id"], "maybe", "--db", db, status=1).stderr
    cli("answer", first["id"], "Allow", "--db", db)
    client.wait_withdrawn(shown)
    assert "not open" in cli("answer", first["id"], "deny", "--db", db, status=1).stderr
    assert turn.text() == '"allow_once"null'  # this client shows no forms

    client = spawn(db, capabilities={"elicitation": {"form": {}}})
    turn = client.start_prompt(client.new_session(), ("elicit", "How?", FORM))
    answer = ["answer", pending("--db", db)[0]["id"], "allow", "--db", db]
    assert "count needs a value" in cli(*answer, status=1).stderr
    assert "at most 5" in cli(*answer, "count=6", status=1).stderr
    cli(*answer, "count=2", "tags=a,b")
    assert json.loads(turn.text()) == {"count": 2, "tags": ["a", "b"]}
    assert len(json.loads(cli("status", "--json", "--db", db).stdout)["hosts"]) == 2


def test_remote_commands_follow_the_tokens_role(serve, db, cli, pending):
    server, elsewhere = serve(db), serve(db)
    client = elsewhere.join()
    session = client.new_session()
    turn = client.start_prompt(session, ("approve", "Go?"))
    roles = {"ada": "user", "bob": "user", "eve": "auditor"}
    ada, bob, eve = ({"ACP_HOST_TOKEN": server.token(*each)} for each in roles.items())
    url = "--url", server.url
    (question,) = pending(*url, env=ada)
    assert pending(*url, env=eve) == [question]
    assert cli("pending", "--json", *url, env=bob).stdout == "[]\n"
    assert "404" in cli("answer", question["id"], "allow", *url, env=bob, status=1).stderr
    assert "only reads" in cli("answer", question["id"], "allow", *url, env=eve, status=1).stderr
    asked = "list", "--json", "--state", "waiting", "--since", "1d", "--turn", "1-"
    assert session in (local := cli(*asked, "--db", db).stdout)
    assert cli(*asked, *url, env=ada).stdout == local
    assert json.loads(cli(*asked, *url, env=bob).stdout) == []
    cli("answer", question["id"], "deny", *url, env=ada)
    assert turn.text() == "false"
    assert sql(db, "SELECT outcome, decided_by FROM acp_permissions") == [("reject_once", "ada")]


@pytest.fixture
def run(cli, sqlite_db, tmp_path):
    def run(*arguments, **more):
        own = "--db", sqlite_db, "--in-process", "--backend", SCRIPTED
        return cli("run", *own, *arguments, cwd=tmp_path, **more)

    return run


def test_run_sends_all_its_input_as_one_prompt(run, version):
    done = run("-", "--max-protocol", version, input="\ufeffone\r\ntwo\n\nthree\n")
    assert (done.stdout, done.stderr) == ("heard: one\ntwo\n\nthree\n", "")
    work = steps(["say", "a"], ["think", "hm"], ["tool", "T"], ["say", "b"])
    outcome = json.loads(run(work, "-c", "--json", "--max-protocol", version).stdout)
    assert (outcome["answer"], outcome["stop_reason"]) == ("a\n\nb", "end_turn")
    assert run(steps(["report", "number"]), "--session", outcome["session_id"]).stdout == "3\n"


@pytest.mark.parametrize(
    ("script", "options", "answer", "said"),
    [
        ([["run_command", "id"]], [], '"reject_once"\n', "nobody was there to answer"),
        ([["elicit", "Name?", {"type": "object"}]], [], "null\n", "Name?"),
        ([["say", "half"], ["fail", "broken"]], [], "half\n", "broken"),
        ([["stop", "max_tokens"]], [], "", "token limit"),
    ],
)
def test_run_fails_when_the_turn_falls_short(run, version, script, options, answer, said):
    done = run(steps(*script), *options, "--max-protocol", version, status=1)
    assert done.stdout == answer and said in done.stderr


def test_run_leaves_another_clients_turn_alone(run, spawn, sqlite_db, version):
    client = spawn(sqlite_db)
    session = client.new_session()
    turn = client.start_prompt(session, ("approve", "Mine?"))
    question = client.asked()
    done = run("hi", "--session", session, "--timeout", 4, "--max-protocol", version, status=1)
    assert "Timed out" in done.stderr
    client.choose(question, "allow_once")
    assert turn.text() == "true" and client.prompt(session, ("report", "number")) == "2"


def test_run_with_a_policy_a_timeout_and_bad_usage(run, tmp_path, sqlite_db):
    (tmp_path / "p.toml").write_text('[[rule]]\ncommand = "id"\naction = "allow"')
    assert run(steps(["run_command", "id"]), "--policy", "p.toml").stdout == '"allow_once"\n'
    assert "Timed out" in run(steps(["hang"]), "--timeout", 4, status=1).stderr
    assert not sql(sqlite_db, "SELECT 1 FROM acp_sessions WHERE busy")
    assert "in quotes" in run("please", "touch", "made", status=2).stderr
    assert "empty" in run("-", input="\n", status=2).stderr


def test_a_reopened_session_keeps_its_policy(run, cli, tmp_path, sqlite_db):
    (tmp_path / "p.toml").write_text('[[rule]]\ncommand = "id"\naction = "deny"')
    run("hi", "--policy", "p.toml")
    work = steps(["run_command", "id"], ["run_command", "ls"])
    done = cli("run", "-c", work, "--db", sqlite_db, "--in-process", cwd=tmp_path, status=1)
    assert "Denied by policy: rule 1" in done.stderr
    first, second = sorted(sql(sqlite_db, "SELECT decided_by FROM acp_permissions"), reverse=True)
    assert "rule 1" in first[0] and second[0].startswith("policy: nobody to ask")


def test_a_bot_fills_in_a_form_with_typed_values(serve, sqlite_db):
    server = serve(sqlite_db)
    client = server.join(capabilities={"elicitation": {"form": {}}})
    turn = client.start_prompt(client.new_session(), ("elicit", "How?", FORM))
    client.asked("elicitation/create")
    (question,) = server.request("GET", "/api/pending", server.token()).json()
    answer = {"id": question["id"], "answer": "allow", "fields": {"count": 2, "tags": ["a"]}}
    server.request("POST", "/api/answer", server.token(), json=answer).raise_for_status()
    assert json.loads(turn.text()) == answer["fields"]


def test_one_node_runs_the_notify_command(serve, db, tmp_path, cli):
    options = "--notify", "cat >> told; exit 3", "--notify-after", 0
    nodes = [serve(db, *options), serve(db, *options)]
    client, watcher = nodes[0].join(), nodes[1].join()
    session = client.new_session()
    watcher.resume(session)
    client.start_prompt(session, ("run_command", "$(touch made)"))

    def told(count):
        file = tmp_path / "told"
        eventually(lambda: file.exists() and file.read_text().count("\n") >= count)
        return [*map(json.loads, file.read_text().splitlines())]

    (asked,) = told(1)
    assert asked["question"]["command"] == "$(touch made)"
    assert asked["link"] == f"{nodes[0].base}/session?id={session}"
    client.close()
    watcher.close()
    eventually(
        lambda: not json.loads(cli("status", "--json", "--db", db).stdout)["sessions"][0]["clients"]
    )
    cli("answer", asked["question"]["id"], "allow", "--db", db)
    assert [(each["event"], each.get("stop_reason")) for each in told(2)] == [
        ("question", None),
        ("turn_ended", "end_turn"),
    ]
    assert not (tmp_path / "made").exists()


@pytest.mark.anyio
async def test_a_hook_is_not_told_of_what_a_client_sees(sqlite_db):
    told = []
    async with Host(scripted, sqlite_db, notify=told.append) as host:
        async with testing.connect(host) as client:
            await client.prompt(*blocks(("approve", "Go?")))
            await client.request(
                "session/prompt", sessionId=client.session_id, prompt=blocks(("hang",))
            )
        host.unattended = 0
        await host.changed.until(lambda: host.idle)
    assert [(each["turn"], each["stop_reason"]) for each in told] == [(2, "cancelled")]


def test_the_first_token_stays_out_of_collected_output(serve, sqlite_db):
    server = serve(sqlite_db)
    assert server.url and "acph_" not in server.stdout + server.stderr
    file = Path(re.search(r"It is in (.*)", server.stdout)[1])
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert server.request("GET", "/metrics", file.read_text().strip()).status_code == 200


def test_plain_http_beyond_loopback_is_refused(cli, sqlite_db):
    done = cli("serve", "--db", sqlite_db, "--listen", "0.0.0.0:0", status=2)
    assert "--encrypted-elsewhere" in done.stderr
    for command in (["stdio"], ["pending"], ["list"], ["run", "hi"], ["answer", "x", "deny"]):
        env = {"ACP_HOST_TOKEN": "t"}
        done = cli(*command, "--url", "http://agents.invalid", env=env, status=1)
        assert "in the clear" in done.stderr


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("url", "elsewhere", "status"),
    [
        ("http://192.0.2.1", False, 403),
        ("http://192.0.2.1", True, 401),
        ("https://192.0.2.1", False, 401),
    ],
)
async def test_an_embedded_app_refuses_it_too(sqlite_db, tmp_path, url, elsewhere, status):
    app = App(Host(scripted, sqlite_db), roots=[tmp_path], encrypted_elsewhere=elsewhere)
    async with app.lifespan(), httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http:
        assert (await http.get(f"{url}/api/pending")).status_code == status
