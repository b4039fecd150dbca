"""`acp-host`, with a fault that a variable chooses.

KILL_AT=N       SIGKILL at the Nth chance: just before and just after each commit
SEALING=1       count only the commits that pack chunks from the tail
KILL_AFTER=TEXT SIGKILL after a statement that has this text
SPARE=N         but not after the first N of those
NO_ROOM_AT=N    from the Nth chance on, no file can be written
CLOCK=PATH      the wall clock is off by the seconds in this file
"""

import contextlib
import itertools
import os
import resource
import signal
import time
from pathlib import Path


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


def shift_clock(offset):
    real = time.time_ns
    time.time_ns = lambda: real() + int(offset.read_text()) * 10**9
    time.time = lambda: time.time_ns() / 10**9


def strike_at(chosen, fault):
    from acp_host.store.database import Database

    write, chances = Database.write, itertools.count(1)
    only_sealing, count_tail = "SEALING" in os.environ, "SELECT count(*) FROM tail"

    @contextlib.contextmanager
    def unlucky_write(database, **how):
        with write(database, **how) as conn:
            waiting = only_sealing and conn.exec_driver_sql(count_tail).scalar()
            yield conn
            counts = not only_sealing or conn.exec_driver_sql(count_tail).scalar() < waiting
            if counts and next(chances) == chosen:
                fault()
        if counts and next(chances) == chosen:
            fault()

    Database.write = unlucky_write


def die_after(text):
    from sqlalchemy import Engine, event

    spared = itertools.count(int(os.environ.get("SPARE", 0)), -1)

    @event.listens_for(Engine, "after_cursor_execute")
    def strike(_conn, _cursor, sql, *_):
        if text in sql and not next(spared):
            die()


if __name__ == "__main__":
    if path := os.environ.get("CLOCK"):
        shift_clock(Path(path))
    if chance := os.environ.get("KILL_AT"):
        strike_at(int(chance), die)
    if chance := os.environ.get("NO_ROOM_AT"):
        strike_at(int(chance), fill_disk)
    if (text := os.environ.get("KILL_AFTER")) is not None:
        die_after(text)

    from acp_host.cli import main

    main()
