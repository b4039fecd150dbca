"""Has clients and sessions come and go for a long time, and checks that nothing piles up.

    python -m tests.proof.soak --minutes 20

Three hosts share a SQLite file: a background host, another that wraps an agent, and a server on
loopback. Each has one client that stays throughout. The others visit in waves, and the hosts are
measured between waves. It rests enough to use about half a core.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from acp_host.store.opening import open_database
from tests.proof import soak_gauges as gauges
from tests.proof.faults_hosts import private_home
from tests.support.client import PERMISSION, Client
from tests.support.databases import sql
from tests.support.processes import ACP_HOST
from tests.support.servers import HttpWire, Server
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire

CORES = 0.5
MAX_VISITS = 100_000
SAMPLES = 60
MIN_SAMPLES = 4
_BACKENDS = "tests.proof.soak_backends:Reporting"
_UNATTENDED = ("--unattended", "0.2")
_WORK = (("think", "hmm"), ("tool", "build", ("approve", "Go?"), ("count", 0, 200)), ("plan", "a"))


class Site:
    """A host, and the ways in."""

    def __init__(self, name, db, home, cleanup):
        self.name, self._home, self._server = name, home, None
        backend = _BACKENDS + ("Wrapped" if name == "wrapping" else "Scripted")
        self._command = [*ACP_HOST, "stdio", "--db", db, "--backend", backend, *_UNATTENDED]
        if name == "served":
            options = ("--root", home, *_UNATTENDED)
            self._server = Server(self._connect, db, *options, backend=backend, cwd=home)
            cleanup.callback(self._server.kill)
        known = host_pids(db) if not self._server else set()
        self.resident = self.join(2, "websocket")
        cleanup.callback(self.resident.close)
        (self.pid,) = [self._server.process.pid] if self._server else host_pids(db) - known
        self.own_session = self.resident.new_session()

    def join(self, version, over):
        if self._server:
            return self._server.join(version, role="admin", over=over)
        return self._connect(ProcessWire(self._command, cwd=self._home), version)

    def _connect(self, wire, version, capabilities=None):
        client = Client(wire, self._home)
        allow = {"outcome": {"outcome": "selected", "optionId": "allow"}}
        client.handlers[PERMISSION] = lambda _: allow
        return client.initialize(version, capabilities)


def host_pids(db):
    return {json.loads(info)["pid"] for (info,) in sql(db, "SELECT info FROM hosts")}


class Visit:
    """One client, one new session and one of the `STORIES`. The client then just vanishes."""

    def __init__(self, sites, site, story, seed):
        self.random = random.Random(seed)
        self.sites, self.site = sites, site
        with contextlib.ExitStack() as self.cleanup:
            self.client = self.join(site)
            self.session = self.client.new_session()
            self.client.prompt(self.session, *_WORK)
            story(self)

    def join(self, site):
        over = self.random.choice(["websocket", "websocket", "http"])
        client = site.join(self.random.choice((1, 2)), over)
        if isinstance(client.wire, HttpWire):
            self.cleanup.callback(client.wire.http.close)  # its idle connections
        self.cleanup.callback(client.close)
        return client

    def hang(self):
        turn = self.client.start_prompt(self.session, ("count", 0, 20), ("hang",))
        self.client.wait_text("19 ", turn.since, self.session)
        return turn

    def request(self, verb, client=None, session=None):
        (client or self.client).request(f"session/{verb}", {"sessionId": session or self.session})

    def close(self):
        self.client.list_sessions(cwd="/nowhere")
        self.request("close")

    def cancel(self):
        turn = self.hang()
        held = self.client.start_prompt(self.session, "held")
        self.client.cancel(self.session)
        assert turn.stop_reason() == "cancelled" and held.was_dropped()

    def drop(self):
        self.hang()

    def delete(self):
        self.hang()
        self.request("delete")

    def fail(self):
        self.client.prompt(self.session, ("fail", "on purpose", -32603), expect="error")

    def fork(self):
        fork = self.client.request("session/fork", self.client.setup_params(self.session))
        self.client.prompt(fork["sessionId"], "and then?")
        self.request("delete", session=fork["sessionId"])

    def share(self):
        turn = self.hang()
        other = self.join(self.random.choice(self.sites))
        other.load(self.session)
        other.cancel(self.session)
        assert turn.stop_reason() == "cancelled"
        other.prompt(self.session, *_WORK)

    def look_in(self):
        """On the session that never ends."""
        self.client.resume(self.site.own_session)

    def hand_on(self):
        """To the client that never leaves."""
        resident = self.site.resident
        resident.load(self.session)
        resident.prompt(self.session, *_WORK)
        self.request("close", resident)


STORIES = [
    *(Visit.close, Visit.cancel, Visit.drop, Visit.delete, Visit.fail),
    *(Visit.fork, Visit.share, Visit.look_in, Visit.hand_on),
]


def wave(sites, db, stories, seed):
    """A visit to each host at once. Returns when all of their work has ended."""
    with ThreadPoolExecutor(len(sites)) as pool:
        visits = [
            pool.submit(Visit, sites, site, story, f"{seed}/{site.name}")
            for site, story in zip(sites, stories, strict=True)
        ]
        for visit in visits:
            visit.result()
    for site in sites:
        site.resident.prompt(site.own_session, *_WORK, idempotencyKey=seed)
        site.resident.frames.clear()
    eventually(lambda: not sql(db, "SELECT 1 FROM sessions WHERE busy"), "abandoned turns to end")


def sample(sites, db, types):
    figures = {("database", "WAL, MiB"): os.path.getsize(f"{db}-wal") / gauges.MIB}
    for site in sites:
        own, by_type = gauges.measure(site.pid)
        figures |= {(site.name, name): value for name, value in own.items()}
        types.setdefault(site.name, []).append(Counter(by_type))
    return figures


def soak(minutes, seed, home, cleanup):
    db = str(home / "sessions.db")
    open_database(db).close()
    sites = [Site(name, db, home, cleanup) for name in ("background", "wrapping", "served")]
    for story in STORIES:  # so that every host has loaded and compiled all that it will need
        wave(sites, db, [story] * len(sites), story.__name__)
    chance = random.Random(seed)
    pids = [os.getpid(), *(site.pid for site in sites)]
    samples, types, visits = [], {}, 0
    start, cpu_before = time.monotonic(), sum(map(gauges.cpu_seconds, pids))
    for number in itertools.count():
        wave(sites, db, chance.choices(STORIES, k=len(sites)), f"{seed}/{number}")
        visits += len(sites)
        cpu = sum(map(gauges.cpu_seconds, pids)) - cpu_before
        time.sleep(max(0, start + cpu / CORES - time.monotonic()))
        elapsed = time.monotonic() - start
        if elapsed >= len(samples) * minutes * 60 / SAMPLES:
            samples.append(sample(sites, db, types))
        if (elapsed >= minutes * 60 and len(samples) >= MIN_SAMPLES) or visits >= MAX_VISITS:
            break
    ((sessions, events),) = sql(db, "SELECT count(*), sum(head) FROM sessions")
    print(f"{elapsed / 60:.1f} minutes on {cpu / elapsed:.2f} cores: {visits:,} visits, ", end="")
    print(f"{sessions:,} sessions, {events:,} events, {len(samples)} samples")
    return samples, types


def report(samples, types):
    """Print the figures, and return whether all are flat."""
    rows = list(gauges.compare(samples))
    print(f"{'':28}{'early':>10}{'late':>10}")
    for place, figure, early, late, is_flat in rows:
        verdict = "flat" if is_flat else "GROWING"
        print(f"{place:12}{figure:16}{round(early, 1):>10,g}{round(late, 1):>10,g}  {verdict}")
    for place, counts in types.items():
        grown = (counts[-1] - counts[len(counts) // 4]).most_common(6)
        print(f"Objects gained most in {place}: {dict(grown)}")
    return all(is_flat for *_, is_flat in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    if not 0 < options.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    print(f"seed: {options.seed}", flush=True)
    with private_home() as home, contextlib.ExitStack() as cleanup:
        is_flat = report(*soak(options.minutes, options.seed, home, cleanup))
        logs = [path.read_text() for path in (*home.rglob("*.log"), *home.glob("*/err"))]
        failures = [log[log.index("Traceback") :][:3000] for log in logs if "Traceback" in log]
        print(*failures, f"Logs with a traceback: {len(failures)}", sep="\n")
    return int(bool(failures) or not is_flat)


if __name__ == "__main__":
    sys.exit(main())
