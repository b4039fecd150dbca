"""A network namespace with only loopback and the model, and an environment made from nothing."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.needs import why_not_installed
from tests.support.processes import ACP_HOST
from tests.support.waiting import PATIENCE

HERE = Path(__file__).parent
MODULES = HERE / "node_modules"
NAMES = {
    "claude": "@agentclientprotocol/claude-agent-acp",
    "codex": "@agentclientprotocol/codex-acp",
    "opencode": "OpenCode",
}

_AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
_ADMIN_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_UNSHARE = ["unshare", "--net", *_AS_ROOT, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@functools.cache
def why_not():
    """None if the agents can run here."""
    if not all(shutil.which(program, path=_ADMIN_PATH) for program in ("node", "unshare", "ip")):
        return "Node, unshare or ip is not installed"
    version = subprocess.run(["node", "--version"], capture_output=True, text=True).stdout
    if int(version[1:].partition(".")[0]) < 26:
        return "The tests need Node 26 or later"
    if subprocess.run(
        [*_UNSHARE, "true"], env={"PATH": _ADMIN_PATH}, capture_output=True
    ).returncode:
        return "This user cannot make a network namespace"
    return why_not_installed(HERE)


def command_of(agent):
    if agent == "opencode":  # its launcher is made by an install script, and none is run
        return [
            str(min(MODULES.glob("opencode-linux-*/bin/opencode"), key=lambda p: len(str(p)))),
            "acp",
        ]
    return [str(MODULES / ".bin" / NAMES[agent].partition("/")[2])]


class Sandbox:
    def __init__(self, folder):
        self.db = str(folder / "sessions.db")
        self._log = folder / "model.jsonl"
        self._model = subprocess.Popen(
            [*_UNSHARE, sys.executable, HERE / "model.py", self._log],
            env={"PATH": _ADMIN_PATH, "HOME": os.environ["HOME"]},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.url = f"http://127.0.0.1:{int(self._model.stdout.readline())}"
        self._environment = _environment(self.url, folder)

    def inside(self, command):
        user = ["--user", "--preserve-credentials"] if _AS_ROOT else []
        enter = ["nsenter", "--target", str(self._model.pid), "--net", *user]
        return [*enter, "env", "-i", *map("=".join, self._environment.items()), *command]

    def host_command(self, *arguments):
        return [*ACP_HOST, arguments[0], "--db", self.db, *arguments[1:]]

    def cli(self, *arguments, cwd=None, input="", check=True):
        command = self.inside(self.host_command(*arguments))
        done = subprocess.run(
            command, cwd=cwd, input=input, capture_output=True, text=True, timeout=2 * PATIENCE
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout

    @property
    def last_request(self):
        """The `path` of the model's latest request, and what was `said` in it."""
        return json.loads(self._log.read_text().splitlines()[-1])

    def close(self):
        if os.path.exists(self.db):
            self.cli("stop")
        self._model.communicate(timeout=PATIENCE)


def _environment(url, folder):
    home = Path.home()
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(f"""
model = "gpt-5.5"
model_provider = "local"
check_for_update_on_startup = false
analytics.enabled = false
model_providers.local = {{ name = "local", base_url = "{url}/v1", env_key = "LOCAL_KEY" }}
""")
    opencode = {
        "model": "anthropic/claude-sonnet-5-5",
        "provider": {
            "anthropic": {
                "options": {"baseURL": f"{url}/v1", "apiKey": "not-a-key"},
            }
        },
        "permission": {"*": "ask"},
    }
    unwanted = ("AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH")
    return {
        "HOME": str(home),
        "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin",
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "TMPDIR": str(folder),
        "XDG_RUNTIME_DIR": os.environ["XDG_RUNTIME_DIR"],
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "not-a-key",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "LOCAL_KEY": "not-a-key",
        "INITIAL_AGENT_MODE": "read-only",
        "NO_BROWSER": "1",
        "OPENCODE_CONFIG_CONTENT": json.dumps(opencode),
        **{f"OPENCODE_DISABLE_{name}": "1" for name in unwanted},
    }
