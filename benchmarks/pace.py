"""Many sessions at a model's pace: how late updates arrive, and the processor time of each."""

import selectors
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from benchmarks.client import END_OF_TURN, cpu_seconds
from benchmarks.latency import delays_in, percentile, spread
from benchmarks.remote import WebSocket

RATE = 50  # updates a second
SECONDS = 6
GIVE_UP_AT = 1000  # ms of p99, past which more sessions would tell nothing


@dataclass
class Result:
    delays: list[float]
    cpu: float  # microseconds an update

    @property
    def p99(self):
        return percentile(self.delays, 99)

    def __str__(self):
        return f"{spread(self.delays)}, {self.cpu:.0f} µs an update"


def _measure(rig, pid, clients):
    """A turn in a new session of each client, all begun within a second. A client may repeat."""
    updates, sessions = rig.size(RATE * SECONDS), [(each, each.new_session()) for each in clients]
    reads = {client: [] for client in clients}
    with selectors.DefaultSelector() as selector:
        for client in reads:
            selector.register(client.fd, selectors.EVENT_READ, client)
        before, ended = cpu_seconds(pid), 0
        for client, session_id in sessions:
            client.start_turn(session_id, paced=updates, interval=1 / RATE, within=rig.scale)
        while ended < len(sessions):
            for key, _ in selector.select():
                earlier, data = reads[key.data], key.data.read()
                seam = earlier[-1][1][1 - len(END_OF_TURN) :] if earlier else b""
                earlier.append((time.monotonic_ns(), data))
                ended += (seam + data).count(END_OF_TURN)
        cpu = cpu_seconds(pid) - before
    delays = [delay for each in reads.values() for delay in delays_in(each)]
    assert len(delays) == len(sessions) * updates
    return Result(delays, cpu / len(delays) * 1e6)


def _over_stdio(rig, spawn, sessions):
    with spawn() as client:
        return _measure(rig, client.process.pid, [client] * sessions)


def _over_websocket(rig, sessions):
    options = ("--max-user-connections", str(sessions))
    with rig.serve(rig.sqlite(), *options) as server, ExitStack() as stack:
        clients = [stack.enter_context(WebSocket(server, rig.folder)) for _ in range(sessions)]
        return _measure(rig, server.pid, clients)


def many_sessions(rig):
    def limit():
        return rig.spawn(sys.executable, "-m", "benchmarks.agents.limit", rig.sqlite())

    ways = {
        "the limit": partial(_over_stdio, rig, limit),
        "SQLite": partial(_over_stdio, rig, lambda: rig.in_process(rig.sqlite())),
        "PostgreSQL": partial(_over_stdio, rig, lambda: rig.in_process(rig.postgres())),
        "a WebSocket each": partial(_over_websocket, rig),
    }
    for sessions in map(rig.size, (100, 200, 500, 1000, 2000)):
        rounds = [{name: way(sessions) for name, way in ways.items()} for _ in range(rig.few)]
        for name in [*ways]:
            middle = sorted((each[name] for each in rounds), key=lambda r: r.p99)[rig.few // 2]
            rig.report(f"{sessions:,} sessions at {RATE} updates/s each, {name}", str(middle))
            if middle.p99 > GIVE_UP_AT:
                del ways[name]
        if ways.keys() <= {"the limit"}:
            break
