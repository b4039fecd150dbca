"""Rules that must hold alike live, after a restart, and for every reader."""

import asyncio
import contextlib
import json

import anyio
import pytest

from acp_host import Backend, Store, UnknownSessionError
from acp_host.conversation.state import SNAPSHOT_VERSION, snapshot_fields
from acp_host.host.client.connection import MAX_IN_FLIGHT
from acp_host.testing import connect
from tests.backends.agents import Puppet
from tests.support import logs, updates
from tests.support.client import text_block
from tests.support.databases import sql
from tests.support.updates import tool, user


@pytest.mark.parametrize("later", [{"title": "New"}, {"status": "failed"}])
def test_a_finished_call_keeps_its_status_across_a_restart(spawn, db, later):
    client = spawn(db)
    client.prompt(session := client.new_session(), ("emit", tool(title="Old", status="completed")))
    client.kill()
    client = spawn(db)
    client.load(session)
    client.prompt(session, ("emit", tool(**later)), ("emit", {"sessionUpdate": 1}), expect="error")
    statuses = [u["status"] for u in client.updates(kind="tool_call_update") if "status" in u]
    assert statuses == ["completed"]


@pytest.mark.anyio
async def test_a_user_message_between_turns_begins_none(sqlite_db):
    class Greeter(Backend):
        @contextlib.asynccontextmanager
        async def open(self, session):
            await session.emit(user("From last time", "m"))
            yield

        async def reply(self, turn):
            await turn.say(str(turn.number))

    async with connect(Greeter(), db=sqlite_db) as client:
        await client.new_session()
        assert sql(sqlite_db, "SELECT busy, turns FROM acp_sessions") == [(0, 0)]
        assert (await client.prompt("hi")).text == "1"


@pytest.mark.anyio
async def test_one_append_of_options_and_a_mode_is_as_two(db):
    choices = [{"value": name, "name": name} for name in ("ask", "code")]
    mode = {"configId": "mode", "category": "mode", "type": "select", "options": choices}
    async with Store(db) as store:
        await store.append(
            session := await store.create("/"),
            updates.update("config_option_update", configOptions=[mode | {"currentValue": "ask"}]),
            updates.update("current_mode_update", currentModeId="code"),
        )
        last = (await store.read(session))[-1]
    assert last.update["configOptions"] == [mode | {"currentValue": "code"}]


@pytest.mark.anyio
async def test_following_a_session_ends_with_its_purge(db, cli):
    async with Store(db) as store:
        events = store.follow(session := await store.create("/"))
        await anext(events)
        waiting = asyncio.ensure_future(anext(events))
        await anyio.to_thread.run_sync(cli, "purge", session, "--yes", "--db", db)
        with pytest.raises(UnknownSessionError):
            await waiting


def test_show_has_all_that_an_export_has_of_a_call(spawn, sqlite_db, cli):
    attached = {"type": "resource", "resource": {"uri": "file:///notes", "text": "an okapi"}}
    content = [{"type": "content", "content": block} for block in (text_block("Done"), attached)]
    fields = {"rawInput": {"a": 1}, "rawOutput": {"exit": "quagga"}, "content": content}
    client = spawn(sqlite_db)
    call = tool(locations=[{"path": "/src/zebra.py", "line": 7}], **fields)
    client.prompt(session := client.new_session(), ("emit", call))
    for command in (["show"], ["export", "--format", "markdown"]):
        printed = cli(*command, session, "--db", sqlite_db).stdout
        after_prompt = printed[printed.rindex('"sessionUpdate"') :].partition("\n\n")[2]
        assert all(part in after_prompt for part in ("an okapi", "quagga", "/src/zebra.py:7"))


def test_a_cancel_waits_for_no_slow_request(connect, tmp_path, gate, version):
    puppet, held = Puppet(connect, tmp_path), gate()
    puppet.set(gates={"session/set_config_option": str(held.path)})
    client = puppet.host(version)
    session = client.new_session()
    turn = client.start_prompt(session, ("say", "Going"), ("until_cancelled",))
    client.wait_text("Going")
    option = client.start_configure(session, "model", "large")
    before = client.start_prompt(session, "sent before the cancel")
    client.cancel(session)
    after = client.start_prompt(session, "sent after it")
    assert turn.stop_reason() == "cancelled" and not option.done
    held.open()
    assert before.was_dropped() and after.stop_reason() == "end_turn"
    assert [heard["prompt"][0]["text"] for heard in puppet.heard("session/prompt")[1:]] == [
        "sent after it"
    ]
    assert b"sent before the cancel" in puppet.stored()


def test_a_held_prompt_is_withdrawn_behind_a_slow_request(connect, tmp_path, gate, version):
    puppet, slow, running = Puppet(connect, tmp_path), gate(), gate()
    puppet.set(gates={"session/set_config_option": str(slow.path)})
    client = puppet.host(version)
    turn = client.start_prompt(session := client.new_session(), running.step)
    running.wait_until_reached()
    held = client.start_prompt(session, "never mind")
    option = client.start_configure(session, "model", "large")
    slow.wait_until_reached()
    held.cancel()
    assert held.was_dropped() and not option.done
    slow.open()
    running.open()
    assert turn.stop_reason() == "end_turn" and len(puppet.heard("session/prompt")) == 1


def test_cancels_and_answers_pass_a_connection_that_is_full(connect, tmp_path, gate):
    puppet, slow = Puppet(connect, tmp_path), gate()
    puppet.set(gates={"session/set_config_option": str(slow.path)})
    client = puppet.host(1)
    session = client.new_session()
    turn = client.start_prompt(session, ("request", "_editor/ask", {}), ("until_cancelled",))
    question = client.asked("_editor/ask")
    stuck = [client.start_configure(session, "model", "large") for _ in range(MAX_IN_FLIGHT + 1)]
    assert "in progress" in stuck[-1].error()["message"]
    client.answer(question, {"heard": True})
    client.wait_text("heard")
    client.cancel(session)
    assert turn.stop_reason() == "cancelled" and not stuck[0].done


def test_a_snapshot_of_another_version_is_folded_again(spawn, db):
    client = spawn(db)
    client.configure(session := client.new_session(), "mode", "code")
    client.prompt(session, "hi")
    client.kill()
    sql(db, "UPDATE states SET body = ?", json.dumps({"version": SNAPSHOT_VERSION + 1, "new": 1}))
    assert logs.problems(db) == []
    client = spawn(db)
    assert client.load(session).texts() == ["heard: hi"]
    assert json.loads(client.prompt(session, ("report", "config")))["mode"] == "code"
    assert snapshot_fields(json.loads(sql(db, "SELECT body FROM states")[0][0]))["turns"] == 2
    assert logs.problems(db) == []
