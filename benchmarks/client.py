"""A client that only gathers bytes while the clock runs, and checks them afterwards."""

import fcntl
import json
import os
import subprocess
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import orjson

from benchmarks import workload

END_OF_TURN = b'"stopReason"'
_MEGABYTE = 1024 * 1024


class Client:
    def __init__(self, command, *, env, cwd, version=1):
        self.cwd, self.version = str(cwd), version
        self._ids = count(1)
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, cwd=cwd
        )
        self.fd = self.process.stdout.fileno()
        with suppress(AttributeError, OSError):  # every agent gets the same pipe
            fcntl.fcntl(self.fd, fcntl.F_SETPIPE_SZ, _MEGABYTE)
        info = {"info": {"name": "benchmark", "version": "1"}} if version == 2 else {}
        self.request("initialize", protocolVersion=version, **info)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.stdout.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def send(self, method, **params):
        request_id = f"request-{next(self._ids)}"
        message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        self.process.stdin.write(orjson.dumps(message) + b"\n")
        self.process.stdin.flush()
        return request_id

    def read(self):
        data = os.read(self.fd, _MEGABYTE)
        assert data, "the agent closed its output"
        return data

    def read_until(self, marker):
        """Everything up to the end of a read that has the marker near its end."""
        parts, tail = [], b""
        while marker not in tail or not tail.endswith(b"\n"):
            parts.append(self.read())
            tail = (tail + parts[-1][-32_768:])[-32_768:]
        return parts

    def timed_request(self, method, **params):
        """The seconds that it took, its result, and all that arrived meanwhile."""
        start = time.perf_counter()
        request_id = self.send(method, **params)
        parts = self.read_until(f'"{request_id}"'.encode())
        seconds, messages = time.perf_counter() - start, parse(parts)
        (response,) = (message for message in messages if message.get("id") == request_id)
        assert "result" in response, response
        return seconds, response["result"], messages

    def request(self, method, **params):
        return self.timed_request(method, **params)[1]

    def new_session(self):
        return self.request("session/new", cwd=self.cwd, mcpServers=[])["sessionId"]

    def open(self, method, session_id):
        return self.timed_request(method, sessionId=session_id, cwd=self.cwd, mcpServers=[])

    def start_turn(self, session_id, **order):
        prompt = [{"type": "text", "text": json.dumps(order)}]
        self.send("session/prompt", sessionId=session_id, prompt=prompt)

    def turn(self, session_id, **order):
        """The seconds from the prompt to the end of its turn, and the bytes that arrived."""
        start = time.perf_counter()
        self.start_turn(session_id, **order)
        parts = self.read_until(END_OF_TURN)
        return time.perf_counter() - start, parts

    def stream(self, session_id, chunks):
        """Updates a second."""
        seconds, parts = self.turn(session_id, chunks=chunks)
        check_chunks(parse(parts), chunks)
        return chunks / seconds

    def memory(self, field="VmRSS"):
        return memory(self.process.pid, field)


def memory(pid, field):
    """MiB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def parse(parts):
    return [orjson.loads(line) for line in b"".join(parts).splitlines()]


def updates(messages):
    return [m["params"]["update"] for m in messages if m.get("method") == "session/update"]


def answer_texts(messages):
    chunks = (u for u in updates(messages) if u["sessionUpdate"] == "agent_message_chunk")
    return [update["content"]["text"] for update in chunks]


def check_chunks(messages, count):
    assert answer_texts(messages) == list(workload.chunks(count)), "the chunks were wrong"
