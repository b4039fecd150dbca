"""The default backend, and a host embedded in a short program."""

import sys

import pytest

from acp_host import Host
from acp_host.testing import connect as connect_in_memory
from tests.support.main_job import run_main_job
from tests.support.processes import ACP_HOST
from tests.support.wires import ProcessWire

PROGRAM = """
from acp_host import Host, Turn

async def reply(turn: Turn) -> None:
    if await turn.approve("Shout it back?"):
        await turn.say(turn.text.upper())
    await turn.emit({"sessionUpdate": "usage_update", "used": 12, "size": 8000})

Host(reply, db="sessions.db").run_stdio()
"""


def test_the_main_job_runs_with_default_settings_in_a_private_file(home, tmp_path):
    run_main_job(ACP_HOST, tmp_path)
    files = list((home / "data").rglob("*.db*"))
    assert files
    assert [file for file in files if file.stat().st_mode & 0o077] == []


def test_a_function_is_a_whole_agent(connect, tmp_path, version):
    def start():
        return connect(ProcessWire([sys.executable, "-c", PROGRAM], cwd=tmp_path), version)

    client = start()
    session = client.new_session()
    turn = client.start_prompt(session, "hello")
    client.choose(client.asked(), "allow_once")
    assert turn.text() == "HELLO"
    client.wire.end_input()
    assert client.wire.wait() == 0

    replay = start().load(session)
    assert replay.messages == [("user", "hello"), ("agent", "HELLO")]
    assert replay.usage == {"used": 12, "size": 8000}


def test_echo_says_what_it_is_and_shows_a_thought_a_tool_and_a_question(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version, backend=None)
    session = client.new_session()
    assert "echo backend" in client.prompt(session, "hello")
    assert client.prompt(session, "/think one") == "one"
    assert client.prompt(session, "/tool two words") == "two words"
    turn = client.start_prompt(session, "/ask three")
    client.choose(client.asked(), "allow_once")
    assert turn.text() == "THREE"
    view = client.view(session)
    assert len(view.of("thought")) == 1
    assert view.of("tool_call")[0]["rawOutput"] == {"words": 2}


@pytest.mark.anyio
async def test_in_memory_clients_test_a_backend_and_idle_sessions_leave_memory(sqlite_db, home):
    async def shout(turn):
        await turn.say(turn.text.upper() if await turn.approve("Shout?") else "no")

    async with Host(shout, sqlite_db) as host:
        async with connect_in_memory(host, cwd=home) as client:
            assert (await client.prompt("hello")).text == "no"
            client.allow = True
            assert (await client.prompt("hello")).text == "HELLO"
            assert client.session_id in host.sessions
        await host.changed.until(lambda: host.idle)
        assert host.sessions == {}

        async with connect_in_memory(host, cwd=home) as later:
            assert (await later.resume(client.session_id)).text == "noHELLO"
