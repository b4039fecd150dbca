import contextlib

import pytest

from tests.cli.programs import Program, Terminal
from tests.support.processes import SCRIPTED


@pytest.fixture(autouse=True)
def in_project(home, tmp_path, monkeypatch):
    """Commands run where the test's clients make their sessions, with no host left behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACP_HOST_IN_PROCESS", "1")
    monkeypatch.setenv("ACP_HOST_BACKEND", SCRIPTED)
    monkeypatch.setenv("TZ", "UTC")


@pytest.fixture
def start():
    """`start(*args)` runs a command on pipes, and `start(*args, tty=True)` on a terminal."""
    with contextlib.ExitStack() as cleanup:

        def start(*args, tty=False):
            program = (Terminal if tty else Program)(*args)
            cleanup.callback(program.close)
            return program

        yield start
