"""Fixtures for every test. tests/support/__init__.py lists the parts behind them."""

import contextlib
import gc
import itertools
import os
import shutil
import signal
import sqlite3
import ssl
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.client import Client  # noqa: E402
from tests.support.databases import Cluster  # noqa: E402
from tests.support.needs import IN_CI, NODE_DIR, ROOT, require, why_no_typescript_sdk  # noqa: E402
from tests.support.processes import SCRIPTED, Offspring, run_cli, stdio_command  # noqa: E402
from tests.support.servers import Server  # noqa: E402
from tests.support.shared_host import SharedHost  # noqa: E402
from tests.support.waiting import Gate  # noqa: E402
from tests.support.wires import ProcessWire  # noqa: E402

BACKSTOP_SECONDS = 240


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "backstop(seconds): how long before a test counts as hung")


def pytest_collection_finish():
    # Or each collection of garbage would look through every framework that some test imports.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_report_header():
    schemas = why_no_typescript_sdk()
    checked = f"NOT checked against the schemas: {schemas}" if schemas else "checked"
    return f"SQLite {sqlite3.sqlite_version}; frames are {checked}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skipping_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skipping_in_ci((yield))


def _forbid_skipping_in_ci(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped in CI. {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def backstop(request):
    """Fails a test that hangs, with a traceback of where it was."""
    marker = request.node.get_closest_marker("backstop")
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hung"))
    # It repeats, because the clean-up after a hang may hang too.
    signal.setitimer(signal.ITIMER_REAL, marker.args[0] if marker else BACKSTOP_SECONDS, 30)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


@pytest.fixture(autouse=True)
def home(tmp_path_factory):
    """A throw-away HOME, and an environment with none of the user's own settings."""
    home = tmp_path_factory.mktemp("home")
    # A unix socket's path has about 100 bytes, which pytest's own folders can exceed.
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(prefix="acp-", dir="/tmp") as runtime,
    ):
        for name in list(os.environ):
            if name.startswith(("ACP_HOST_", "XDG_")) or name == "PYTHONDONTWRITEBYTECODE":
                patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("XDG_RUNTIME_DIR", runtime)
        for kind in ("data", "config", "state", "cache"):
            patch.setenv(f"XDG_{kind.upper()}_HOME", str(home / kind))
        patch.setenv("PYTHONPATH", str(ROOT))  # For the scripted backend.
        yield home


@pytest.fixture(autouse=True)
def offspring(home):
    """Fails a test that leaves a process running. `offspring.alive()` lists them at any time."""
    offspring = Offspring(home)
    yield offspring
    left = offspring.kill_stragglers()
    assert not left, f"processes were left behind: {left}"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def sqlite_db(tmp_path):
    return str(tmp_path / "sessions.db")


@pytest.fixture(scope="session")
def postgres_cluster():
    """Shared. A test that stops its server makes its own, with `with Cluster() as cluster`."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def postgres_db(postgres_cluster):
    with postgres_cluster.database() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    return request.getfixturevalue(f"{request.param}_db")


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture
def node_dir():
    """The folder where Node finds the TypeScript SDK."""
    require(not why_no_typescript_sdk(), why_no_typescript_sdk())
    return NODE_DIR


@pytest.fixture
def gate(tmp_path):
    """Makes gates: `held = gate()`, put `held.step` in a prompt, and later `held.open()`."""
    numbers = itertools.count()
    return lambda: Gate(tmp_path / f"gate-{next(numbers)}")


@pytest.fixture
def cli():
    """`cli("list", "--db", db, status=0, input="", env={})` returns the finished process."""
    return run_cli


@pytest.fixture
def connect(tmp_path):
    """`connect(wire, version)` gives a client, initialized unless `version` is None.

    Afterwards it is closed, and any invalid frame fails the test.
    """
    with contextlib.ExitStack() as cleanup:

        def connect(wire, version=2, capabilities=None):
            client = Client(wire, tmp_path)
            cleanup.callback(lambda: sys.stderr.write(getattr(wire, "stderr", "")[-8000:]))
            cleanup.callback(client.close)
            return client if version is None else client.initialize(version, capabilities)

        yield connect


@pytest.fixture
def spawn(connect, tmp_path):
    """`spawn(db, version, *options)` starts `acp-host stdio --in-process` and gives its client.

    `client.kill()` is SIGKILL; `client.wire` has `process`, `stderr`, `end_input` and `wait`.
    For any other command line, use `connect(ProcessWire(command), version)`.
    """

    def spawn(db, version=2, *options, backend=SCRIPTED, capabilities=None, env=None):
        wire = ProcessWire(stdio_command(db, *options, backend=backend), env, cwd=tmp_path)
        return connect(wire, version, capabilities)

    return spawn


@pytest.fixture
def serve(connect, tmp_path):
    """`serve(db, *options)` starts `acp-host serve`, whose `join(version, name)` adds a client."""
    with contextlib.ExitStack() as cleanup:

        def start(db, *options, cwd=tmp_path, **settings):
            server = Server(connect, db, *options, cwd=cwd, **settings)
            cleanup.callback(lambda: sys.stderr.write(server.stderr[-8000:]))
            cleanup.callback(server.kill)
            return server

        yield start


@pytest.fixture
def shared_host(connect):
    """`shared_host(db, **host_options)` starts one host, and its `join(version)` adds a client."""
    with contextlib.ExitStack() as cleanup:

        def start(db, **options):
            host = SharedHost(connect, db, **options)
            cleanup.callback(host.kill)
            return host

        yield start


@pytest.fixture
def certificate(tmp_path):
    """A self-signed one for 127.0.0.1: its `path`, the `options` to serve it, and `trust` in it."""
    path, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    openssl = require(shutil.which("openssl"), "openssl is missing")
    command = [openssl, *request.split(), "-out", path, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return SimpleNamespace(
        path=str(path),
        options=["--tls-cert", path, "--tls-key", key],
        trust=ssl.create_default_context(cafile=path),
    )
