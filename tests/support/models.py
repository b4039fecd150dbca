"""Fixtures for the model backend. Every provider's address is the test's own loopback server."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import threading

import pytest

from acp_host import Host
from acp_host.backends.model import ModelBackend
from acp_host.backends.model.providers import PROVIDERS
from tests.support.model_provider import Provider
from tests.support.needs import ROOT
from tests.support.waiting import PATIENCE
from tests.support.wires import SocketWire

KEY = "sk-planted-provider-0123456789"
TOKEN = "planted-mcp-9876543210"
MODELS = {"anthropic": "anthropic:claude-sonnet-5-5", "chat": "openai:tiny"}
MODELS["responses"] = "openai-responses:gpt-6.1-sol"
MCP_SERVER = str(ROOT / "tests/support/mcp_server.py")
KIT = {
    "type": "stdio",
    "name": "kit",
    "command": sys.executable,
    "args": [MCP_SERVER],
    "env": [{"name": "KIT_TOKEN", "value": TOKEN}],
}


@pytest.fixture
def provider(monkeypatch):
    provider = Provider()
    for each in PROVIDERS.values():
        path = "" if each.api == "anthropic" else "/v1"
        monkeypatch.setenv(f"{each.prefix}_BASE_URL", provider.url + path)
        monkeypatch.setenv(f"{each.prefix}_API_KEY", KEY)
    yield provider
    provider.close()
    assert not provider.faults


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    return request.param


@pytest.fixture
def hosted(provider, connect, sqlite_db):
    """`hosted(backend_or_model)` gives the client of a new host, which runs in a thread.

    That spares each test pydantic-ai's import. Tests that kill a host use `spawn`.
    """

    async def serve(backend, end):
        reader, writer = await asyncio.open_connection(sock=end, limit=2**26)

        async def send(data):
            writer.write(data)

        async with Host(backend, sqlite_db, unattended=0) as host:
            with contextlib.suppress(ConnectionError):
                await host.serve(reader, send)
        writer.close()

    with contextlib.ExitStack() as cleanup:

        def start(backend, version=2, **settings):
            if isinstance(backend, str):
                backend = ModelBackend(models=[backend], **{"tools": False} | settings)
            ours, theirs = socket.socketpair()
            thread = threading.Thread(target=asyncio.run, args=[serve(backend, theirs)])
            thread.start()
            cleanup.callback(thread.join, PATIENCE)
            client = connect(SocketWire(ours), version)
            cleanup.callback(client.close)
            return client

        yield start


@pytest.fixture
def http_kit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, MCP_SERVER, str(listener.fileno())]
        env = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=tmp_path, env=env)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    headers = [{"name": "Authorization", "value": f"Bearer {TOKEN}"}]
    yield {"type": "http", "name": "web", "url": url, "headers": headers}
    process.kill()
    process.wait()


def error_of(turn):
    assert turn.stop_reason() == "error", turn.outcome()
    return turn.outcome()["error"]


def unasked(client, **setup):
    """A new session in which tools run without asking."""
    session = client.new_session(**setup)
    client.configure(session, "mode", "auto")
    return session
