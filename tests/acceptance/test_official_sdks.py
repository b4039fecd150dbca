"""Both official SDKs drive the real process: work, cancel, kill, list, load, go on, delete."""

import asyncio
import contextlib
import json
import subprocess
from asyncio.subprocess import PIPE

import pytest

from tests.support.client import blocks
from tests.support.processes import stdio_command
from tests.support.view import View
from tests.support.waiting import PATIENCE

PROMPTS = {
    "work": blocks(("think", "hmm"), ("plan", "build"), ("tool", "build", ("approve", "Build?"))),
    "endless": blocks(("say", "and on"), ("hang",)),
    "config": blocks(("report", "config")),
}


def check(seen, version):
    assert seen["stops"] == ["end_turn", "cancelled", "end_turn"]
    assert (seen["listed"], seen["gone"]) == (1, -32002)
    live, reopened = View(version, seen["live"]), View(version, seen["reopened"])
    assert live.texts() == reopened.texts()[:-1] == ["true", "and on"]
    assert json.loads(reopened.texts()[-1])["model"] == "large"
    for view in (live, reopened):
        assert view.texts("thought") == ["hmm"]
        assert [entry["content"] for entry in view.plans["main"]] == ["build"]
        assert [(c["title"], c["status"]) for c in view.of("tool_call")] == [("build", "completed")]


def test_the_typescript_sdk_drives_the_host(node_dir, sqlite_db, version, tmp_path):
    arguments = [str(version), json.dumps(PROMPTS), *stdio_command(sqlite_db)]
    done = subprocess.run(
        ["node", node_dir / "drive.mjs", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stderr) == (0, "")
    check(json.loads(done.stdout), version)


class Editor:
    """A client written on the Python SDK."""

    def __init__(self, version):
        import acp
        from acp.experimental import v2

        self.version = version
        self.sdk = acp if version == 1 else v2
        self.updates = []
        self.spoke = asyncio.Event()
        self._state = "idle"
        self._stops = asyncio.Queue()

    @contextlib.asynccontextmanager
    async def connected(self, db):
        host = await asyncio.create_subprocess_exec(*stdio_command(db), stdin=PIPE, stdout=PIPE)
        self.agent = self.sdk.connect_to_agent(self, host.stdin, host.stdout)
        info = self.sdk.schema.Implementation(name="python-sdk", version="1")
        try:
            await self.agent.initialize(
                self.version, **({"info": info} if self.version == 2 else {})
            )
            yield self
        finally:
            await self.agent.close()
            host.kill()
            await host.wait()

    async def prompt(self, session, name):
        response = await self.agent.prompt(session_id=session, prompt=PROMPTS[name])
        return response.stop_reason if self.version == 1 else await self._stops.get()

    async def session_update(self, session_id, update, **_):
        update = update.model_dump(mode="json", by_alias=True, exclude_none=True)
        self.updates.append(update)
        if update["sessionUpdate"] == "agent_message_chunk":
            self.spoke.set()
        if update["sessionUpdate"] == "state_update":
            if update["state"] == "idle" and self._state != "idle":
                self._stops.put_nowait(update["stopReason"])
            self._state = update["state"]

    async def request_permission(self, options, **_):
        allow = next(option for option in options if option.kind == "allow_once")
        outcome = {"outcome": "selected", "optionId": allow.option_id}
        return self.sdk.schema.RequestPermissionResponse.model_validate({"outcome": outcome})


@pytest.mark.anyio
async def test_the_python_sdk_drives_the_host(sqlite_db, version, tmp_path, caplog):
    from acp import RequestError

    async with Editor(version).connected(sqlite_db) as first:
        agent = first.agent
        session = (await agent.new_session(cwd=str(tmp_path), mcp_servers=[])).session_id
        await agent.set_config_option(config_id="model", session_id=session, value="large")
        stops = [await first.prompt(session, "work")]
        first.spoke.clear()
        endless = asyncio.create_task(first.prompt(session, "endless"))
        await first.spoke.wait()
        await (agent.cancel if version == 1 else agent.cancel_session)(session_id=session)
        stops.append(await endless)

    async with Editor(version).connected(sqlite_db) as second:
        agent = second.agent
        listed = len((await agent.list_sessions()).sessions)
        place = {"session_id": session, "cwd": str(tmp_path), "mcp_servers": []}
        if version == 1:
            await agent.load_session(**place)
        else:
            await agent.resume_session(**place, replay_from={"type": "start"})
        stops.append(await second.prompt(session, "config"))
        await agent.delete_session(session_id=session)
        with pytest.raises(RequestError) as gone:
            await agent.resume_session(**place)

    seen = {"live": first.updates, "reopened": second.updates, "gone": gone.value.code}
    check(seen | {"stops": stops, "listed": listed}, version)
    assert caplog.records == []
