import json
import os
import shutil
from pathlib import Path

import pytest

import acp_host
from tests.processes.backends import SPEC
from tests.support.needs import ROOT
from tests.support.processes import ACP_HOST, stdio_command
from tests.support.wires import ProcessWire


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """A private copy of the package for commands to run. A host notices when its code changes."""
    folder = tmp_path_factory.mktemp("install")
    shutil.copytree(Path(acp_host.__file__).parent, folder / "acp_host")
    shutil.copytree(ROOT / "migrations", folder / "migrations")
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT}")
    return folder


@pytest.fixture
def editor(connect, cli, tmp_path, sqlite_db):
    """`editor(version, *options)` runs `acp-host stdio` as an editor would, and gives a client."""

    def editor(version=2, *options, db=sqlite_db, backend=SPEC, env=None, cwd=tmp_path):
        command = [*ACP_HOST, "stdio", "--db", db, *(["--backend", backend] if backend else [])]
        return connect(ProcessWire([*command, *map(str, options)], env, cwd=cwd), version)

    yield editor
    cli("stop", "--all", status=None)


@pytest.fixture
def status(cli, sqlite_db):
    return lambda db=sqlite_db: json.loads(cli("status", "--json", "--db", db).stdout)


@pytest.fixture
def node(spawn):
    """`node(db, version, *options)` starts a host in a process of its own, and gives its client."""
    return lambda db, version=2, *options: spawn(db, version, *options, backend=SPEC)


@pytest.fixture
def sharing(connect, tmp_path):
    """`sharing(db, 1, 2)` gives a new session, then a process on it for each version."""

    def sharing(db, *versions, options=()):
        command = stdio_command(db, *options, backend=SPEC)
        wires = [ProcessWire(command, cwd=tmp_path) for _ in versions]  # they start side by side
        first, *others = map(connect, wires, versions, strict=True)
        session = first.new_session()
        for client in others:
            client.load(session)
        return session, first, *others

    return sharing
