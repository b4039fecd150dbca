"""The folders, programs and baselines that all measurements share, and their table."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks import workload
from benchmarks.client import Client
from tests.support.databases import Cluster
from tests.support.needs import NODE_DIR, ROOT, why_no_typescript_sdk

ACP_HOST = str(Path(sys.executable).with_name("acp-host"))
OURS = ("--backend", "benchmarks.agents.ours:reply")


@dataclass
class Row:
    work: str
    result: str
    rate: float | None = None  # updates a second, for the chart


@dataclass
class Server:
    address: str
    token: str
    pid: int

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.token}"}


class Rig:
    def __init__(self, folder, cleanup, *, node, rivals, scale):
        self.folder, self.cleanup = folder, cleanup
        self.node, self.rivals, self.scale = node, rivals, scale
        self.repeats, self.few = (5, 3) if scale == 1 else (1, 1)
        self.rows, self.baselines = [], []
        self._numbers = count()
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("ACP_HOST_", "PYTHON"))}
        homes = {f"XDG_{kind}": str(folder) for kind in ("RUNTIME_DIR", "STATE_HOME", "DATA_HOME")}
        self.env = kept | homes | {"PYTHONPATH": str(ROOT), "PYDANTIC_AI_NO_BANNER": "1"}

    def report(self, *fields, **named):
        row = Row(*fields, **named)
        self.rows.append(row)
        print(f"| {row.work} | {row.result} |", flush=True)

    def size(self, full):
        return max(1, int(full * self.scale))

    def median(self, measure):
        """The median of several runs, after one that warms the caches up."""
        return self.medians(measure)[0]

    def medians(self, *measures):
        """Like `median`, for several that take turns, so that a drifting machine favours none."""
        rounds = [[measure() for measure in measures] for _ in range(1 + self.repeats)]
        return [statistics.median(results) for results in zip(*rounds[1:], strict=True)]

    def sqlite(self):
        return str(self.folder / f"{next(self._numbers)}.db")

    @cached_property
    def _cluster(self):
        return self.cleanup.enter_context(Cluster(durable=True))

    def postgres(self):
        return self.cleanup.enter_context(self._cluster.database())

    def databases(self):
        return [("SQLite", self.sqlite()), ("PostgreSQL", self.postgres())]

    def spawn(self, *command, version=1, env=None):
        return Client(command, env=self.env | (env or {}), cwd=self.folder, version=version)

    def in_process(self, db, *options, version=1):
        command = (ACP_HOST, "stdio", "--in-process", "--db", db, *(options or OURS))
        return self.spawn(*command, version=version)

    @contextmanager
    def background(self, db):
        """Gives a function that starts one more relay to the same background host."""
        try:
            yield lambda version=1: self.spawn(
                ACP_HOST, "stdio", "--db", db, *OURS, version=version
            )
        finally:
            self.run("stop", "--db", db)

    @contextmanager
    def serve(self, db, *more):
        token = self.run("token", "create", "benchmark", "--role", "admin", "--db", db)[1]
        command = [ACP_HOST, "serve", "--db", db, "--listen", "127.0.0.1:0", *OURS, *more]
        options = {"env": self.env, "cwd": self.folder, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
            try:
                line = next(line for line in process.stdout if line.startswith("Listening"))
                yield Server(urlsplit(line.split()[-1]).netloc, token.decode().strip(), process.pid)
            finally:
                process.terminate()

    def run(self, *arguments):
        """The seconds that a command took, and what it printed."""
        start = time.perf_counter()
        done = subprocess.run([ACP_HOST, *arguments], env=self.env, capture_output=True)
        assert done.returncode == 0, done.stderr
        return time.perf_counter() - start, done.stdout

    def rival_python(self, *packages):
        """An interpreter that has these packages, whose pins conflict with ours."""
        environment = self.rivals / packages[0].partition("=")[0]
        python = environment / "bin" / "python"
        if not (environment / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
            (environment / "ready").touch()
        return str(python)

    def typescript(self):
        return self.spawn(self.node, *self._typescript_files)

    @cached_property
    def _typescript_files(self):
        if reason := why_no_typescript_sdk():
            raise SystemExit(f"The baseline needs the TypeScript SDK: {reason}")
        (self.folder / "node_modules").symlink_to(NODE_DIR / "node_modules")
        words = self.folder / "words.json"
        words.write_text(json.dumps(list(workload.chunks(workload.PERIOD))))
        return shutil.copy(ROOT / "benchmarks/agents/typescript.mjs", self.folder), str(words)

    @cached_property
    def _baseline(self):
        client = self.cleanup.enter_context(self.typescript())
        client.stream(client.new_session(), self.size(100_000))  # for its compiler
        return client

    def beside_baseline(self, measure):
        """A median, and the updates a second of the TypeScript SDK at the same time."""

        def baseline():
            return self._baseline.stream(self._baseline.new_session(), self.size(100_000))

        result, rate = self.medians(measure, baseline)
        self.baselines.append(rate)
        return result, rate
