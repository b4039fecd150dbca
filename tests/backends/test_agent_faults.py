"""Agents that are missing, crash, hang or misbehave, and what is left when the host ends."""

import os
import signal
import sys

import pytest

from acp_host import Caller, Host, RpcError
from acp_host.backends.agent import WrappedAgent
from acp_host.protocol.jsonrpc import Request, parse
from acp_host.testing import connect as connect_in_memory
from tests.support.client import emit, initialize_params
from tests.support.waiting import eventually


def failure(client, session, *parts):
    return client.start_prompt(session, *parts).outcome()["error"]["message"]


def test_a_missing_agent_stops_only_prompts(puppet, version):
    client = puppet.host(version)
    session = client.new_session()
    client.prompt(session, "hi")
    client.kill()
    puppet.command = ["no-such-agent"]
    client = puppet.host(version)
    assert len(client.list_sessions()) == 1
    assert client.load(session).texts() == ["heard: hi"]
    assert "no-such-agent could not be started" in failure(client, session, "hi")
    assert "PATH" in client.start("session/new", client.setup_params()).error()["message"]


def test_a_bad_start_gives_the_end_of_stderr(puppet):
    puppet.set(start="crash")
    client = puppet.host()
    message = client.start("session/new", client.setup_params()).error()["message"]
    assert "exited with status 3" in message and message.endswith("filler\nlast words")
    assert "first words" not in message
    puppet.set()
    assert client.prompt(client.new_session(), "hi") == "heard: hi"


@pytest.mark.anyio
async def test_an_agent_that_hangs_at_start_is_ended(puppet, offspring):
    puppet.set(start="hang")
    backend = WrappedAgent(puppet.command, start_timeout=1)
    async with connect_in_memory(backend) as client:
        with pytest.raises(
            RpcError, match=r"(?s)did not answer initialize.*not ACP: Welcome.*last words"
        ):
            await client.new_session()
        assert not offspring.alive()
        puppet.set()
        backend.start_timeout = 60
        assert (await client.prompt("hi")).text == "heard: hi"


def test_a_crash_in_a_turn_ends_it_and_the_next_prompt_works(puppet, agent_version):
    client = puppet.host()
    session = client.new_session()
    call = emit("tool_call_update", toolCallId="t", title="Run", status="in_progress")
    assert "out of cheese" in failure(
        client, session, ("say", "So"), call, ("crash", "out of cheese")
    )
    assert client.view(session).texts() == ["So"]
    assert client.view(session).of("tool_call")[0]["status"] == "failed"
    assert client.prompt(session, "again").endswith("heard: again")


def test_a_misshapen_update_is_skipped(puppet):
    client = puppet.host()
    steps = [
        emit("tool_call", title="No ID"),
        ("send", {"method": "session/update", "params": [1]}),
    ]
    assert client.prompt(client.new_session(), *steps, ("say", "fine")) == "fine"


def test_an_agent_that_ignores_a_cancel_is_replaced_but_keeps_its_other_sessions(
    puppet, shared_host, gate, offspring
):
    host = shared_host(puppet.db, agent={"command": puppet.command}, cancel_deadline=0.1)
    client, held = host.join(2), gate()
    session, other = client.new_session(), client.new_session()
    first = int(client.prompt(session, ("pid",)))
    turn = client.start_prompt(session, held.step, ("say", "too late"))
    held.wait_until_reached()
    client.cancel(session)
    assert turn.stop_reason() == "cancelled"
    assert client.prompt(session, "next").endswith("heard: next")
    assert int(client.prompt(other, ("pid",))) == first
    client.request("session/close", {"sessionId": other})
    eventually(lambda: first not in offspring.alive())


def test_a_session_that_does_not_open_in_time_fails_alone(puppet, shared_host, gate):
    puppet.set(can=["list"], gates={"session/load": str(gate().path)})
    client = shared_host(puppet.db, agent={"command": puppet.command, "start_timeout": 2}).join(1)
    session = client.new_session()
    before = client.prompt(session, ("pid",))
    assert "did not answer session/load" in client.start_load(puppet.has("old")).error()["message"]
    assert client.prompt(session, ("pid",)) == before


