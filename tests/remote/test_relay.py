"""`acp-host stdio --url`."""

import json
import socket
import threading

import pytest
from websockets.sync.server import serve as serve_websockets

from tests.remote.test_streamable import request
from tests.support.client import blocks, counted, initialize_params
from tests.support.processes import ACP_HOST
from tests.support.wires import ProcessWire


def lines(*messages):
    return "".join(json.dumps(message) + "\r\n\n" for message in messages)


INITIALIZE = request("initialize", **initialize_params(1))


@pytest.fixture
def editor(connect):
    def start(url, token, *options, version=2, **env):
        command = [*ACP_HOST, "stdio", "--url", url, *options]
        return connect(ProcessWire(command, {"ACP_HOST_TOKEN": f"{token}\r\n", **env}), version)

    return start


def test_an_editor_works_through_it_and_finds_its_answer_after_a_restart(
    server, editor, version, gate
):
    first, held = editor(server.url, server.token(), version=version), gate()
    session = first.new_session()
    first.start_prompt(session, ("count", 0, 2000), held.step, ("approve", "Go?"))
    held.wait_until_reached()
    first.kill()

    second = editor(server.base.replace("http", "WS") + "/", server.token(), version=version)
    second.load(session)
    held.open()
    second.choose(second.asked(), "allow_once")
    second.wait_text(counted(0, 2000) + "true")
    second.wire.end_input()
    assert (second.wire.wait(), second.wire.stderr) == (0, "")


def test_a_script_gets_every_answer_after_its_input_ends(cli, server, tmp_path):
    session = server.join().new_session()
    script = lines(
        INITIALIZE,
        request("session/load", sessionId=session, cwd=str(tmp_path), mcpServers=[]),
        request("session/prompt", sessionId=session, prompt=blocks(("count", 0, 500))),
    )
    env = {"ACP_HOST_URL": server.url, "ACP_HOST_TOKEN": server.token()}
    done = cli("stdio", input=f"\ufeff{script}oops", env=env)
    answers = {f["id"]: f for f in map(json.loads, done.stdout.splitlines()) if "id" in f}
    assert answers["session/prompt"]["result"] == {"stopReason": "end_turn"}
    assert answers[None]["error"]["code"] == -32700


def test_chat_works_through_it(cli, server, tmp_path):
    env = {"ACP_HOST_TOKEN": server.token()}
    done = cli("chat", "--url", server.url, input="hello\n", env=env, cwd=tmp_path)
    assert "heard: hello" in done.stdout
    assert len(server.join().list_sessions()) == 1


def test_remote_dir_stands_in_for_the_editors_directory(server, editor, tmp_path):
    client = editor(server.url, server.token(), "--remote-dir", str(tmp_path))
    client.cwd = "/on/the/laptop"
    session = client.new_session()
    assert json.loads(client.prompt(session, ("report", "cwd"))) == str(tmp_path)
    assert len(client.list_sessions(cwd=client.cwd)) == 1


def test_mcp_secrets_stay_on_the_editors_machine(cli):
    received = []
    env = [{"name": "KEY", "value": "hunter2"}]
    tools = [{"name": "notes", "command": "/notes", "args": ["hunter2"], "env": env}]
    with serve_websockets(lambda link: received.append(link.recv()), "127.0.0.1", 0) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{mock.socket.getsockname()[1]}"
        script = lines(request("session/new", cwd="/", mcpServers=tools))
        cli("stdio", "--url", url, input=script, env={"ACP_HOST_TOKEN": "t"}, status=1)
    assert "notes" in received[0] and "hunter2" not in received[0]


def test_the_editor_is_told_why_it_cannot_connect(cli, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for url, token, cause in [
            (server.url, "", "Set ACP_HOST_TOKEN"),
            (server.url, "acph_wrong", "401: The token is unknown"),
            (nowhere, "acph_wrong", "Cannot connect"),
        ]:
            env = {"ACP_HOST_TOKEN": token}
            done = cli("stdio", "--url", url, input=lines(INITIALIZE), env=env, status=1)
            assert cause in json.loads(done.stdout)["error"]["message"] and cause in done.stderr
            assert "acph_wrong" not in done.stdout + done.stderr


def test_open_requests_fail_with_the_reason_when_the_connection_ends(cli, server, editor):
    client = editor(server.url, server.token(), version=1)
    turn = client.start_prompt(client.new_session(), ("say", "hi"), ("hang",))
    client.wait_text("hi")
    cli("token", "revoke", "ada", "--db", server.db)
    assert "revoked" in turn.error()["message"]
    assert client.wire.wait() == 1


def test_a_certificate_must_be_trusted(serve, sqlite_db, certificate, editor):
    server = serve(sqlite_db, *certificate.options)
    wary = editor(server.url, server.token(), version=None)
    assert "CERTIFICATE_VERIFY_FAILED" in wary.start("initialize").error()["message"]
    assert editor(server.url, server.token(), SSL_CERT_FILE=certificate.path).new_session()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--url", "localhost:8765"], "give the host's URL"),
        (["--url", "ws://ada:hunter2@localhost"], "ACP_HOST_TOKEN"),
        (["--url", "ws://localhost", "--backend", "echo"], "for the remote host to choose"),
    ],
)
def test_bad_usage(cli, options, cause):
    said = cli("stdio", *options, status=2).stderr
    assert cause in said and "hunter2" not in said
