"""Starts `python -m MODULE` by forking a process that has done the imports already.

The tests start thousands of hosts, and importing is most of what each costs. The result is still a
process of its own, which can be signalled and killed. Any other command, or one whose environment
would change how Python starts, is run in the ordinary way.
"""

import asyncio
import atexit
import contextlib
import fcntl
import gc
import importlib
import json
import os
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULES = (
    "acp_host",
    "tests.support.shared_host",
    "tests.support.stores",
    "tests.proof.faults_command",
)
LIBRARIES = ("alembic.command", "psycopg", "sqlalchemy.dialects.postgresql", "uvicorn")
# These would make every fork slower, and count in its memory. Each is for the commands that have
# one of its words, and is named as its backend is.
EXTRAS = {
    "model": (
        ("model", "unattended.agent"),
        ("pydantic_ai.models.anthropic", "pydantic_ai.models.openai"),
    ),
    "langgraph": (("on_langgraph",), ("langchain.agents",)),
    "openai_agents": (("on_openai_agents",), ()),
}

running = {}  # by process ID. /proc shows them with the environment of the process they came from.


def _start_up_settings(env):
    return {name: env[name] for name in env if re.match("PYTHON|LANG$|LC_|CLOCK", name)}


_SETTINGS = _start_up_settings(os.environ) | {"PYTHONPATH": str(ROOT)}
_SETTINGS.pop("PYTHONDONTWRITEBYTECODE", None)


class _Parent:
    """The process that the others are forked from. It ends when its socket closes."""

    def __init__(self, extra):
        self._extra, self._lock, self._socket = extra, threading.Lock(), None

    def send(self, request, descriptors):
        with self._lock:
            self._socket = self._socket or self._start()
            socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)

    def _start(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), self._extra],
                stdin=subprocess.PIPE,  # Python takes note at start of whether these can seek.
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=_SETTINGS | {"HOME": "/nonexistent", "OPENAI_AGENTS_DISABLE_TRACING": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(lambda: (ours.close(), process.communicate()))
        assert ours.recv(1), process.communicate()[1].decode()
        return ours


_parents = {extra: _Parent(extra) for extra in ("", *EXTRAS)}


def _extra_for(argv):
    line = " ".join(word for word in argv if "/" not in word)
    return next((name for name, (words, _) in EXTRAS.items() if any(w in line for w in words)), "")


class _Forked(subprocess.Popen):
    def __init__(self, command, start_new_session=False, **options):
        self._leads = start_new_session
        super().__init__(command, **options)

    def _execute_child(self, command, _program, _preexec, _close, kept, cwd, env, *rest):
        pipes = rest[3:9]  # what Popen has opened: both ends of stdin, stdout and stderr
        given = zip(range(3), (pipes[0], pipes[3], pipes[5]), strict=True)
        places = {place: place if fd == -1 else fd for place, fd in given} | {n: n for n in kept}
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = {
            "argv": [*map(os.fspath, command[2:])],
            "cwd": os.path.abspath(cwd or "."),
            "env": dict(env or os.environ),
            "leads": self._leads,
            "places": [*places],
        }
        with theirs:
            parent = _parents[_extra_for(request["argv"])]
            parent.send(request, [theirs.fileno(), *places.values()])
        self._close_pipe_fds(*pipes)
        self.pid = int(self._reports.recv(32))
        running[self.pid] = self

    def poll(self):
        return self._status(0)

    def wait(self, timeout=None):
        if self._status(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _status(self, timeout):
        if self.returncode is None and select.select([self._reports], [], [], timeout)[0]:
            self.returncode = int(self._reports.recv(32))
            self._reports.close()
            del running[self.pid]
        return self.returncode


def start(command, **options):
    """Like `subprocess.Popen`."""
    is_ours = command[:2] == [sys.executable, "-m"] and command[2] in MODULES
    is_plain = _start_up_settings(options.get("env") or os.environ) == _SETTINGS
    forks = is_ours and is_plain and sys.platform == "linux" and "preexec_fn" not in options
    return (_Forked if forks else subprocess.Popen)(command, **options)


def _import_everything(extra):
    import acp_host

    package = Path(acp_host.__file__).parent
    left_out = {f"{name}{end}" for name in EXTRAS.keys() - {extra} for end in ("", ".py")}
    files = (
        p for p in package.rglob("[a-z]*.py") if left_out.isdisjoint(p.relative_to(package).parts)
    )
    ours = (".".join(path.relative_to(package.parent).with_suffix("").parts) for path in files)
    for name in (*LIBRARIES, *ours, *(EXTRAS[extra][1] if extra else ())):
        with contextlib.suppress(ImportError):  # of an extra that is not installed
            importlib.import_module(name)
    _warm_up()
    gc.freeze()


def _warm_up():
    """One turn, for what a host builds on first use: validators, SQL and more imports."""
    from acp_host import testing
    from tests.support.backends import scripted

    async def one_turn():
        async with testing.connect(scripted) as client:
            await client.prompt("hello")

    asyncio.run(one_turn())
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()
    tempfile.tempdir = None  # a test may name another


def _serve(requests):
    """Returns only in a new process, with what that is to become."""
    requests.send(b"!")
    children = {}  # where to report the end of each, by its ID
    ended, waker = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker)
    while True:
        if ended in select.select([requests, ended], [], [])[0]:
            os.read(ended, 1024)
            while children and (found := os.waitpid(-1, os.WNOHANG))[0]:
                reports = children.pop(found[0])
                with contextlib.suppress(OSError):
                    os.write(reports, b"%d" % os.waitstatus_to_exitcode(found[1]))
                _close(reports)
            continue
        request, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 16)
        if not request:
            os._exit(0)
        reports = descriptors.pop(0)
        if not (pid := os.fork()):
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _close(requests.detach(), ended, waker, *children.values())
            return json.loads(request), reports, descriptors
        children[pid] = reports
        _close(*descriptors)


def _close(*descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def _become(request, reports, descriptors):
    if request["leads"]:
        os.setsid()
    os.write(reports, b"%d" % os.getpid())
    clear = max(request["places"]) + 1  # so that none is overwritten before it is moved
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, clear) for descriptor in descriptors]
    _close(reports, *descriptors)
    for place, descriptor in zip(request["places"], moved, strict=True):
        os.dup2(descriptor, place)
    _close(*moved)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    time.tzset()
    sys.path[0], sys.argv = request["cwd"], request["argv"]
    sys.orig_argv = [sys.executable, "-m", *sys.argv]


def _run():
    """As Python would, but without freeing every module at the end, which takes the longest."""
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as ending:
        if isinstance(ending.code, str):
            raise
        status = ending.code or 0
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    _import_everything(sys.argv[2])
    _become(*_serve(socket.socket(fileno=int(sys.argv[1]))))
    _run()
