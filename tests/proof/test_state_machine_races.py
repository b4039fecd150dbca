"""Races that are too narrow to leave to chance, each held open at the await where it happens."""

import asyncio
import threading

import pytest

from acp_host import Host, RpcError
from acp_host.store import sessions
from acp_host.store.errors import StoreError
from acp_host.testing import connect
from tests.support.databases import sql
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.anyio


async def endless(turn):
    await turn.say("working")
    await asyncio.Event().wait()


class Pause:
    """Holds the next call of an async method, once it has done its work."""

    def __init__(self, target, name):
        self.reached, self.over = asyncio.Event(), asyncio.Event()
        original = getattr(target, name)

        async def paused(*arguments):
            setattr(target, name, original)
            result = await original(*arguments)
            self.reached.set()
            await self.over.wait()
            return result

        setattr(target, name, paused)


def start_prompt(client, session, **extra):
    prompt = [{"type": "text", "text": "hi"}]
    return asyncio.create_task(
        client.request("session/prompt", sessionId=session, prompt=prompt, **extra)
    )


def kinds(db):
    return [kind for (kind,) in sql(db, "SELECT kind FROM acp_events ORDER BY seq")]


async def test_a_prompt_that_a_delete_overtakes_does_not_run(db, monkeypatch):
    async with Host(endless, db) as host, connect(host) as one, connect(host) as other:
        session = await one.new_session()
        reached, over = threading.Event(), threading.Event()

        def slow_key_lookup(*_):
            reached.set()
            over.wait(PATIENCE)

        monkeypatch.setattr(sessions, "prompt_with_key", slow_key_lookup)
        prompting = start_prompt(one, session, idempotencyKey="key")
        assert await asyncio.to_thread(reached.wait, PATIENCE)
        await other.request("session/delete", sessionId=session)
        over.set()
        with pytest.raises(RpcError):
            await prompting
    assert kinds(db)[-1] == "_host/deleted"


async def test_a_fork_that_a_delete_overtakes_is_refused(db):
    async with Host(endless, db) as host, connect(host) as one, connect(host) as other:
        session = await one.new_session()
        async with Host(endless, db) as second, connect(second) as forker:
            look = Pause(second.cluster, "survey")
            fork = asyncio.create_task(forker.request("session/fork", sessionId=session, cwd="/"))
            await look.reached.wait()
            await other.request("session/delete", sessionId=session)
            look.over.set()
            with pytest.raises(RpcError, match="no session"):
                await fork


async def test_a_session_that_is_claimed_as_the_host_stops_is_given_up(db):
    async with connect(endless, db=db, cwd="/") as client:
        session = await client.new_session()
    async with Host(endless, db) as host, connect(host, cwd="/") as client:
        await client.resume(session)
        claim = Pause(host.cluster, "claim")
        prompting = start_prompt(client, session)
        await claim.reached.wait()
        stopping = asyncio.create_task(host.stop())
        await host.changed.until(lambda: host.stopping)
        for _ in range(10):  # all that the stop can do without the claim
            await asyncio.sleep(0)
        claim.over.set()
        await stopping
        prompting.cancel()
        assert sql(db, "SELECT holder FROM sessions") == [(None,)]
        assert not sql(db, "SELECT 1 FROM acp_turns WHERE ended_at IS NULL")


async def test_a_session_stays_in_memory_while_it_is_taken_over(db):
    async with Host(endless, db) as second:
        async with connect(second, cwd="/") as watcher:
            async with Host(endless, db) as first, connect(first, cwd="/") as client:
                session = await client.new_session()
                await start_prompt(client, session)
                await watcher.resume(session)
                live, claim = second.sessions[session], Pause(second.cluster, "claim")
                start_prompt(client, session).add_done_callback(lambda task: task.cancelled())
                await live.changed.until(lambda: live.state.held)
            await claim.reached.wait()
        claim.over.set()
        await live.changed.until(lambda: live.state.turns == 2)
        assert second.sessions.get(session) is live


async def hold_a_prompt(host, client, **extra):
    session = await client.new_session()
    await start_prompt(client, session)
    live, held = host.sessions[session], start_prompt(client, session, **extra)
    await live.changed.until(lambda: live.state.held)
    return live, held


async def test_a_retry_that_a_close_calls_cancelled_is_withdrawn(db):
    async with Host(endless, db) as host, connect(host, cwd="/") as staying:
        async with connect(host, cwd="/") as lost:
            live, first_attempt = await hold_a_prompt(host, lost, idempotencyKey="key")
            first_attempt.cancel()
        await staying.resume(live.id)
        async with connect(host, cwd="/") as client:
            await client.resume(live.id)
            retry = start_prompt(client, live.id, idempotencyKey="key")
            await asyncio.create_task(client.request("session/close", sessionId=live.id))
            with pytest.raises(RpcError, match="cancelled"):
                await retry
        assert not live.state.held


async def test_a_close_that_fails_does_not_call_a_held_prompt_cancelled(db, monkeypatch):
    async def refuse():
        raise StoreError("The disk is full")

    async with Host(endless, db) as host, connect(host) as client:
        live, held = await hold_a_prompt(host, client)
        monkeypatch.setattr(live, "others_present", refuse)
        with pytest.raises(RpcError, match="full"):
            await client.request("session/close", sessionId=live.id)
        assert live.state.held
        with pytest.raises(RpcError, match="may still run"):
            await held
