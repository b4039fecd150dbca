"""The embedding examples, and the pages that quote them."""

import os
import re
import runpy
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from starlette.testclient import TestClient

from acp_host import toolkit, wrapping
from tests.fixtures.test_upgrade import COMMIT
from tests.support.needs import ROOT
from tests.support.waiting import PATIENCE
from tests.support.wires import ProcessWire

EXAMPLES = ROOT / "examples"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/embedding.md", "docs/store.md", "docs/toolkit.md"]
)
def test_each_listing_is_an_example_file(page):
    listings = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    sources = [path.read_text() for path in EXAMPLES.glob("*.py")]
    assert listings
    assert [code for code in listings if not any(s.endswith(code) for s in sources)] == []


def test_the_manual_has_every_public_name():
    quoted = re.findall(r"`(?:await )?(\w+)", (ROOT / "docs/toolkit.md").read_text())
    assert {*toolkit.__all__, *wrapping.__all__} - set(quoted) == set()


def test_the_toolkit_guards_files_and_secrets(spawn, sqlite_db, tmp_path):
    (tmp_path / "notes").write_text("The key is sk-12345678.")
    client = spawn(sqlite_db, 1, backend="examples.reader:reply", env={"MY_KEY": "sk-12345678"})
    session = client.new_session()
    assert client.prompt(session, "notes") == "The key is [hidden]."
    assert "outside" in str(client.start_prompt(session, "../notes").outcome())


def test_an_agent_behind_a_socket_is_wrapped(connect, tmp_path, version, node_dir):
    def serve_one(server):
        with server.accept()[0] as ends:
            return subprocess.Popen(["node", node_dir / "agent.mjs", "1"], stdin=ends, stdout=ends)

    path = os.path.join(os.environ["XDG_RUNTIME_DIR"], "agent")
    command = [sys.executable, EXAMPLES / "socket_agent.py", path]
    with socket.create_server(path, family=socket.AF_UNIX) as server, ThreadPoolExecutor() as pool:
        server.settimeout(PATIENCE)
        accepting = pool.submit(serve_one, server)
        client = connect(ProcessWire(command, cwd=tmp_path), version)
        agent = accepting.result()
    session = client.new_session()
    answer = client.prompt(session, "hello")
    client.close()
    agent.wait(PATIENCE)
    assert answer == "small heard: hello"
    without_agent = connect(ProcessWire(command, cwd=tmp_path), version)
    assert without_agent.load(session).texts() == [answer]
    assert "could not be started" in str(without_agent.start_prompt(session, "more").outcome())


def test_the_graph_remembers(spawn, sqlite_db):
    client = spawn(sqlite_db, backend="examples.counting_graph:graph")
    session = client.new_session()
    assert [client.prompt(session, "hi") for _ in "ab"][-1] == "I have 3 messages."


def test_every_link_between_pages_leads_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


@pytest.mark.parametrize(("name", "answer"), [("shout.py", "HELLO"), ("notebook.py", "- hello\n")])
def test_an_agent_answers_and_remembers(connect, tmp_path, version, name, answer):
    def start():
        return connect(ProcessWire([sys.executable, EXAMPLES / name], cwd=tmp_path), version)

    client = start()
    session = client.new_session()
    prompt = client.start_prompt(session, "hello")
    client.choose(client.asked(), "allow_once")
    assert prompt.text() == answer
    client.close()
    assert start().load(session).texts() == [answer]


def test_the_store_alone(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLES / "store_only.py"], cwd=tmp_path)
    assert output.decode().splitlines() == ["user_message Hello?", "agent_message Hello there."]
    with closing(sqlite3.connect(tmp_path / "sessions.db")) as conn:
        assert conn.execute("SELECT turns, busy FROM acp_sessions").fetchall() == [(1, 0)]


def test_those_of_the_first_release_that_have_changed_since_still_run(tmp_path, monkeypatch):
    archive = subprocess.check_output(["git", "archive", COMMIT, "examples"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=tmp_path, check=True)
    old = tmp_path / "examples"
    changed = {p.name for p in old.iterdir() if p.read_text() != (EXAMPLES / p.name).read_text()}
    assert changed == {"asgi_app.py", "test_notebook.py"}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-k", "not trio"]
    assert b"1 passed" in subprocess.check_output(command, cwd=old)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("API_KEYS", "ada:secret")
    with TestClient(runpy.run_path(old / "asgi_app.py")["app"], "http://localhost") as client:
        assert client.get("/agent/", headers={"Authorization": "Bearer secret"}).is_success


def test_the_in_memory_client(tmp_path):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", EXAMPLES]
    assert b"1 passed" in subprocess.check_output(command, cwd=tmp_path)
