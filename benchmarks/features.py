"""Adopting, rewinding and redacting, and a published agent with and without the host."""

import os
import subprocess
import sys
import time
from contextlib import closing
from unittest import mock

from benchmarks.rig import ACP_HOST
from tests.real_agents.editor import Editor
from tests.real_agents.sandbox import Sandbox, why_not
from tests.support.databases import sql


def adoption(rig):
    for threads in (rig.size(10), rig.size(1000)):
        db, agent = rig.sqlite(), [sys.executable, "-m", "benchmarks.agents.threads"]
        seconds, _ = rig.run("import", "--db", db, "--", *agent, str(threads), "5")
        assert sql(db, "SELECT count(*) FROM acp_turns") == [(threads * 5,)]
        rig.report(f"adopting {threads:,} threads of 5 turns", f"{seconds:.1f} s")


def corrections(rig):
    for turns in (20, max(20, rig.size(2000))):
        db = rig.sqlite()
        with rig.in_process(db) as client:
            named = {"sessionId": client.new_session()}
            for _ in range(turns):
                client.turn(named["sessionId"], chunks=100)
            rewinds = [
                client.timed_request("_session/rewind", **named, cursorId=prompt["cursorId"])[0]
                for prompt in client.request("_acp_host/prompts", **named)["prompts"][:-6:-1]
            ]
        assert sql(db, "SELECT count(*) FROM acp_turns WHERE rewound") == [(5,)]
        rig.report(f"a rewind in {turns:,} turns", f"{sorted(rewinds)[2] * 1000:.0f} ms")
        command = [ACP_HOST, "redact", named["sessionId"], "--yes", "--db", db]
        start = time.perf_counter()
        subprocess.run(command, env=rig.env, input=b"chunks", capture_output=True, check=True)
        seconds = time.perf_counter() - start
        assert not sql(db, "SELECT 1 FROM acp_messages WHERE text LIKE '%chunks%'")
        rig.report(f"a redaction in {turns:,} turns of 100 chunks", f"{seconds:.1f} s")


def claude(rig):
    """Its model is a mock that answers at once, so the host's share is as large as it can be."""
    if reason := why_not():
        raise SystemExit(f"claude-agent-acp cannot run here: {reason}")
    (home := rig.folder / "home").mkdir()
    (project := home / "project").mkdir()
    private = {"HOME": str(home), "XDG_RUNTIME_DIR": str(home)}
    with mock.patch.dict(os.environ, private), closing(Sandbox(home)) as sandbox:
        sessions = {}

        def in_editor(wrapped, work):
            start = time.perf_counter()
            editor = Editor(sandbox, "claude", 1, project, wrapped)
            try:
                work(editor, wrapped)
                return time.perf_counter() - start
            finally:
                editor.quit()

        def code(editor, wrapped):
            sessions[wrapped] = editor.begin()
            assert editor.do(sessions[wrapped], "build")["stopReason"] == "end_turn"

        def reopen(editor, wrapped):
            assert editor.load(sessions[wrapped]).texts()[-1] == "Done with build."

        def from_cold(work):
            sandbox.cli("stop", check=False)
            return in_editor(True, work)

        bare, wrapped = rig.medians(lambda: in_editor(False, code), lambda: from_cold(code))
        result = f"{wrapped:.2f} s from cold; the bare agent {bare:.2f} s"
        rig.report("claude-agent-acp: start, and a turn that reads, edits and runs", result)
        bare, cold, warm = rig.medians(
            lambda: in_editor(False, reopen),
            lambda: from_cold(reopen),
            lambda: in_editor(True, reopen),
        )
        result = f"{bare / warm:.0f} x as fast with the host up, {bare / cold:.1f} x from cold"
        rig.report("claude-agent-acp: reopening a thread", f"{result}; bare {bare * 1000:.0f} ms")
