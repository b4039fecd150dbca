"""Races that are too narrow to leave to chance, each held open at the await where it happens."""

import asyncio

import pytest

from acp_host import Host, RpcError
from acp_host.store.append import Tip
from acp_host.store.coordination import Observation
from acp_host.store.errors import StoreError
from acp_host.testing import connect
from tests.support.databases import sql
from tests.support.stores import PausingStore

pytestmark = pytest.mark.anyio


async def endless(turn):
    await turn.say("working")
    await asyncio.Event().wait()


def is_survey(result):
    return isinstance(result, dict) and any(isinstance(v, Observation) for v in result.values())


def is_claim(result):
    return isinstance(result, tuple) and isinstance(result[0], Tip)


def start_prompt(client, session, **extra):
    prompt = [{"type": "text", "text": "hi"}]
    return asyncio.create_task(
        client.request("session/prompt", sessionId=session, prompt=prompt, **extra)
    )


def kinds(db):
    return [kind for (kind,) in sql(db, "SELECT kind FROM acp_events ORDER BY seq")]


async def test_a_prompt_that_a_delete_overtakes_does_not_run(db):
    store = PausingStore(db)
    async with Host(endless, store) as host, connect(host) as one, connect(host) as other:
        session = await one.new_session()
        key_lookup = store.pause_at(lambda found: found is None, only_reads=True)
        prompting = start_prompt(one, session, idempotencyKey="key")
        await key_lookup.reached.wait()
        await other.request("session/delete", sessionId=session)
        key_lookup.over.set()
        with pytest.raises(RpcError):
            await prompting
    assert kinds(db)[-1] == "_host/deleted"


async def test_a_fork_that_a_delete_overtakes_is_refused(db):
    async with Host(endless, db) as host, connect(host) as one, connect(host) as other:
        session = await one.new_session()
        async with Host(endless, PausingStore(db)) as second, connect(second) as forker:
            look = second.store.pause_at(is_survey)
            fork = asyncio.create_task(forker.request("session/fork", sessionId=session, cwd="/"))
            await look.reached.wait()
            await other.request("session/delete", sessionId=session)
            look.over.set()
            with pytest.raises(RpcError, match="no session"):
                await fork


async def test_a_session_that_is_claimed_as_the_host_stops_is_given_up(db):
    async with connect(endless, db=db, cwd="/") as client:
        session = await client.new_session()
    async with Host(endless, PausingStore(db)) as host, connect(host, cwd="/") as client:
        await client.resume(session)
        claim = host.store.pause_at(is_claim)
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
    async with Host(endless, PausingStore(db)) as second:
        async with connect(second, cwd="/") as watcher:
            async with Host(endless, db) as first, connect(first, cwd="/") as client:
                session = await client.new_session()
                await start_prompt(client, session)
                await watcher.resume(session)
                live, claim = second.sessions[session], second.store.pause_at(is_claim)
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


async def test_a_close_that_fails_does_not_call_a_held_prompt_cancelled(db):
    async with Host(endless, PausingStore(db)) as host, connect(host) as client:
        live, held = await hold_a_prompt(host, client)
        host.store.failure = StoreError("The disk is full")
        with pytest.raises(RpcError, match="full"):
            await client.request("session/close", sessionId=live.id)
        assert live.state.held
        with pytest.raises(RpcError, match="may still run"):
            await held
