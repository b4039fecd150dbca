"""Agents for the tests to wrap.

puppet.py    raw JSON-RPC in either version; a prompt says what it does, faults included
on_sdk*.py   one short conversation on the official Python SDK, in v1 and v2

tests/node/agent.mjs holds that conversation on the official TypeScript SDK.
"""

import json
import sys
from pathlib import Path

from tests.support.processes import stdio_command
from tests.support.wires import ProcessWire

HERE = Path(__file__).parent


class Puppet:
    """Starts hosts that wrap puppet.py, and reads what it was sent."""

    def __init__(self, connect, folder):
        self._connect, self.folder = connect, folder
        self.db = folder / "sessions.db"
        self.command = [sys.executable, "-S", str(HERE / "puppet.py"), str(folder)]
        self.set()

    def set(self, **settings):
        """How it behaves from its next start on. See `SETTINGS` in puppet.py."""
        (self.folder / "puppet.json").write_text(json.dumps(settings))

    def host(self, version=2, capabilities=None, *, arguments=(), env=None):
        command = stdio_command(self.db, "--", *self.command, *arguments, backend=None)
        return self._connect(ProcessWire(command, env, cwd=self.folder), version, capabilities)

    def heard(self, method):
        """The params of each message of this method that any run of it has received."""
        log = self.folder / "heard.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [m.get("params") for m in map(json.loads, lines) if m.get("method") == method]

    @property
    def handed_over(self):
        """The history that came with its latest prompt, or None."""
        first = self.heard("session/prompt")[-1]["prompt"][0]["text"]
        return first if "<history>" in first else None
