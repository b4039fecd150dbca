"""`acp-host`, with a fault that a variable chooses.

KILL_AT=N       SIGKILL at the Nth chance: just before and just after each commit
KILL_AFTER=TEXT SIGKILL after a statement that has this text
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

    @contextlib.contextmanager
    def unlucky_write(database):
        with write(database) as conn:
            yield conn
            if next(chances) == chosen:
                fault()
        if next(chances) == chosen:
            fault()

    Database.write = unlucky_write


def die_after(text):
    from sqlalchemy import Engine, event

    event.listen(Engine, "after_cursor_execute", lambda _, __, sql, *___: text in sql and die())


if __name__ == "__main__":
    if path := os.environ.get("CLOCK"):
        shift_clock(Path(path))
    if chance := os.environ.get("KILL_AT"):
        strike_at(int(chance), die)
    if chance := os.environ.get("NO_ROOM_AT"):
        strike_at(int(chance), fill_disk)
    if text := os.environ.get("KILL_AFTER"):
        die_after(text)

    from acp_host.cli import main

    main()
