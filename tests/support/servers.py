"""A real `acp-host serve` process, and the wires that reach it. See the `serve` fixture."""

import contextlib
import json
import os
import queue
import re
import signal
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path

import httpx2
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect as connect_websocket

from acp_host.store import tokens
from acp_host.store.opening import open_database
from tests.support import forking
from tests.support.processes import ACP_HOST, SCRIPTED
from tests.support.waiting import PATIENCE, eventually

# For httpx2. It trusts no certificate, because loading the system's is slow.
DIRECT = {
    "timeout": PATIENCE,
    "trust_env": False,
    "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
}


def make_token(db, name, role="user"):
    with open_database(db) as database, database.write() as conn:
        return tokens.create(conn, name, role)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class WebSocketWire:
    def __init__(self, url, token=None, headers=None, **options):
        self.socket = connect_websocket(
            re.sub("^http", "ws", url),
            additional_headers={**(bearer(token) if token else {}), **(headers or {})},
            max_size=None,
            proxy=None,
            open_timeout=PATIENCE,
            ping_interval=None,
            close_timeout=0.2,
            **options,
        ).__enter__()

    def send(self, frame):
        self.socket.send(frame, text=True)

    def receive(self):
        with contextlib.suppress(ConnectionClosed):
            message = self.socket.recv()
            assert isinstance(message, str), "a binary message"
            return message.encode()

    def close(self):
        self.socket.close()


class HttpWire:
    """Streamable HTTP. It opens a session's stream when it first sees that session's ID."""

    def __init__(self, url, token):
        self.url = url
        self.http = httpx2.Client(headers=bearer(token), **DIRECT)
        self._frames = queue.Queue()
        self._opened = set()
        self._opening = threading.Lock()

    def send(self, frame):
        message = json.loads(frame)
        session = message.get("params", {}).get("sessionId")
        if session:
            self._open(session)
        headers = {"Content-Type": "application/json", **self._naming(session)}
        response = self.http.post(self.url, content=frame, headers=headers).raise_for_status()
        if response.status_code == 200:
            self.http.headers["Acp-Connection-Id"] = response.headers["Acp-Connection-Id"]
            self._frames.put(response.content)
            self._open(None)

    def receive(self):
        return self._frames.get()

    def close(self):
        with contextlib.suppress(httpx2.TransportError):
            self.http.delete(self.url)
        self._frames.put(None)

    def _naming(self, session):
        return {"Acp-Session-Id": session} if session else {}

    def _open(self, session):
        with self._opening:
            if session not in self._opened:
                self._opened.add(session)
                headers = {"Accept": "text/event-stream", **self._naming(session)}
                request = self.http.build_request("GET", self.url, headers=headers)
                response = self.http.send(request, stream=True)
                if session and response.status_code == 404:  # the refusal comes on the main stream
                    self._opened.remove(session)
                    response.close()
                    return
                response.raise_for_status()
                threading.Thread(target=self._read, args=[response, session], daemon=True).start()

    def _read(self, response, session):
        rest = b""
        with contextlib.suppress(httpx2.TransportError), contextlib.closing(response):
            for data in response.iter_bytes():
                *events, rest = (rest + data).split(b"\n\n")
                for frame in (event[6:] for event in events if event.startswith(b"data: ")):
                    if made := (json.loads(frame).get("result") or {}).get("sessionId"):
                        self._open(made)
                    self._frames.put(frame)
        with self._opening:
            self._opened.discard(session)
            if not self._opened:
                self._frames.put(None)


WIRES = {"websocket": WebSocketWire, "http": HttpWire}


class Server:
    """Has `process`, `url` (of /acp), `base`, `stdout` and `stderr`."""

    def __init__(self, connect, db, *options, backend=SCRIPTED, env=None, cwd=None):
        self.db = db
        self._connect = connect
        self._tokens = {}
        self._output = Path(tempfile.mkdtemp(dir=Path.home()))
        choice = ["--backend", backend] if backend else []
        command = [*ACP_HOST, "serve", "--db", db, "--listen", "127.0.0.1:0", *choice, *options]
        with (self._output / "out").open("wb") as out, (self._output / "err").open("wb") as err:
            self.process = forking.start(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**os.environ, **(env or {})},
                cwd=cwd,
            )

    @property
    def stdout(self):
        return (self._output / "out").read_text()

    @property
    def stderr(self):
        return (self._output / "err").read_text()

    @property
    def url(self):
        """Waits until the server listens."""

        def printed():
            found = re.search(r"Listening on (\S+)\n", self.stdout)
            assert found or self.process.poll() is None, self.stderr
            return found

        return eventually(printed, "the server to listen")[1]

    @property
    def first_token(self):
        """If this start made it."""
        saved = re.search(r"It is in (.*)", self.url and self.stdout)
        return saved and Path(saved[1]).read_text().strip()

    @property
    def base(self):
        return self.url.removesuffix("/acp")

    def token(self, name="ada", role="user"):
        if (name, role) not in self._tokens:
            self._tokens[name, role] = make_token(self.db, name, role)
        return self._tokens[name, role]

    def join(self, version=2, name="ada", role="user", *, over="websocket", capabilities=None):
        """A new client, with the token of this name and role."""
        return self._connect(WIRES[over](self.url, self.token(name, role)), version, capabilities)

    def request(self, method, path, token=None, headers=None, **options):
        headers = {**(bearer(token) if token else {}), **(headers or {})}
        return httpx2.request(method, self.base + path, headers=headers, **DIRECT | options)

    def stop(self, drain=False):
        """As Ctrl-C does, unless it is to `drain`. Returns the exit status."""
        self.process.send_signal(signal.SIGTERM if drain else signal.SIGINT)
        return self.process.wait(PATIENCE)

    def kill(self):
        self.process.kill()
        self.process.wait()