def test_an_agent_that_has_lost_its_session_is_not_the_hosts_loss(puppet):
    client = puppet.host(1)
    session = client.new_session()
    assert client.start_prompt(session, ("fail", -32002, "Who?")).error()["code"] == -32603
    assert client.prompt(session, "next").endswith("heard: next")


@pytest.mark.parametrize("fault", ["crash", "fail"])
def test_secrets_stay_out_of_errors_and_the_log(puppet, fault):
    secrets = ["env-s3cret-1", "mcp-s3cret-2", "header-s3cret-3", "argument-s3cret-4"]
    servers = [
        {"name": "a", "command": "/a", "args": [], "env": [{"name": "A", "value": secrets[1]}]},
        {"type": "http", "name": "b", "url": "http://127.0.0.1/"}
        | {"headers": [{"name": "Authorization", "value": f"Bearer {secrets[2]}"}]},
    ]
    client = puppet.host(1, arguments=["--api-key", secrets[3]], env={"ODD_NAME": secrets[0]})
    session = client.new_session(mcpServers=servers)
    (puppet.folder / "leak").write_text(f"Rejected {' and '.join(secrets)}.")
    message = failure(client, session, ("leak", fault))
    assert message.endswith("Rejected [hidden] and [hidden] and [hidden] and [hidden].")
    client.kill()
    stored = puppet.stored()
    assert b"Rejected" in stored and b"s3cret" not in stored
    assert "s3cret" not in client.wire.stderr


def test_the_agent_gets_the_editors_environment_but_not_the_hosts_settings(puppet):
    client = puppet.host(env={"MINE": "kept", "ACP_HOST_DB": "overridden.db"})
    session = client.new_session()
    assert client.prompt(session, ("variable", "MINE")) == '"kept"'
    assert client.prompt(session, ("variable", "ACP_HOST_DB")) == "null"


@pytest.mark.anyio
async def test_the_command_is_found_on_the_editors_path(puppet, tmp_path):
    script = tmp_path / "bin" / "my-agent"
    script.parent.mkdir()
    script.write_text(f"#!/bin/sh\nexec {' '.join(puppet.command)}\n")
    script.chmod(0o755)
    editor = Caller.this_user({**os.environ, "PATH": str(script.parent)})
    frames = []

    async def send(data, session_id):
        frames.append(data)

    async with Host(WrappedAgent(["my-agent"]), puppet.db) as host, host.connect(send, editor) as c:
        await c.receive(Request(1, "initialize", initialize_params(2)))
    assert parse(frames[0]).result["info"]["name"] == "puppet"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a daemon be traced")
@pytest.mark.parametrize("ending", ["kill", "kill-group", "end-input", "close", "crash"])
def test_nothing_that_the_agent_started_is_left(puppet, offspring, ending):
    client = puppet.host()
    session = client.new_session()
    client.prompt(session, ("breed",))
    host = client.wire.process.pid
    eventually(lambda: list(offspring.alive().values()).count("sleep 600 ") == 2)
    match ending:
        case "kill":
            client.kill()
        case "kill-group":
            os.killpg(host, signal.SIGKILL)
        case "end-input":
            client.wire.end_input()
            assert client.wire.wait() == 0
        case "close":
            client.request("session/close", {"sessionId": session})
        case "crash":
            assert "status 3" in failure(client, session, ("crash", "bye"))
    eventually(lambda: offspring.alive().keys() <= {host}, "every descendant to end")
    assert "Traceback" not in client.wire.stderr


def test_stop_gives_up_on_a_session_that_is_slow_to_reopen(puppet, gate):
    client = puppet.host(1)
    client.prompt(session := client.new_session(), "one")
    client.kill()
    puppet.set(gates={"session/load": str((held := gate()).path)})
    client = puppet.host(1)
    client.load(session)
    waiting = client.start_prompt(session, "two")
    held.wait_until_reached()
    client.cancel(session)
    assert waiting.was_dropped()
    eventually(lambda: puppet.heard("$/cancel_request"))
    held.open()
    assert client.prompt(session, "three") == "heard: three"
