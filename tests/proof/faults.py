"""Kills hosts at random moments under load, and counts what that cost.

    python -m tests.proof.faults --kills 1000 --database sqlite

Two hosts of random kinds share a database and its sessions, and each that is killed is replaced.
After one to four kills every session must take a new prompt, and is then checked by a new host
against all that any client was sent. A database takes 25 kills, and must then pass `verify`.
The seed fixes the kinds, the prompts and the delays, but not how the processes interleave.

With `--during`, the kills are aimed at one kind of work instead.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

from acp_host.store.packing import LANES
from tests.proof import faults_aimed
from tests.proof import faults_audit as audit
from tests.proof.faults_hosts import KINDS, Victim, private_home
from tests.support.databases import Cluster, sql
from tests.support.processes import run_cli
from tests.support.servers import make_token

KILLS_PER_DATABASE = 25
FIGURES = (
    "kills",
    *(f"kills of {kind} hosts" for kind in KINDS),
    "turns cut short",
    "prompts held",
    "keyed retries",
    "steers taken",
    "rewinds",
    "permissions asked",
    "tools run",
    "databases verified",
    "updates delivered",
)
FAULTS = (
    "delivered updates lost",
    "acknowledged prompts lost",
    "prompts inserted twice",
    "rewinds lost or half done",
    "redactions half done",
    "migrations that lost something",
    "tools run twice",
    "tools run unrecorded",
    "sessions jammed",
    "databases failing verify",
    "other failures",
)
_LOGGED = {
    "turns cut short": "acp_turns WHERE stop_reason = 'error'",
    "prompts held": "events WHERE kind = '_host/prompt_held'",
    "steers taken": "events WHERE kind = '_host/prompt_steered'",
    "rewinds": "events WHERE kind = '_host/rewound'",
    "permissions asked": "acp_permissions",
}


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    examples: list = field(default_factory=list)

    def fault(self, name, detail):
        self.counts[name] += 1
        if self.counts[name] <= 3:
            self.examples.append(f"{name}: {str(detail)[-3000:]}")


class Trial:
    """One database, and the hosts on it."""

    def __init__(self, server, folder, seed, hasty):
        """`server` is the URL of PostgreSQL, if that is to be used."""
        self.server, self.folder, self.tally = server, folder, Tally()
        self.db = self.new_database()
        self.random = random.Random(seed)
        self.token = make_token(self.db, "ada", "admin")
        self.kinds = itertools.cycle(["hasty"] if hasty else self.random.sample(KINDS, len(KINDS)))
        self.hosts = []

    @property
    def clients(self):
        return [client for host in self.hosts for client in host.clients]

    def new_database(self):
        name = f"trial_{os.urandom(6).hex()}"
        if not self.server:
            return f"{self.folder}/{name}.db"
        sql(self.server, f"CREATE DATABASE {name}")
        return self.server.replace("/postgres?", f"/{name}?")

    def start_host(self, kind=None, version=None):
        version = version or self.random.choice((1, 2))
        return Victim(kind or next(self.kinds), self.db, self.folder, self.token, version)

    def run(self, kills, during):
        try:
            self.hosts += [self.start_host(), self.start_host()]
            while (left := kills - self.tally.counts["kills"]) > 0:
                if during:
                    self.tally.counts["kills"] += AIMS[during](self)
                else:
                    Bout(self).run(min(left, self.random.randint(1, 4)))
        except Exception:
            self.tally.fault("other failures", traceback.format_exc())
        for host in self.hosts:
            with contextlib.suppress(ProcessLookupError, AssertionError):
                host.kill()
        for log in self.folder.glob("*.log"):
            if "Traceback" in (text := log.read_text()):
                self.tally.fault("other failures", text)
        for name, rows in _LOGGED.items():
            self.tally.counts[name] += sql(self.db, f"SELECT count(*) FROM {rows}")[0][0]
        verified = run_cli("verify", "--db", self.db, status=None)
        if verified.returncode:
            self.tally.fault("databases failing verify", verified.stdout + verified.stderr)
        self.tally.counts["databases verified"] += 1
        return self.tally


class Bout:
    """A few sessions, from their start through some kills to their audit."""

    def __init__(self, trial):
        self.trial, self.random, self.tally = trial, trial.random, trial.tally
        self.effects = trial.folder / "effects"
        self.effects.write_text("")
        self.sessions, self.calls, self.keyed, self.bereaved = [], [], [], []
        self.rewinds = {}  # by session
        self.numbers = itertools.count()

    def run(self, kills):
        self.add_session()
        for _ in range(kills):
            self.add_session()  # there is load even while the others wait for a takeover
            victim = self.random.choice(self.trial.hosts)
            rewinder = self.random.choice(victim.clients)
            params = self.prepare_rewind(rewinder)
            for _ in range(self.random.randint(3, 10)):
                self.prompt(self.random.choice(self.trial.clients + victim.clients))
                time.sleep(self.random.expovariate(1 / 0.02))
            rewind = self.rewinds[params["sessionId"]] = rewinder.start("_session/rewind", params)
            if self.tally.counts["kills"] % 3 == 0:  # on a slow machine, the kill wins every race
                rewind.position()
            time.sleep(self.random.expovariate(1 / 0.03))
            self.replace(victim)
        self.settle()
        self.audit()

    def seal(self):
        """A third host streams a chunk a commit in every lane, and dies as it packs one of them."""
        for _ in range(LANES):
            self.add_session()
        victim = self.trial.start_host("sealing")
        (client,) = self.bereaved = victim.clients
        for session in self.sessions:
            client.start_load(session).result()
        for number, session in enumerate(self.sessions):
            drip = ("repeat", 10**9, ("say", f"{number} "), ("flush",))
            self.calls.append(client.start_prompt(session, drip))
        victim.wait()
        self.settle()
        self.audit()
        return 1

    def add_session(self):
        first, *others = self.random.sample(self.trial.clients, len(self.trial.clients))
        self.sessions.append(first.new_session())
        for load in [client.start_load(self.sessions[-1]) for client in others]:
            load.result()

    def prepare_rewind(self, client):
        """Returns the request's params. The session is its own, as it has to be idle."""
        session = client.new_session()
        for name in ("kept", "dropped"):
            client.prompt(session, ("plan", name))
        last = client.request("_acp_host/prompts", {"sessionId": session})["prompts"][-1]
        return {"sessionId": session, "cursorId": last["cursorId"]}

    def steps(self, name):
        """A turn. No two are alike, and every one has a tool with an effect."""
        length = self.random.choice((30, 300, 3000))
        stream = ("count", 0, self.random.randrange(length, 2 * length))
        drip = ("repeat", self.random.randint(1, 15), ("say", f"{name} "), ("flush",))
        ask = [("approve", f"Run {name}?")] * self.random.randint(0, 1)
        tool = ("tool", name, *ask, ("record", str(self.effects), name), drip)
        steps = self.random.sample([stream, tool, ("think", name)], 3)
        return [("steerable",), *steps[:2], ("steers",), steps[2]]

    def prompt(self, client):
        if client.version == 2 and self.keyed and self.random.random() < 0.25:
            self.retry(client, self.random.choice(self.keyed))
            return
        name = f"tool-{next(self.numbers)}"
        key = {"idempotencyKey": name} if client.version == 2 and self.random.random() < 0.7 else {}
        steers = client.version == 2 and self.random.random() < 0.3
        how = key | ({"delivery": "steer"} if steers else {})
        call = client.start_prompt(self.random.choice(self.sessions), *self.steps(name), **how)
        self.calls.append(call)
        if key:
            self.keyed.append(call)

    def retry(self, client, call):
        self.tally.counts["keyed retries"] += 1
        self.calls.append(client.start("session/prompt", call.params))

    def replace(self, victim):
        self.trial.hosts.remove(victim)
        victim.kill()
        self.tally.counts.update(["kills", f"kills of {victim.kind} hosts"])
        self.bereaved += victim.clients
        self.trial.hosts.append(successor := self.trial.start_host())
        for load in [c.start_load(session) for c in successor.clients for session in self.sessions]:
            load.result()
        for client in successor.clients:
            for call in self.keyed:
                if client.version == 2 and call.client in victim.clients:
                    self.retry(client, call)

    def settle(self):
        """Every living client gets its answers, and every session takes another prompt."""
        for session in self.sessions:
            try:
                for call in self.calls:
                    if call.params["sessionId"] == session and call.client not in self.bereaved:
                        call.position()
                probe = self.random.choice(self.trial.clients).start_prompt(session, "Still there?")
                assert probe.stop_reason() == "end_turn", probe.outcome()
            except AssertionError as error:
                self.tally.fault("sessions jammed", error)
        for client in self.trial.clients:
            for session in self.sessions:
                client.request("session/close", {"sessionId": session})

    def audit(self):
        auditor = self.trial.start_host("in-process", 2)
        (reader,) = auditor.clients
        for session in (*self.sessions, *self.rewinds):
            reader.start_load(session).result()
        auditor.kill()
        replayed = audit.updates_by_session(reader.lines)
        records = {s: audit.Record(self.trial.db, s, replayed[s]) for s in self.sessions}
        for client in self.bereaved + self.trial.clients:
            audit.check_delivered(client, records, self.tally)
        audit.check_rewinds(self.rewinds, replayed, self.tally)
        audit.check_prompts(self.calls, records, self.tally)
        audit.check_tools(self.effects, records, self.tally)


