"""However events are batched, and whoever writes them, the log and its projections agree."""

import asyncio
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from acp_host import Store
from acp_host.conversation.events import GENESIS, extend_chain
from acp_host.conversation.fold import fold
from acp_host.conversation.state import State
from acp_host.store.sessions import load_tip
from tests.support.updates import chunk, state, tool, updates, user
from tests.support.waiting import eventually


def shown(entities):
    return [(e.key, e.seq, e.last_seq, e.turn, e.update) for e in entities]


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(batches=st.lists(st.tuples(st.booleans(), st.lists(updates, max_size=8)), max_size=10))
def test_every_view_of_a_session_equals_the_fold_of_its_log(db, batches):
    async def check():
        async with Store(db) as one, Store(db) as other:
            session_id = await one.create("/project")
            for switch, batch in batches:
                await (other if switch else one).append(session_id, *batch)
            events = await one.read(session_id)
            assert [e.update for e in events[1:]] == [u for _, batch in batches for u in batch]
            for seq in {len(events), len(events) // 2}:
                assert await one.read(session_id, after=seq - 1) == events[seq - 1 :]
                transcript = await one.transcript(session_id, at_seq=seq)
                assert shown(transcript) == shown(fold(events[:seq]))
            expected, chain = State(), GENESIS
            for event in events:
                expected.apply(event)
                chain = extend_chain(chain, event)
            tip = await one.reading(lambda conn: load_tip(conn, session_id))
            assert (tip.state, tip.chain) == (expected, chain)

    asyncio.run(check())


async def bytes_added(path, write):
    async with Store(path) as store:
        session_id = await store.create("/project")
    before = os.path.getsize(path)
    async with Store(path) as store:
        await store.append(session_id, user("Go", "u1"), state("running"))
        await write(store, session_id)
        await store.append(session_id, state("idle"))
    return os.path.getsize(path) - before


@pytest.mark.anyio
@pytest.mark.parametrize(("count", "per_commit"), [(100_000, 500), (10_000, 1)])
async def test_a_seven_byte_chunk_takes_at_most_fifty_bytes(sqlite_db, count, per_commit):
    async def write(store, session_id):
        for start in range(0, count, per_commit):
            numbers = range(start, start + per_commit)
            chunks = (chunk(f"w{n * 7919 % 2000:05} ", f"message-{n // 500}") for n in numbers)
            await store.append(session_id, *chunks)

    assert await bytes_added(sqlite_db, write) / count <= 50


@pytest.mark.anyio
async def test_the_wal_is_copied_into_the_file_after_a_heavy_commit(sqlite_db):
    async with Store(sqlite_db) as store:
        await store.append(await store.create("/project"), tool(output="." * 9_000_000))
        await asyncio.to_thread(eventually, lambda: os.path.getsize(sqlite_db) > 9_000_000)


@pytest.mark.anyio
async def test_a_growing_output_sent_whole_a_thousand_times_takes_under_a_megabyte(sqlite_db):
    lines = [
        f"{number:04} compiling a module of the project, all is well\n" for number in range(1000)
    ]
    sent = [tool(output="".join(lines[:n]), status="in_progress") for n in range(1, 1001)]

    async def write(store, session_id):
        for update in sent:
            await store.append(session_id, update)
        assert [event.update for event in await store.read(session_id, after=3)] == sent
        assert (await store.read(session_id, after=950, limit=1))[0].update == sent[947]

    assert await bytes_added(sqlite_db, write) <= 1_000_000
