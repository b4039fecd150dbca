"""The main job with default settings: prompt, kill mid-answer, load, go on.

`python -m tests.support.main_job PROGRAM` runs it on an installed `acp-host`, away from the
checkout and from the user's own data.
"""

import contextlib
import os
import sys
import tempfile

from tests.support.client import Client
from tests.support.wires import ProcessWire


def run_main_job(program, directory):
    @contextlib.contextmanager
    def host(version):
        wire = ProcessWire([*program, "stdio", "--in-process"], cwd=directory)
        with contextlib.closing(Client(wire, directory)) as client:
            try:
                yield client.initialize(version)
            finally:
                sys.stderr.write(wire.stderr)

    with host(1) as client:
        session = client.new_session()
        assert "first words" in client.prompt(session, "first words")
        turn = client.start_prompt(session, "many more words " * 2000)
        client.wait_update("agent_message_chunk", turn.since)
    seen = "".join(client.view(session).texts())

    with host(2) as client:
        assert [row["sessionId"] for row in client.list_sessions()] == [session]
        assert "".join(client.load(session).texts()).startswith(seen)
        assert "last words" in client.prompt(session, "last words")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.clear()
        os.environ.update(HOME=home, PATH=os.defpath)
        run_main_job(sys.argv[1:], home)
    print("The main job runs.")
