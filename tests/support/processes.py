"""Running the command line, and finding the processes that a test left behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support.waiting import PATIENCE

ACP_HOST = [sys.executable, "-m", "acp_host"]
SCRIPTED = "tests.support.backends:scripted"


def stdio_command(db, *options, backend=SCRIPTED):
    """The arguments of an in-process host. `backend=None` leaves the choice to `options`."""
    choice = ["--backend", backend] if backend else []
    return [*ACP_HOST, "stdio", "--in-process", "--db", str(db), *choice, *map(str, options)]


def run_cli(*args, status=0, input="", env=None, **popen):
    """Run `acp-host ARGS` to its end and check its exit status, unless that is None."""
    done = subprocess.run(
        [*ACP_HOST, *map(str, args)],
        input=input,
        env={**os.environ, **(env or {})},
        capture_output=True,
        encoding="utf-8",
        timeout=PATIENCE,
        **popen,
    )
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
        found = {}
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
