"""Commands that a test talks to while they run: through pipes, or on a pseudo-terminal."""

import contextlib
import fcntl
import json
import os
import struct
import subprocess
import termios
import threading

import pyte

from tests.support import forking
from tests.support.processes import ACP_HOST
from tests.support.waiting import PATIENCE, eventually

CTRL_C, CTRL_D, UP, LEFT, ALT_ENTER = "\x03", "\x04", "\x1b[A", "\x1b[D", "\x1b\r"


def script(*steps):
    """A prompt for the scripted backend."""
    return json.dumps(steps)


class Program:
    """Runs in a process group of its own. `text` is its output so far, stderr included."""

    def __init__(self, *args):
        self.output = b""
        self._lock = threading.Lock()
        self._start([*ACP_HOST, *map(str, args)])
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _start(self, command):
        pipe = subprocess.PIPE
        self.process = forking.start(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
        )
        self._in, self._out = self.process.stdin.fileno(), self.process.stdout.fileno()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._out, 65536):
                with self._lock:
                    self._received(data)

    def _received(self, data):
        self.output += data

    @property
    def text(self):
        return self.output.decode(errors="replace")

    def type(self, keys):
        os.write(self._in, keys.encode())

    def expect(self, text, times=1):
        try:
            eventually(lambda: self.text.count(text) >= times, repr(text))
        except AssertionError as error:
            raise AssertionError(f"{error} in:\n{self.text}") from None

    def wait(self):
        status = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status

    def close(self):
        self.process.kill()
        with self.process:
            self.wait()


class Terminal(Program):
    """`text` is what an emulated terminal shows."""

    ROWS, COLUMNS = 200, 100

    def _start(self, command):
        self.screen = pyte.Screen(self.COLUMNS, self.ROWS)
        self._stream = pyte.ByteStream(self.screen)
        self._in, theirs = os.openpty()
        self._out = self._in
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", self.ROWS, self.COLUMNS, 0, 0))
        unset = ("COLUMNS", "LINES", "NO_COLOR")
        self.process = subprocess.Popen(
            command,
            stdin=theirs,
            env={k: v for k, v in os.environ.items() if k not in unset} | {"TERM": "xterm"},
            preexec_fn=lambda: os.login_tty(0),
        )
        os.close(theirs)

    def _received(self, data):
        super()._received(data)
        self._stream.feed(data)

    @property
    def text(self):
        with self._lock:
            return "\n".join(row.rstrip() for row in self.screen.display).rstrip() + "\n"

    def send(self, line):
        self.type(line + "\r")

    def close(self):
        super().close()
        os.close(self._in)
