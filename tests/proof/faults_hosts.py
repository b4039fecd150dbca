"""Hosts of each kind for the fault runner to kill, and clients that keep all they are sent."""

import contextlib
import json
import os
import random
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

from websockets.exceptions import ConnectionClosed

from tests.proof.test_faults_storage import FAULTY
from tests.support import forking
from tests.support.client import Client
from tests.support.needs import ROOT
from tests.support.processes import ACP_HOST, SCRIPTED, Offspring, stdio_command
from tests.support.servers import WebSocketWire
from tests.support.waiting import PATIENCE
from tests.support.wires import ProcessWire, SocketWire

KINDS = ("in-process", "background", "served")


@contextlib.contextmanager
def private_home():
    """A folder that stands in for all of the user's. No process started within outlives it."""
    with tempfile.TemporaryDirectory(prefix="acp-", dir="/tmp") as home:
        for name in [name for name in os.environ if name.startswith(("ACP_HOST_", "XDG_"))]:
            del os.environ[name]
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.update(HOME=home, XDG_RUNTIME_DIR=home, PYTHONPATH=str(ROOT))
        offspring = Offspring(home)
        try:
            yield Path(home)
        finally:
            offspring.kill_stragglers(grace=0)


class Witness(Client):
    """Keeps updates unparsed, so as to read as fast as a host can send. It allows everything."""

    def __init__(self, wire, cwd, version=None, allows=True):
        self.lines, self._allows = [], allows
        super().__init__(wire, cwd)
        if version:
            self.initialize(version, {"_meta": {"acp_host/seq": True}})

    def send(self, frame):
        with contextlib.suppress(OSError, ValueError, ConnectionClosed):  # its host was killed
            super().send(frame)

    def _record(self, line):
        self.lines.append(line)
        if b'"agent_message_chunk"' not in line:
            super()._record(line)
        if self._allows and b'"session/request_permission"' in line:
            answer = [self.frames[-1], "allow_once"]
            threading.Timer(random.uniform(0, 0.03), self.choose, answer).start()


class Victim:
    """A running host, with its `clients`."""

    def __init__(self, kind, db, folder, token, version):
        self.kind = kind
        self._process = None
        options = ["--db", db, "--backend", SCRIPTED]
        if kind == "background":
            # A log of its own makes it a host of its own.
            log = folder / f"{os.urandom(6).hex()}.log"
            command = [*ACP_HOST, "stdio", *options, "--log-file", log]
            self.clients = [Witness(ProcessWire(command, cwd=folder), folder, v) for v in (1, 2)]
            self._pid = host_pid_of(self.clients[0])
        elif kind == "served":
            listen = ["--listen", "127.0.0.1:0", "--root", str(folder), "--no-viewer"]
            self._output = self._start([*ACP_HOST, "serve", *options, *listen], folder)
            while not (line := self._output.receive()).startswith(b"Listening on"):
                pass
            url = line.split()[-1].decode()
            self.clients = [Witness(WebSocketWire(url, token), folder, v) for v in (1, 2)]
        elif kind == "sealing":
            env = os.environ | {"SEALING": "1", "KILL_AT": str(random.randint(1, 4))}
            wire = self._start([*FAULTY, *stdio_command(db)[3:]], folder, env)
            self.clients = [Witness(wire, folder, version)]
        else:
            hasty = [sys.executable, "-m", "tests.support.stores", db]
            wire = self._start(hasty if kind == "hasty" else stdio_command(db), folder)
            self.clients = [Witness(wire, folder, version)]

    def kill(self):
        """SIGKILL. Its clients then read all that was on its way."""
        os.kill(self._pid, signal.SIGKILL)
        self.wait()

    def wait(self):
        for client in self.clients:
            client.wait_ended()
            client.close()
        if self.kind == "served":
            self._output.close()
        if self._process:
            self._process.wait(PATIENCE)

    def _start(self, command, folder, env=None):
        near, far = socket.socketpair()
        with far, open(folder / "forks.log", "ab") as log:
            self._process = forking.start(command, stdin=far, stdout=far, stderr=log, env=env)
        self._pid = self._process.pid
        return SocketWire(near)


def host_pid_of(client):
    """Asks a session of its own, which then leaves no trace in what the client keeps."""
    session = client.new_session()
    client.start_prompt(session, ("pid",)).result()
    client.request("session/close", {"sessionId": session})
    lines, client.lines = client.lines, []
    (said,) = (json.loads(line) for line in lines if b'"agent_message_chunk"' in line)
    return int(said["params"]["update"]["content"]["text"])
