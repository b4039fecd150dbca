"""How long one user's stream pauses while another does the heaviest things that are allowed."""

import asyncio
import os
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count, pairwise

import orjson
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from acp_host import Store
from benchmarks import workload
from benchmarks.rig import ACP_HOST

INTERVAL = 0.02


class User:
    def __init__(self, server, cwd, stack, **options):
        self.cwd, self._ids = str(cwd), count(1)
        options |= {"additional_headers": server.headers, "max_size": None, "compression": None}
        options |= {"close_timeout": 1, "ping_interval": None}
        address = f"ws://{server.address}/acp"
        self.socket = stack.enter_context(connect(address, proxy=None, **options))
        self.request("initialize", protocolVersion=1)

    def send(self, method, **params):
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        self.socket.send(orjson.dumps(message), text=True)

    def request(self, method, **params):
        self.send(method, **params)
        while "method" in (message := orjson.loads(self.socket.recv(decode=False))):
            pass
        assert "result" in message, message
        return message["result"]

    def open(self, method="session/new", **params):
        return self.request(method, cwd=self.cwd, mcpServers=[], **params).get("sessionId")

    def listen(self):
        """The times at which messages arrive from now on. It must never be an answer."""
        times = []

        def note():
            with suppress(ConnectionClosed):
                while b'"session/update"' in self.socket.recv(decode=False):
                    times.append(time.monotonic())

        threading.Thread(target=note, daemon=True).start()
        return times


async def _converse(db, cwd, turns):
    idle = {"sessionUpdate": "state_update", "state": "idle", "stopReason": "end_turn"}
    async with Store(db) as store:
        await store.create(cwd, session_id="long")
        for turn in range(turns):
            prompt = workload.text_update(f"Question {turn}", "user_message_chunk")
            await store.append("long", prompt, *workload.mix(2, turn), idle)
        for number in range(100):
            await store.create(f"{cwd}/{'deep/' * 380}", session_id=f"listed-{number}")


def _jobs(rig, db, server, stack):
    user, file = User(server, rig.folder, stack), str(rig.folder / "neighbour.jsonl")
    words = os.urandom(rig.size(15_000_000) // 7 * 3).hex(" ", 3)
    prompt = [{"type": "text", "text": orjson.dumps({"words": words}).decode()}]
    directories = [f"/project/{'part/' * 10}{number}" for number in range(4000)]
    forks = []

    def long_prompt():
        user.request("session/prompt", sessionId=user.open(), prompt=prompt)
        time.sleep(5 * rig.scale)  # it is indexed afterwards

    def unread_requests():
        deaf = User(server, rig.folder, stack, max_queue=1)
        for _ in range(rig.size(2000)):
            deaf.send("session/list")
        time.sleep(3 * rig.scale)

    def into_a_pager():
        command = [ACP_HOST, "export", "long", "--format", "markdown", "--db", db]
        with subprocess.Popen(command, env=rig.env, stdout=subprocess.PIPE) as export:
            assert export.stdout.read(1)
            time.sleep(3 * rig.scale)
            export.stdout.close()

    def redact():
        command = [ACP_HOST, "redact", "long", "--yes", "--db", db]
        subprocess.run(command, env=rig.env, input=b"Question 1", capture_output=True, check=True)

    return {
        "a fork": lambda: forks.append(user.open("session/fork", sessionId="long")),
        "a 15 MB prompt": long_prompt,
        "4,000 directories": lambda: user.open(additionalDirectories=directories),
        "unread requests": unread_requests,
        "an export into a pager": into_a_pager,
        "an export": lambda: rig.run("export", *forks, "-o", file, "--db", db),
        "a purge": lambda: rig.run("purge", *forks, "--yes", "--db", db),
        "a redaction": redact,
        "an import": lambda: rig.run("import", file, "--db", db),
    }


def pauses(rig):
    """The stream is watched on its own host, and through a second that would take a lost lease."""
    turns = rig.size(5000)
    for name, db in rig.databases():
        asyncio.run(_converse(db, rig.folder, turns))
        with rig.serve(db, "--root", "/") as first, rig.serve(db) as second, ExitStack() as stack:
            owner, watcher = (User(server, rig.folder, stack) for server in (first, second))
            session, order = owner.open(), orjson.dumps({"paced": 10**7, "interval": INTERVAL})
            watcher.open("session/load", sessionId=session)
            prompt = [{"type": "text", "text": order.decode()}]
            owner.send("session/prompt", sessionId=session, prompt=prompt)
            streams = owner.listen(), watcher.listen()
            while not all(streams):
                time.sleep(INTERVAL)
            for job, work in _jobs(rig, db, first, stack).items():
                starts, began = [len(times) - 1 for times in streams], time.monotonic()
                work()
                ended = time.monotonic()
                while any(times[-1] < ended for times in streams):
                    assert time.monotonic() < ended + 30, f"{job} ended the other user's turn"
                    time.sleep(INTERVAL)
                here, there = (
                    max(b - a for a, b in pairwise(times[start:]))
                    for times, start in zip(streams, starts, strict=True)
                )
                rig.report(
                    f"longest pause beside {job} ({ended - began:.1f} s), {name}",
                    f"{here * 1000:.0f} ms; {there * 1000:.0f} ms through another host",
                )
