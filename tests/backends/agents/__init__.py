"""Agents for the tests to wrap.

puppet.py    raw JSON-RPC in either version; a prompt says what it does, faults included
on_sdk*.py   one short conversation on the official Python SDK, in v1 and v2

tests/node/agent.mjs holds that conversation on the official TypeScript SDK.
"""

import json
import os
import sys
from pathlib import Path

from tests.support.processes import stdio_command
from tests.support.wires import ProcessWire

HERE = Path(__file__).parent


class Puppet:
    """Starts hosts that wrap puppet.py, and reads what it was sent."""

    def __init__(self, connect, folder, db=None):
        self._connect, self.folder = connect, folder
        self.db = db or str(folder / "sessions.db")
        self.command = [sys.executable, "-S", str(HERE / "puppet.py"), str(folder)]
        self.set()

    def set(self, **settings):
        """How it behaves from its next start on. See `SETTINGS` in puppet.py."""
        (self.folder / "puppet.json").write_text(json.dumps(settings))

    def host(self, version=2, capabilities=None, *, arguments=(), env=None):
        command = stdio_command(self.db, "--", *self.command, *arguments, backend=None)
        return self._connect(ProcessWire(command, env, cwd=self.folder), version, capabilities)

    def has(self, session, *prompts, cwd=None, title=None, at=None):
        """Give it turns of its own, as if made in its terminal. `at` is in seconds since 1970."""
        with (self.folder / session).open("a") as memory:
            memory.writelines(f"{json.dumps(prompt)}\n" for prompt in prompts)
        (listed := self.folder / f"{session}.cwd").write_text(str(cwd or self.folder))
        if at:
            os.utime(listed, (at, at))
        if title:
            (self.folder / f"{session}.title").write_text(title)
        return session

    def stored(self):
        """Every byte of the database."""
        return b"".join(p.read_bytes() for p in self.folder.glob("sessions.db*") if p.is_file())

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
