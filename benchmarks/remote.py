"""Streaming from `acp-host serve`, over loopback."""

import json
import socket
import time
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import orjson
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from benchmarks.client import END_OF_TURN, check_chunks
from benchmarks.rig import ACP_HOST
from benchmarks.streaming import against_baseline, stream

_MEGABYTE = 1024 * 1024


def _request(method, **params):
    return orjson.dumps({"jsonrpc": "2.0", "id": method, "method": method, "params": params})


def _prompt(session_id, **order):
    prompt = [{"type": "text", "text": json.dumps(order)}]
    return _request("session/prompt", sessionId=session_id, prompt=prompt)


def _gather(read, marker):
    parts = [read(_MEGABYTE)]
    while marker not in b"".join(part[-2000:] for part in parts[-2:]):
        parts.append(read(_MEGABYTE))
        assert parts[-1], "the server hung up"
    return b"".join(parts)


class WebSocket:
    """Like `Client`, it leaves what it reads as bytes while the clock runs."""

    def __init__(self, server, cwd):
        self._cwd = str(cwd)
        self._protocol = ClientProtocol(parse_uri(f"ws://{server.address}/acp"))
        self._socket = socket.create_connection(server.address.split(":"))
        self.fd = self._socket.fileno()
        handshake = self._protocol.connect()
        handshake.headers.update(server.headers)
        self._protocol.send_request(handshake)
        self._socket.sendall(b"".join(self._protocol.data_to_send()))
        self.parse(_gather(self._socket.recv, b"\r\n\r\n"))
        self._call(_request("initialize", protocolVersion=1))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def _send(self, request):
        self._protocol.send_text(request)
        self._socket.sendall(b"".join(self._protocol.data_to_send()))

    def _call(self, request):
        self._send(request)
        return self.parse(_gather(self._socket.recv, b'"result"'))[-1]["result"]

    def read(self, size=65_536):
        data = self._socket.recv(size)
        assert data, "the server hung up"
        return data

    def parse(self, data):
        self._protocol.receive_data(data)
        frames = (e for e in self._protocol.events_received() if isinstance(e, Frame))
        return [orjson.loads(f.data) for f in frames if f.opcode is Opcode.TEXT]

    def new_session(self):
        return self._call(_request("session/new", cwd=self._cwd, mcpServers=[]))["sessionId"]

    def start_turn(self, session_id, **order):
        self._send(_prompt(session_id, **order))


def _websocket(server, cwd, chunks):
    with WebSocket(server, cwd) as client:
        session_id, start = client.new_session(), time.perf_counter()
        client.start_turn(session_id, chunks=chunks)
        data = _gather(client.read, END_OF_TURN)
        seconds = time.perf_counter() - start
        check_chunks(client.parse(data), chunks)
    return chunks / seconds


def _http(server, cwd, chunks):
    headers = dict(server.headers)

    def post(body):
        with closing(HTTPConnection(server.address)) as connection:
            connection.request("POST", "/acp", body, headers | {"Content-Type": "application/json"})
            return connection.getresponse().headers

    def events(request, marker):
        connection = HTTPConnection(server.address)
        connection.request("GET", "/acp", headers=headers | {"Accept": "text/event-stream"})
        stream, start = connection.getresponse(), time.perf_counter()
        post(request)
        data = _gather(stream.read1, marker)
        seconds, lines = time.perf_counter() - start, data.splitlines()
        return connection, seconds, [orjson.loads(x[6:]) for x in lines if x.startswith(b"data: ")]

    name = "Acp-Connection-Id"
    headers[name] = post(_request("initialize", protocolVersion=1))[name]
    first, _, (created,) = events(_request("session/new", cwd=cwd, mcpServers=[]), b'"result"')
    session_id = headers["Acp-Session-Id"] = created["result"]["sessionId"]
    second, seconds, messages = events(_prompt(session_id, chunks=chunks), END_OF_TURN)
    first.close()
    second.close()
    check_chunks(messages, chunks)
    return chunks / seconds


def transports(rig):
    cwd, chunks = str(rig.folder), rig.size(100_000)
    with rig.serve(rig.sqlite()) as server:
        for name, measure in (("WebSocket", _websocket), ("Streamable HTTP", _http)):
            against_baseline(rig, f"`turn.say`, {name}", partial(measure, server, cwd, chunks))
        url, token = f"http://{server.address}/acp", {"ACP_HOST_TOKEN": server.token}
        client = rig.spawn(ACP_HOST, "stdio", "--url", url, env=token)
        stream(rig, "`turn.say`, `stdio --url`", client)
