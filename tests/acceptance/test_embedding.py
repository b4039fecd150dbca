"""The default backend, and a host embedded in a short program."""

import sys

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
