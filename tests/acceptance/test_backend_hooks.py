"""Backends that are objects: resources, refused settings, private state, work between turns."""

import asyncio
import contextlib
import itertools

import pytest

from acp_host import Backend, RpcError
from tests.support.backends import scripted
from tests.support.client import emit


class Hooked(Backend):
    config_options = scripted.config_options

    def __init__(self):
        self._openings = itertools.count(1)
        self._tasks = []

    @contextlib.asynccontextmanager
    async def open(self, session):
        if session.cwd == "/forbidden":
            raise RpcError(-32000, "Sign in first")
        yield f"resource {next(self._openings)}"

    async def configure(self, session, config_id, value):
        if value == "large":
            raise RpcError(-32602, "Not on this plan")

    async def reply(self, turn):
        async def unprompted(turn):
            await turn.say("unprompted")

        async def afterwards(prompt_task):
            await prompt_task
            await turn.session.say("afterwards")

        match turn.text:
            case "resource":
                await turn.say(turn.session.resource)
            case "count":
                await turn.remember("secret count", (await turn.recall("secret count") or 0) + 1)
                await turn.say(str(await turn.recall("secret count")))
            case "follow up":
                turn.session.start_turn(unprompted)
            case "speak later":
                self._tasks.append(asyncio.create_task(afterwards(asyncio.current_task())))


hooked = Hooked()


@pytest.fixture
def start(spawn):
    return lambda db, version=2: spawn(db, version, backend=f"{__name__}:hooked")


def test_each_session_keeps_its_own_resource_between_turns(start, sqlite_db):
    client = start(sqlite_db)
    first, second = client.new_session(), client.new_session()
    answers = [client.prompt(session, "resource") for session in (first, second, first)]
    assert answers == ["resource 1", "resource 2", "resource 1"]


def test_a_backend_that_cannot_open_leaves_no_session(start, db):
    client = start(db)
    assert client.refused("session/new", client.setup_params(cwd="/forbidden")) == -32000
    assert client.list_sessions() == []
    assert client.updates() == []


def test_a_backend_can_refuse_a_config_value(start, sqlite_db):
    client = start(sqlite_db)
    session = client.new_session()
    error = client.start_configure(session, "model", "large").error()
    assert error == {"code": -32602, "message": "Not on this plan"}
    assert client.resume(session)["configOptions"] == scripted.config_options


def test_private_state_outlives_the_process_and_reaches_no_client(start, db):
    for count in ("1", "2"):
        client = start(db)
        known = client.list_sessions()
        session = known[0]["sessionId"] if known else client.new_session()
        client.load(session)
        assert client.prompt(session, "count") == count
        client.kill()
        assert "secret count" not in str(client.frames)


def test_a_backend_speaks_between_turns_and_starts_its_own(start, sqlite_db, version):
    client = start(sqlite_db, version)
    session = client.new_session()
    client.prompt(session, "speak later")
    client.wait_text("afterwards")
    client.prompt(session, "follow up")
    client.wait_text("unprompted")
    client.prompt(session, "resource")
    assert client.load(session).texts() == ["afterwards", "unprompted", "resource 1"]
    if version == 2:
        assert sum(update.get("state") == "running" for update in client.updates()) == 4


def test_background_work_with_unusable_ids_does_not_jam_the_session(spawn, sqlite_db):
    client = spawn(sqlite_db)
    session = client.new_session()
    background = [{"type": "tool_call", "toolCallId": id} for id in ("", "x" * 9000)]
    client.prompt(session, emit("state_update", state="running", background=background))
    assert client.request("session/close", {"sessionId": session}) == {}
    client.load(session)
    assert client.prompt(session, "next") == "heard: next"
