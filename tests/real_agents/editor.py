"""A client that advertises what Zed does, and the transcript that it would show."""

import json
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

from tests.real_agents.sandbox import command_of
from tests.support.client import PERMISSION, Client
from tests.support.view import View
from tests.support.wires import ProcessWire

_FORMS = {"elicitation": {"form": {}, "url": {}}}
CAPABILITIES = {
    1: {
        "fs": {"readTextFile": True, "writeTextFile": True},
        "terminal": True,
        "auth": {"terminal": True},
        "session": {"configOptions": {"boolean": {}}},
        "_meta": {"terminal_output": True, "terminal-auth": True},
        **_FORMS,
    },
    2: {"auth": {"terminal": {}}, **_FORMS},
}
_RANDOM = re.compile(r"\b[a-z]+_[0-9A-Za-z]{20,}|[0-9a-f]{8}-[0-9a-f-]{27}")
_TIMING = re.compile(r'("\w*(?:Ms|_ms|At)": )[^,}]+')


class Editor(Client):
    def __init__(self, sandbox, agent, version, cwd, wrapped):
        command = command_of(agent)
        command = sandbox.host_command("stdio", "--", *command) if wrapped else command
        super().__init__(ProcessWire(sandbox.inside(command), cwd=cwd), cwd)
        self.validates = False
        self.choice = "allow_once"
        self.handlers = {
            PERMISSION: self._choose,
            "fs/read_text_file": lambda params: {"content": Path(params["path"]).read_text()},
            "fs/write_text_file": self._write,
        }
        self.initialize(version, CAPABILITIES[version])
        self._asks_first = agent == "claude"

    def begin(self):
        """A new session, in which the agent asks before it acts."""
        session = self.new_session()
        if self._asks_first:
            self.configure(session, "mode", "default")
        return session

    def do(self, session, plan):
        """Run one of the model's plans, and return how the turn ended."""
        return self.start_plan(session, plan).outcome()

    def start_plan(self, session, plan):
        return self.start_prompt(session, f"Please #{plan}!{self.cwd}")

    def quit(self):
        with suppress(ProcessLookupError):
            os.killpg(self.wire.process.pid, signal.SIGKILL)
        self.close()

    def transcript(self, session):
        """With terminals in one form, and each permission's subject applied to its call."""
        view, terminals = View(self.version), {}
        for frame in self.frames:
            params = frame.get("params") or {}
            if params.get("sessionId") != session:
                continue
            update = params.get("update")
            if frame["method"] == PERMISSION:
                call = params.get("toolCall") or params["subject"].get("toolCall")
                update = call and call | {"sessionUpdate": "tool_call_update"}
            if update:
                view.apply(_without_output(update, terminals))
        for entry in view.of("terminal"):
            entry["output"] = entry.get("output", b"").decode()
        return [*view.entries, *terminals.values()]

    def plain(self, value):
        """Less what differs between any two runs."""
        text = json.dumps(value).replace(self.cwd, "PROJECT").replace(self.cwd[1:], "PROJECT")
        return json.loads(_TIMING.sub(r"\1null", _RANDOM.sub("ID", text)))

    def _choose(self, params):
        kinds = {option["kind"]: option["optionId"] for option in reversed(params["options"])}
        return {"outcome": {"outcome": "selected", "optionId": kinds[self.choice]}}

    def _write(self, params):
        Path(params["path"]).write_text(params["content"])
        return {}


def _without_output(update, terminals):
    """Gather what a v1 update's `_meta` says of a terminal, as Zed does."""
    meta = dict(update.get("_meta") or {})
    if info := meta.pop("terminal_info", None):
        terminals.setdefault(info["terminal_id"], {"type": "terminal", "output": "", **info})
    if output := meta.pop("terminal_output", None):
        terminals[output["terminal_id"]]["output"] += output["data"]
    if ending := meta.pop("terminal_exit", None):
        terminals[ending["terminal_id"]]["exitStatus"] = {"exitCode": ending["exit_code"]}
    return update | {"_meta": meta} if update.get("_meta") else update
