"""Byte transports for the test client.

A wire has `send(frame: bytes)`, a blocking `receive()` that returns one frame or None at the
end, and `close()`, which drops the connection and makes `receive` return.
"""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support import forking
from tests.support.waiting import PATIENCE


class ProcessWire:
    """The stdin and stdout of a new process, which leads its own process group."""

    def __init__(self, command, env=None, **popen):
        descriptor, name = tempfile.mkstemp(suffix=".stderr", dir=Path.home())
        self._stderr = Path(name)
        self.process = forking.start(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=descriptor,
            env={**os.environ, **(env or {})},
            start_new_session=True,
            **popen,
        )
        os.close(descriptor)

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def send(self, frame):
        self.process.stdin.write(frame + b"\n")
        self.process.stdin.flush()

    def receive(self):
        line = self.process.stdout.readline()
        if line.endswith(b"\n"):  # A kill can cut the last line short.
            return line
        self.process.stdout.close()
        return None

    def end_input(self):
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()

    def wait(self):
        return self.process.wait(PATIENCE)

    def close(self):
        """SIGKILL."""
        self.process.kill()
        self.wait()
        self.end_input()


class SocketWire:
    """Lines on a connected stream socket."""

    def __init__(self, connected):
        self._socket = connected
        self._lines = connected.makefile("rb")

    def send(self, frame):
        self._socket.sendall(frame + b"\n")

    def receive(self):
        with contextlib.suppress(ConnectionError):
            if (line := self._lines.readline()).endswith(b"\n"):
                return line
        self._lines.close()
        return None

    def close(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
