"""What the protocol's two schemas ask beyond the main methods."""

import asyncio

import pytest

from acp_host import Backend, Capabilities
from tests.support.client import emit, text_block
from tests.support.databases import sql

TOKENS = {"session": {"tokenUsage": {}}}


@pytest.mark.parametrize(("version", "offered"), [(1, {}), (1, TOKENS), (2, {})])
def test_a_turns_tokens_reach_each_client_once_in_its_own_form(sqlite_db, spawn, version, offered):
    client = spawn(sqlite_db, version, capabilities=offered)
    session, takes_updates = client.new_session(), version == 2 or bool(offered)
    given = {"input_tokens": 10, "cachedReadTokens": 100, "outputTokens": 5, "totalTokens": 115}
    ending = client.start_prompt(session, ("usage", given | {"model": "m"})).outcome()
    assert ("usage" in ending) == (not offered)
    reported = emit("token_usage", usage={"totalTokens": 3})
    client.prompt(session, reported, emit("session_rewound", cursorId="x"), ("usage", given))
    counted = [
        (u["usage"].get("inputTokens"), u.get("model")) for u in client.updates(kind="token_usage")
    ]
    assert counted == [(110, "m"), (None, None)] * takes_updates


def test_options_are_told_without_making_or_changing_a_session(sqlite_db, spawn, version):
    client = spawn(sqlite_db, version)
    fresh = client.request("session/options", {"cwd": client.cwd})
    assert sql(sqlite_db, "SELECT * FROM acp_sessions") == []
    session = client.new_session()
    assert fresh | {"sessionId": session} == client.setup
    client.configure(session, "model", "large")
    other, events = spawn(sqlite_db, version), sql(sqlite_db, "SELECT events FROM acp_sessions")
    kept = other.request("session/options", {"cwd": client.cwd, "sessionId": session})
    assert sql(sqlite_db, "SELECT events FROM acp_sessions") == events and not other.updates()
    assert kept == other.resume(session) != fresh
    assert other.refused("session/options", {"cwd": "/", "sessionId": session}) == -32602
    assert other.refused("session/options", {"cwd": "/", "sessionId": "none"}) == -32002
    assert other.refused("session/options", {"cwd": "here"}) == -32602


def test_initial_options_that_do_not_fit_are_ignored_and_bad_requests_refused(sqlite_db, spawn):
    client = spawn(sqlite_db)
    values = [("nothing", "x"), ("mode", "no such"), ("verbose", "on"), ("model", "large")]
    given = [{"configId": id, "type": "id", "value": value} for id, value in values]
    client.new_session(configOptions=given)
    assert [option["currentValue"] for option in client.setup["configOptions"]] == [
        "ask",
        "large",
        False,
    ]
    server = {"type": "stdio", "name": "a", "command": "/bin/true"}
    image = {"type": "image", "data": "AA==", "mimeType": "image/png"}
    for bad in (
        {"configOptions": given[:1] * 2},
        {"mcpServers": [server, server]},
        {"mcpServers": [server | {"command": "true"}]},
        {"systemPrompt": {"mode": "append", "content": [text_block("a"), image]}},
    ):
        assert client.refused("session/new", client.setup_params(**bad)) == -32602


class Chatty(Backend):
    capabilities = Capabilities(auth_methods=[{"type": "agent", "methodId": "web", "name": "Web"}])

    async def login(self, peer, method_id):
        await asyncio.Event().wait()

    async def reply(self, turn):
        asking = asyncio.create_task(turn.approve("May I?"))
        await asyncio.sleep(0)
        await turn.say("Meanwhile")
        await asking


def test_a_turn_requires_action_only_while_nothing_else_happens(sqlite_db, spawn):
    client = spawn(sqlite_db, backend=f"{__name__}:Chatty")
    turn = client.start_prompt(client.new_session(), "Go")
    client.wait_text("Meanwhile")
    said = client.find(lambda frame: "Meanwhile" in str(frame))
    states = [update["state"] for update in client.updates(until=said, kind="state_update")]
    assert states[-2:] == ["requires_action", "running"]
    client.wait_update("state_update", said, state="requires_action")
    client.choose(client.asked(), "allow_once")
    assert turn.stop_reason() == "end_turn"


def test_a_login_can_be_cancelled(sqlite_db, spawn):
    client = spawn(sqlite_db, backend=f"{__name__}:Chatty")
    login = client.start("auth/login", {"methodId": "web"})
    login.cancel()
    assert login.error()["code"] == -32800