AIMS = {
    "sealing": lambda trial: Bout(trial).seal(),
    "redaction": faults_aimed.redaction,
    "resuming": faults_aimed.resuming,
    "migration": faults_aimed.migration,
}


def run_trial(server, number, kills, seed, hasty, during):
    """In a worker's process."""
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        return Trial(server, Path(folder), f"{seed}/{number}", hasty).run(kills, during)


def run(kills, database, seed, workers, hasty, during):
    trials = max(math.ceil(kills / KILLS_PER_DATABASE), min(kills, workers))
    shares = [len(range(number, kills, trials)) for number in range(trials)]
    total = Counter()
    with contextlib.ExitStack() as stack:
        server = database == "postgres" and stack.enter_context(Cluster(durable=True)).url()
        stack.enter_context(private_home())
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        stack.callback(pool.shutdown, cancel_futures=True)
        settings = seed, hasty, during
        jobs = [pool.submit(run_trial, server, *share, *settings) for share in enumerate(shares)]
        for job in as_completed(jobs):
            total += job.result().counts
            print(*job.result().examples, f"{total['kills']} of {kills}", sep="\n", file=sys.stderr)
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=25)
    parser.add_argument("--database", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--workers", type=int, default=2, help="databases in use at once")
    parser.add_argument("--hasty", action="store_true", help="hosts that send before they commit")
    parser.add_argument("--during", choices=AIMS, help="aim the kills at this")
    options = parser.parse_args()
    if min(options.kills, options.workers) < 1:
        parser.error("--kills and --workers must be at least 1")
    print(f"database: {options.database}\nseed: {options.seed}", flush=True)
    start = time.monotonic()
    total = run(**vars(options))
    print(f"seconds: {time.monotonic() - start:.0f}")
    for name in (*FIGURES, *FAULTS):
        print(f"{name}: {total[name]:,}")
    return int(any(total[name] for name in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
