"""Running the command line, and finding the processes that a test left behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support import forking
from tests.support.waiting import PATIENCE

ACP_HOST = [sys.executable, "-m", "acp_host"]
SCRIPTED = "tests.support.backends:scripted"


def stdio_command(db, *options, backend=SCRIPTED):
    """The arguments of an in-process host. `backend=None` leaves the choice to `options`."""
    choice = ["--backend", backend] if backend else []
    return [*ACP_HOST, "stdio", "--in-process", "--db", str(db), *choice, *map(str, options)]


def run(command, input="", env=None, **popen):
    """Like `subprocess.run`, with text captured, and `env` added to this process's."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, env = [*map(str, command)], {**os.environ, **(env or {})}
    with forking.start(command, env=env, encoding="utf-8", **pipes, **popen) as process:
        try:
            output = process.communicate(input, PATIENCE)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def run_cli(*args, status=0, **options):
    """Run `acp-host ARGS` to its end and check its exit status, unless that is None."""
    done = run([*ACP_HOST, *args], **options)
    assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def process_ids():
    """Every process. Empty where there is no /proc, which turns the leak check off."""
    return {int(entry.name) for entry in Path("/proc").glob("[0-9]*")}


class Offspring:
    """The processes that one test started, however detached: they inherit its own HOME."""

    def __init__(self, home):
        self._mark = os.fsencode(f"HOME={home}")
        self._older = process_ids()

    def alive(self):
        """Their command lines by process ID."""
        forked = [each for each in list(forking.running.values()) if each.poll() is None]
        found = {each.pid: " ".join(each.args) for each in forked if each.pid not in self._older}
        for pid in process_ids() - self._older:
            with contextlib.suppress(OSError):
                if self._mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    found[pid] = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
        return found

    def kill_stragglers(self, grace=10):
        """Give them time to exit, then kill and return those that did not."""
        deadline = time.monotonic() + grace
        while (left := self.alive()) and time.monotonic() < deadline:
            time.sleep(0.02)
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return left
