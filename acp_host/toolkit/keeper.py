"""A program that stands between the host and an agent, so that nothing outlives either.

    keeper.py LIFELINE EXECUTABLE ARGV...

Only the host holds the other end of the LIFELINE pipe, so it closes however the host ends. Then,
or when the agent exits, the agent and all that it started are ended. This file is run with
`python -I -S`, so it uses the standard library alone.
"""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

_GRACE = 1.0  # seconds to exit after the end of input, and as long again after SIGTERM
_POLL = 0.01
_PIPE_SIZE = 1024 * 1024
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _descendants() -> list[int]:
    """Empty without /proc, where the process group is all that can be reached."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, ())
    return found[1:]


class _Family:
    def __init__(self, agent: int) -> None:
        self.agent = agent
        self.status: int | None = None

    def reap(self) -> bool:
        """Collect those that have exited. Returns whether any is left."""
        try:
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] == self.agent:
                    self.status = os.waitstatus_to_exitcode(exited[1])
        except ChildProcessError:
            return False
        return True

    def end(self) -> None:
        deadline = time.monotonic() + _GRACE
        while self.reap() and self.status is None and time.monotonic() < deadline:
            time.sleep(_POLL)
        self._signal(signal.SIGTERM)
        deadline = time.monotonic() + _GRACE
        while self.reap() and time.monotonic() < deadline:
            time.sleep(_POLL)
        # Again and again, as they may still be forking; but another user's cannot be killed.
        deadline = time.monotonic() + _GRACE
        self._signal(signal.SIGKILL)
        while self.reap() and time.monotonic() < deadline:
            time.sleep(_POLL)
            self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        for target in (-self.agent, *(_descendants() if self.reap() else ())):
            with suppress(OSError):
                if target < 0 or os.getpgid(target) != self.agent:
                    os.kill(target, number)


def main(lifeline: int, executable: str, argv: list[str]) -> None:
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a daemon that the agent starts becomes our child
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # a larger pipe means fewer wake-ups
            fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    try:
        agent = subprocess.Popen(
            argv,
            executable=executable,
            process_group=0,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(f"Cannot run {executable}: {error.strerror}", file=sys.stderr)
        sys.exit(126)
    os.close(0)
    os.close(1)
    family = _Family(agent.pid)
    while family.reap() and family.status is None:
        if lifeline in select.select([lifeline, signals], [], [])[0]:
            break
        if set(os.read(signals, 4096)) != {signal.SIGCHLD}:
            break
    family.end()
    status = 1 if family.status is None else family.status
    os._exit(status if status >= 0 else 128 - status)  # as a shell reports a signal


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
