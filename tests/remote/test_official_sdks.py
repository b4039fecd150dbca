"""Both official SDKs' remote transports, in both versions."""

import asyncio
import contextlib
import json
import os
import subprocess

import httpx2
import pytest

from tests.acceptance.test_official_sdks import PROMPTS, Editor, check
from tests.support.servers import DIRECT, bearer
from tests.support.view import View
from tests.support.waiting import PATIENCE


@pytest.fixture
def url(server, over):
    return server.url if over == "http" else server.url.replace("http", "ws")


def test_the_typescript_sdk(node_dir, server, url, version, tmp_path):
    transport = ["node", node_dir / "remote.mjs", url]
    done = subprocess.run(
        ["node", node_dir / "drive.mjs", str(version), json.dumps(PROMPTS), *transport],
        cwd=tmp_path,
        env=os.environ | {"ACP_HOST_TOKEN": server.token()},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stderr, server.stderr) == (0, "", "")
    check(json.loads(done.stdout), version)


@contextlib.asynccontextmanager
async def python_editor(version, url, token):
    from acp.http.client import create_http_stream
    from acp.ws.client import create_websocket_stream

    editor = Editor(version)
    async with httpx2.AsyncClient(**DIRECT) as http:
        if url.startswith("ws"):
            transport = await create_websocket_stream(url, headers=bearer(token))
        else:
            transport = create_http_stream(url, client=http, headers=bearer(token))
        editor.agent = editor.sdk.connect_to_agent(editor, transport)
        info = editor.sdk.schema.Implementation(name="python-sdk", version="1")
        await editor.agent.initialize(version, **({"info": info} if version == 2 else {}))
        try:
            yield editor
        finally:
            await editor.agent.close()


@pytest.mark.anyio
async def test_the_python_sdk(server, url, version, tmp_path):
    place = {"cwd": str(tmp_path), "mcp_servers": []}
    async with python_editor(version, url, server.token()) as first:
        session = (await first.agent.new_session(**place)).session_id
        assert await first.prompt(session, "work") == "end_turn"
        first.spoke.clear()
        endless = asyncio.create_task(first.prompt(session, "endless"))
        await first.spoke.wait()

        async with python_editor(version, url, server.token()) as second:
            agent = second.agent
            if version == 1:
                await agent.load_session(session_id=session, **place)
            else:
                await agent.resume_session(session, **place, replay_from={"type": "start"})
            assert View(version, second.updates).texts() == ["true", "and on"]
            await (agent.cancel if version == 1 else agent.cancel_session)(session_id=session)
            assert await endless == "cancelled"
            await agent.delete_session(session_id=session)
            assert (await agent.list_sessions()).sessions == []
    assert server.stderr == ""
