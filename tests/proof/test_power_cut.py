"""A killed process leaves its writes in the kernel's cache. A power cut takes those too."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.databases import Cluster
from tests.support.logs import problems
from tests.support.needs import require
from tests.support.processes import stdio_command
from tests.support.wires import ProcessWire

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it preloads a library")


@pytest.fixture(scope="module")
def synced_only(tmp_path_factory):
    compiler = require(shutil.which("cc"), "There is no C compiler")
    library = tmp_path_factory.mktemp("preload") / "synced_only.so"
    source = Path(__file__).with_name("synced_only.c")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return library


DRIP = ("repeat", 10**9, ("say", "drip "), ("flush",))


def seen_before_a_kill(client, step, frames):
    session = client.new_session()
    client.prompt(session, "first")
    turn = client.start_prompt(session, step)
    client.find(lambda _: True, turn.since + frames)
    client.kill()
    [seen] = client.view(session, turn.since).texts()
    return session, seen


def check_survivor(client, db, session, seen):
    first, saved = client.load(session).answers
    assert first == "heard: first" and saved.startswith(seen)
    assert client.prompt(session, "go on").endswith("heard: go on")
    assert not problems(db)


# One commit a chunk fills the tail, and later packs it and checkpoints the WAL.
@pytest.mark.parametrize(
    ("step", "frames"),
    [(("count", 0, 10**12), 10), (("count", 0, 10**12), 50_000), (DRIP, 5), (DRIP, 1500)],
)
def test_what_a_client_saw_was_synced(synced_only, connect, spawn, tmp_path, step, frames):
    cache, disk = tmp_path / "cache", tmp_path / "disk"
    cache.mkdir()
    disk.mkdir()
    preloaded = ["env", f"LD_PRELOAD={synced_only}", f"CACHE={cache}", f"DISK={disk}"]
    client = connect(ProcessWire([*preloaded, *stdio_command(str(cache / "log.db"))], cwd=tmp_path))
    session, seen = seen_before_a_kill(client, step, frames)
    check_survivor(spawn(survivor := str(disk / "log.db")), survivor, session, seen)


def test_on_postgres_too_though_its_default_is_not_to_wait(synced_only, spawn):
    with Cluster(durable=True) as cluster, cluster.database() as db:
        cluster.stop()
        cache, disk = cluster.directory / "data", cluster.directory / "disk"
        subprocess.run(["cp", "-a", cache, disk], check=True)
        library = shutil.copy(synced_only, cluster.directory)  # where the server's user can read
        lazy = ("--synchronous_commit=off", "--wal_writer_delay=10s")
        cluster.start(*lazy, LD_PRELOAD=library, CACHE=str(cache), DISK=str(disk))
        session, seen = seen_before_a_kill(spawn(db), DRIP, 300)
        cluster.stop(crash=True)
        shutil.rmtree(cache)
        disk.rename(cache)
        cluster.start()
        check_survivor(spawn(db), db, session, seen)
