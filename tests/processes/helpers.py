import contextlib
import os
import signal
import time
from pathlib import Path

from acp_host.conversation.events import Fact
from tests.support.client import counted
from tests.support.databases import connect, is_postgres, sql
from tests.support.waiting import eventually


def host_pid(client, session=None):
    """The process that runs this client's turns."""
    return int(client.prompt(session or client.new_session(), ("pid",)))


def quit_editor(client):
    os.killpg(client.wire.process.pid, signal.SIGKILL)
    client.close()


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield pid
    finally:
        os.kill(pid, signal.SIGCONT)


def is_unbroken_count(text):
    return bool(text) and text == counted(0, len(text.split()))


@contextlib.contextmanager
def writes_locked(db):
    """Keep every host from writing, as a long import or an operator's transaction would."""
    with contextlib.closing(connect(db)) as connection:
        lock = "BEGIN; LOCK hosts, sessions IN EXCLUSIVE MODE"
        connection.execute(lock if is_postgres(db) else "BEGIN IMMEDIATE")
        yield
        connection.execute("COMMIT")


@contextlib.contextmanager
def paused_between_commits(pid, db):
    """A process that halts inside a commit keeps SQLite's one write lock."""
    with contextlib.ExitStack() as stack:
        with contextlib.nullcontext() if is_postgres(db) else writes_locked(db):
            stack.enter_context(paused(pid))
            wait_until_stopped(pid)
        yield


def wait_until_stopped(pid):
    def states():
        threads = Path(f"/proc/{pid}/task").glob("*/stat")
        return {thread.read_text().rpartition(")")[2].split()[0] for thread in threads}

    eventually(lambda: states() == {"T"}, "the process to stop")


def let_pass(seconds):
    """For showing that a timeout does not strike: the time itself is the condition."""
    time.sleep(seconds)


def wait_until_held(db, number):
    held = "SELECT count(*) FROM acp_events WHERE kind = ?"
    eventually(lambda: sql(db, held, str(Fact.HELD)) == [(number,)], "prompts to be held")


def stop_reasons(db):
    return [reason for (reason,) in sql(db, "SELECT stop_reason FROM acp_turns ORDER BY turn")]
