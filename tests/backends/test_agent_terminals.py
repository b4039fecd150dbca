"""The output of commands that a v1 agent runs itself, and reports in `_meta`."""

import json

import pytest

from tests.backends.agents import Puppet
from tests.support import logs
from tests.support.client import emit
from tests.support.databases import sql

ZED = {"_meta": {"terminal_output": True}}


def command(output="terminal_output", first="\x1b[32malpha\x1b[0m\n"):
    def report(name, fields=None, **more):
        meta = {name: {"terminal_id": "t", **(fields or {})}}
        return emit("tool_call_update", toolCallId="t", _meta=meta, **more)

    shown = [{"type": "terminal", "terminalId": "t"}]
    info = {"terminal_info": {"terminal_id": "t", "cwd": "/"}}
    return [
        emit("tool_call", toolCallId="t", title="make", content=shown, _meta=info),
        report(output, {"data": first}),
        report(output, {"data": "omega é\n"}),
        report("terminal_exit", {"exit_code": 3, "signal": None}, status="failed"),
    ]


def reported(client, name, since=0):
    metas = (update.get("_meta", {}) for update in client.updates(since=since))
    return [meta[name] for meta in metas if name in meta]


@pytest.mark.parametrize(
    ("offers", "output"), [(ZED, "terminal_output"), ({}, "terminal_output_delta")]
)
def test_a_v1_client_gets_them_as_sent(puppet, offers, output):
    client = puppet.host(1, offers)
    client.prompt(client.new_session(), *command(output))
    calls = [update for update in client.updates() if "toolCallId" in update]
    assert calls == [update for _, update in command(output)]


def test_every_client_and_reader_has_the_whole_output_and_the_exit_code(connect, tmp_path, db, cli):
    puppet, whole = Puppet(connect, tmp_path, db), "\x1b[32malpha\x1b[0m\nomega é\n"
    puppet.set(restore="none")
    zed, plain, v2 = puppet.host(1, ZED), puppet.host(1), puppet.host(2)
    session = zed.new_session()
    for watcher in (plain, v2):
        watcher.load(session)
    zed.prompt(session, *command())
    for watcher in (plain, v2):
        watcher.wait_update("tool_call_update", status="failed")
    for view in (plain.view(session), plain.load(session)):
        assert (
            "alpha\nomega é\n[exit 3]" in view.of("tool_call")[0]["content"][0]["content"]["text"]
        )
    for view in (v2.view(session), v2.load(session)):
        (terminal,) = view.of("terminal")
        assert (terminal["output"].decode(), terminal["exitStatus"]["exitCode"]) == (whole, 3)
    since = zed.mark()
    assert zed.load(session).of("tool_call")[0]["content"] == [
        {"type": "terminal", "terminalId": "t"}
    ]
    assert reported(zed, "terminal_output", since) == [{"terminal_id": "t", "data": whole}]
    assert [each["exit_code"] for each in reported(zed, "terminal_exit", since)] == [3]

    assert sql(db, "SELECT terminal_output, exit_code FROM acp_tool_calls") == [(whole, 3)]
    hits = json.loads(cli("search", "alpha omega", "--json", "--db", db).stdout)
    assert "terminal" in [hit["type"] for hit in hits]
    assert "│ alpha\n│ omega é\n└ exit 3" in cli("show", session, "--db", db).stdout
    for form in ("markdown", "html"):
        page = cli("export", session, "--format", form, "--db", db).stdout
        assert "alpha\nomega é" in page and "Exit code" in page
    v2.prompt(session, "next")
    assert "Output: alpha\nomega é\n\nExit code: 3" in puppet.handed_over
    assert logs.problems(db) == []


def test_chat_shows_them(puppet, cli, version):
    chat = ["chat", "--in-process", "--max-protocol", version, "--db", puppet.db]
    said = cli(*chat, "--", *puppet.command, input=json.dumps(command()) + "\n").stdout
    assert "│ alpha\n│ omega é\n└ exit 3" in said


def test_the_view_has_the_output_of_a_call_that_ends_with_a_summary(connect, tmp_path, db):
    client = Puppet(connect, tmp_path, db).host(1, ZED)
    client.prompt(
        client.new_session(), *command(), emit("tool_call_update", toolCallId="t", content=[])
    )
    assert sql(db, "SELECT exit_code FROM acp_tool_calls") == [(3,)]


def test_a_reused_terminal_id_is_another_terminal(puppet):
    client = puppet.host(1, ZED)
    session = client.new_session()
    client.prompt(session, *command(first="1"), *command(first="2"))
    client.prompt(session, *command(first="3"))
    outputs = sql(puppet.db, "SELECT terminal_output FROM acp_tool_calls ORDER BY seq")
    assert outputs == [(f"{number}omega é\n",) for number in "123"]
