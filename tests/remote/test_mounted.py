"""The ASGI app under a plain uvicorn, alone and inside an embedder's app."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading

import httpx2
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from websockets.exceptions import InvalidStatus

from acp_host import App, Caller, Host, Limits
from tests.remote.test_tokens import INITIALIZE
from tests.support.backends import scripted
from tests.support.client import counted
from tests.support.needs import ROOT
from tests.support.servers import WIRES, WebSocketWire, bearer, make_token
from tests.support.waiting import PATIENCE, eventually


def get(url, **headers):
    return httpx2.get(url, headers=headers, trust_env=False)


@pytest.fixture
def run():
    """`run(app)` serves it in a thread, and gives its address."""
    with contextlib.ExitStack() as cleanup:

        def run(app):
            listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
            config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1)
            server = uvicorn.Server(config)
            thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
            thread.start()
            cleanup.callback(thread.join, PATIENCE)
            cleanup.callback(setattr, server, "should_exit", True)
            eventually(lambda: server.started)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

        yield run


def test_the_example(connect, tmp_path, over):
    log = tmp_path / "log"
    with log.open("w") as output:
        example = subprocess.Popen(
            [sys.executable, ROOT / "examples" / "asgi_app.py", "0"],
            cwd=tmp_path,
            env=os.environ | {"API_KEYS": "ada:one,bob:two"},
            stdout=output,
            stderr=output,
        )
    try:
        base = eventually(lambda: re.search(r"running on (\S+) ", log.read_text()))[1]
        ada, bob = (connect(WIRES[over](f"{base}/agent/acp", key)) for key in ("one", "two"))
        session = ada.new_session()
        assert ada.prompt(session, "hi\nthere") == "ada said: hi\nthere"
        assert bob.list_sessions() == []
        assert get(base).text == "Your own pages"
        assert "ada said" in get(f"{base}/agent/session?id={session}", **bearer("one")).text
        assert get(f"{base}/agent/", **bearer("three")).status_code == 401
        ada.close()
        bob.close()
    finally:
        example.terminate()
        example.wait(PATIENCE)
    assert "Application shutdown complete" in log.read_text()
    assert "ERROR" not in log.read_text()


def test_alone_it_runs_its_host_and_keeps_its_limits(run, connect, sqlite_db, tmp_path):
    limits = Limits(max_message_bytes=1000)
    base = run(App(Host(scripted, sqlite_db), roots=str(tmp_path), limits=limits, viewer=False))
    client = connect(WebSocketWire(f"{base}/acp", make_token(sqlite_db, "ada")))
    session = client.new_session()
    assert client.refused("session/new", client.setup_params(cwd="/")) == -32602
    assert client.prompt(session, ("count", 0, 500)) == counted(0, 500)
    assert get(base).status_code == 404
    client.start_prompt(session, "x" * 1000)
    client.wait_ended()
    assert client.wire.socket.close_code == 1009


def test_a_forgotten_lifespan_is_explained(run, sqlite_db):
    base = run(Starlette(routes=[Mount("/agent", App(Host(scripted, sqlite_db)))]))
    answer = get(f"{base}/agent/health")
    assert answer.status_code == 503 and "lifespan" in answer.text


def test_an_embedders_cookie_and_users(run, connect, sqlite_db, tmp_path):
    users = {"a": Caller.this_user(), "b": Caller("bob", roots=(tmp_path / "bob",))}

    async def authenticate(token):
        return users.get(token)

    app = App(
        Host(scripted, sqlite_db),
        authenticate=authenticate,
        credential=lambda request: request.cookies.get("login"),
        recheck=0.05,
        roots=[tmp_path],
    )
    base = run(app)
    url = f"{base}/acp"
    admin, bob = (connect(WebSocketWire(url, headers={"Cookie": f"login={n}"})) for n in users)
    assert admin.refused("session/new", admin.setup_params(cwd="/")) == -32602
    assert bob.refused("session/new", bob.setup_params()) == -32602
    session = bob.new_session(cwd=str(tmp_path / "bob"))
    assert session in get(base, Cookie="login=b").text
    with pytest.raises(InvalidStatus, match="401"):
        WebSocketWire(url, make_token(sqlite_db, "ada"))
    with pytest.raises(InvalidStatus, match="403"):
        WebSocketWire(url, headers={"Cookie": "login=b", "Origin": "https://other.example"})

    users["b"] = Caller("bob", "auditor")
    bob.wait_ended()
    assert len(admin.list_sessions()) == 1
    del users["a"]
    admin.wait_ended()


def test_an_http_connection_that_nobody_reads_is_given_up(run, sqlite_db):
    host = Host(scripted, sqlite_db, stall_timeout=0.05)
    url = f"{run(App(host))}/acp"
    headers = bearer(make_token(sqlite_db, "ada"))
    assert httpx2.post(url, json=INITIALIZE, headers=headers, trust_env=False).status_code == 200
    eventually(lambda: not host.connections)


def test_a_client_that_stalls_for_long_is_disconnected(run, connect, sqlite_db, tmp_path):
    host = Host(scripted, sqlite_db, stall_timeout=0.05)
    url = f"{run(App(host, roots=[tmp_path]))}/acp"
    client = connect(WebSocketWire(url, make_token(sqlite_db, "ada"), compression=None))
    session = client.new_session()
    client.stop_reading()
    client.start_prompt(session, ("count", 0, 600, 50_000))
    eventually(lambda: not host.connections)
