"""`Store` as all that an agent needs, with no host."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

import pytest
import trio

from acp_host import ConflictError, Store, UnknownSessionError
from tests.support import schema
from tests.support.client import text_block
from tests.support.databases import is_postgres, sql
from tests.support.needs import ROOT

IDLE = {"sessionUpdate": "state_update", "state": "idle"}
DIFF = {"type": "diff", "path": "/p/a", "oldText": "1\n", "newText": "2\n"}
OPTIONS = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_once", "reject_once")]


def chunk(role, text):
    return {"sessionUpdate": f"{role}_message_chunk", "content": text_block(text)}


@pytest.fixture
def store(db):
    with Store.blocking(db) as store:
        yield store


@pytest.fixture
def session(store, tmp_path):
    session = store.create(tmp_path)
    call = {"toolCallId": "c", "title": "Edit", "kind": "edit", "rawInput": {"path": "a"}}
    store.append(session, chunk("user", "Fix the okapi"), chunk("agent", "I will."))
    store.append(session, {"sessionUpdate": "tool_call", **call, "content": [DIFF]})
    question = store.record_question(session, {"toolCall": {"toolCallId": "c"}, "options": OPTIONS})
    answer = {"outcome": {"outcome": "selected", "optionId": "allow_once"}}
    assert store.record_answer(session, question, answer, actor="ada") is True
    with pytest.raises(ConflictError, match="not open"):
        store.record_answer(session, question, answer)
    done = {"sessionUpdate": "tool_call_update", "toolCallId": "c", "status": "completed"}
    step = {"content": "Test", "status": "pending", "priority": "low"}
    store.append(session, done, {"sessionUpdate": "plan", "entries": [step]}, IDLE)
    store.remember(session, "private", {"n": 1})
    return session


def test_its_replay_is_valid_and_is_what_a_host_sends(store, session, spawn, db, version):
    updates = list(store.replay(session, protocol=version))
    for update in updates:
        params = {"sessionId": session, "update": update}
        frame = {"jsonrpc": "2.0", "method": "session/update", "params": params}
        assert not schema.faults(frame, version, {}, None)
    client = spawn(db, version)
    call = client.start_load(session)
    hosted = client.updates(session, call.since, call.position())
    assert [u | {"updatedAt": 0} for u in updates] == [u | {"updatedAt": 0} for u in hosted]
    assert len(updates) > 4 and "private" not in json.dumps(updates)


def test_titles_permissions_notes_and_chat_messages(store, session, db):
    assert store.list().sessions[0].title == "Fix the okapi"
    assert sql(db, "SELECT outcome, decided_by FROM acp_permissions") == [("allow_once", "ada")]
    assert (store.recall(session, "private"), store.recall(session, "other")) == ({"n": 1}, None)
    user, agent, result = store.chat_messages(session)
    assert (user, agent["content"]) == ({"role": "user", "content": "Fix the okapi"}, "I will.")
    assert agent["tool_calls"][0]["id"] == result["tool_call_id"] and "+2" in result["content"]

    store.append(session, chunk("user", "Again"))
    store.record_question(session, {"title": "Left open?", "options": OPTIONS})
    store.append(session, IDLE)
    assert store.list().sessions[0].state == "idle"


def test_search_fork_and_purge(store, session, db, cli):
    fork = store.fork(session)
    assert [hit.session_id for hit in store.search("OKAPI")] == [fork, session]
    assert store.recall(fork, "private") == {"n": 1}
    assert {item.session_id for item in store.feed()} == {session, fork}
    store.append(fork, chunk("user", "On a quagga"), IDLE)
    store.purge(fork)
    assert [each.session_id for each in store.list().sessions] == [session]
    assert is_postgres(db) or b"quagga" not in Path(db).read_bytes()
    for gone in (store.purge, store.fork, store.append, lambda each: list(store.replay(each))):
        with pytest.raises(UnknownSessionError):
            gone(fork)
    cli("verify", "--db", db)


def test_under_trio_it_says_what_to_do_and_that_works(sqlite_db):
    async def main():
        with pytest.raises(RuntimeError, match=r"Store\.blocking"):
            await Store(sqlite_db).__aenter__()
        with Store.blocking(sqlite_db) as store:
            following = store.follow(await trio.to_thread.run_sync(store.create, "."))
            return await trio.to_thread.run_sync(next, following)

    assert trio.run(main).seq == 1


@pytest.mark.anyio
async def test_the_example_agent_serves_the_official_client_across_a_kill(tmp_path):
    import acp

    class Editor:
        def __init__(self):
            self.texts = asyncio.Queue()

        async def session_update(self, session_id, update, **_):
            self.texts.put_nowait(update.title if hasattr(update, "title") else update.content.text)

    async def start():
        command = sys.executable, ROOT / "examples/store_agent.py"
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, cwd=tmp_path
        )
        agent = acp.connect_to_agent(editor, process.stdin, process.stdout)
        await agent.initialize(1)
        return process, agent

    async def kill():
        process.kill()
        await process.wait()
        await agent.close()

    editor, cwd = Editor(), str(tmp_path)
    process, agent = await start()
    try:
        session = (await agent.new_session(cwd=cwd)).session_id
        await agent.prompt(session_id=session, prompt=[acp.schema.TextContentBlock(text="hello")])
        assert await editor.texts.get() == "HELLO"
        await kill()
        process, agent = await start()
        assert [row.title for row in (await agent.list_sessions(cwd=cwd)).sessions] == ["hello"]
        await agent.load_session(cwd=cwd, session_id=session)
        assert [await editor.texts.get() for _ in range(3)] == ["hello", "HELLO", "hello"]
        await agent.resume_session(cwd=cwd, session_id=session)
        await agent.prompt(session_id=session, prompt=[acp.schema.TextContentBlock(text="more")])
        assert await editor.texts.get() == "MORE"
        await agent.delete_session(session_id=session)
        assert (await agent.list_sessions()).sessions == []
        with pytest.raises(acp.RequestError, match="not found"):
            await agent.load_session(cwd=cwd, session_id=session)
    finally:
        await kill()
