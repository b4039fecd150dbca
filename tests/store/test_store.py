import asyncio

import anyio
import pytest

from acp_host import ConflictError, Store, StoreError, UnknownSessionError
from acp_host.store.sessions import load_tip
from acp_host.testing import connect
from tests.support.databases import sql
from tests.support.updates import chunk, state, text, tool, user

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(db):
    async with Store(db) as store:
        yield store


async def updates_of(store, session_id, **where):
    return [event.update for event in await store.read(session_id, **{"after": 1} | where)]


async def test_updates_come_back_exactly_in_a_gapless_sequence(store, db):
    session_id = await store.create("/project")
    written = [
        user("Hello", "u1"),
        chunk("a\0b", "m1"),
        chunk("", "m1"),
        chunk("漢字", "m1"),
        tool(title="Run", rawInput=None, unknown={"kept": [1.5, None]}),
        {"sessionUpdate": "_custom", "value": 2**63},
    ]
    assert await store.append(session_id, *written, actor="ada") == 7
    async with Store(db) as other:
        events = await other.read(session_id, after=1)
    assert [event.update for event in events] == written
    assert [event.seq for event in events] == [2, 3, 4, 5, 6, 7]
    assert [event.message_id for event in events] == ["u1", "m1", "m1", "m1", "u1", "u1"]
    assert {event.actor for event in events} == {"ada"}


async def test_reading_starts_at_a_position_and_stops_at_a_limit(store):
    session_id = await store.create("/project")
    await store.append(session_id, *(chunk(str(n), "m1") for n in range(10_000)))
    assert await updates_of(store, session_id, after=5001, limit=2) == [
        chunk("5000", "m1"),
        chunk("5001", "m1"),
    ]
    assert len(await store.read(session_id)) == 10_001
    assert await store.read(session_id, after=10_001) == []


async def test_a_wrong_expected_sequence_writes_nothing(store):
    session_id = await store.create("/project")
    await store.append(session_id, chunk("a", "m1"), expected_seq=1)
    with pytest.raises(ConflictError, match="at sequence 2, not 1"):
        await store.append(session_id, chunk("b", "m1"), expected_seq=1)
    assert await updates_of(store, session_id) == [chunk("a", "m1")]


async def test_of_racing_writers_with_one_expectation_exactly_one_wins(store, db):
    session_id = await store.create("/project")
    outcomes = []

    async def race(writer, name):
        try:
            outcomes.append(await writer.append(session_id, chunk(name, "m1"), expected_seq=1))
        except ConflictError:
            outcomes.append(None)

    async with Store(db) as other, anyio.create_task_group() as group:
        for number in range(8):
            group.start_soon(race, (store, other)[number % 2], str(number))
    assert sorted(outcomes, key=bool) == [None] * 7 + [2]
    assert len(await updates_of(store, session_id)) == 1


async def test_racing_writers_with_no_expectation_all_land_once(store, db):
    session_id = await store.create("/project")

    async def write(writer, name):
        for number in range(20):
            await writer.append(session_id, chunk(f"{number} ", name))

    async with Store(db) as other, anyio.create_task_group() as group:
        for name, writer in zip("abcd", (store, other) * 2, strict=True):
            group.start_soon(write, writer, name)
    expected = "".join(f"{number} " for number in range(20))
    assert {m.id: m.text for m in await store.transcript(session_id)} == dict.fromkeys(
        "abcd", expected
    )


async def test_an_expectation_is_judged_against_other_processes_writes(store, db):
    session_id = await store.create("/project")
    async with Store(db) as other:
        head = await other.append(session_id, chunk("a", "m1"))
    assert await store.append(session_id, chunk("b", "m1"), expected_seq=head) == head + 1


@pytest.mark.parametrize(
    ("unfit", "cause"),
    [
        ({"content": text("x")}, "sessionUpdate"),
        ({"sessionUpdate": "tool_call_update"}, "toolCallId"),
        (chunk("x", message_id=7), "messageId"),
        (chunk("x", message_id="a\0"), "messageId"),
        ({"sessionUpdate": "_host/deleted"}, "Only the host"),
        (tool(rawInput={1, 2}), "not JSON"),
        ({"sessionUpdate": "agent_message_chunk", "content": "Hi"}, "must be a block"),
        ({"sessionUpdate": "agent_message", "content": text("Hi")}, "must be a list of blocks"),
    ],
)
async def test_one_unfit_update_keeps_its_whole_append_out(store, unfit, cause):
    session_id = await store.create("/project")
    with pytest.raises(ValueError, match=cause):
        await store.append(session_id, chunk("fine", "m1"), unfit)
    assert await store.append(session_id, chunk("next", "m1")) == 2


async def test_v1_shapes_and_sdk_models_are_stored_as_v2_with_minted_ids(store):
    from acp import schema

    session_id = await store.create("/project")
    block = schema.TextContentBlock(type="text", text="a")
    await store.append(
        session_id,
        schema.AgentMessageChunk(session_update="agent_message_chunk", content=block),
        {"sessionUpdate": "agent_message_chunk", "content": text("b")},
        {"sessionUpdate": "tool_call", "toolCallId": "t", "title": "Run", "kind": None},
        {"sessionUpdate": "agent_message_chunk", "content": text("c")},
    )
    first, call, second = await store.transcript(session_id)
    assert (first.text, second.text) == ("ab", "c")
    assert first.id != second.id
    assert call.update == tool("t", title="Run")


async def test_half_a_surrogate_pair_is_stored_as_a_replacement_character(store):
    session_id = await store.create("/project")
    await store.append(session_id, chunk("a\ud83d", "m1"), tool(title="\udc00"))
    assert await updates_of(store, session_id) == [chunk("a\ufffd", "m1"), tool(title="\ufffd")]


async def test_lookup_finds_a_message_and_a_prompt_brings_its_turn(store):
    session_id = await store.create("/project")
    turn = [
        user("Hi", "u1"),
        state("running"),
        chunk("a", "m1"),
        tool(),
        chunk("b", "m1"),
        state("idle"),
    ]
    await store.append(session_id, *turn, user("Again", "u2"), chunk("open", "m2"))

    async def found(message_id):
        by_session = await store.lookup(message_id)
        return [event.update for event in by_session.get(session_id, [])]

    assert await found("m1") == [chunk("a", "m1"), chunk("b", "m1")]
    assert await found("u1") == [turn[0], turn[1], turn[3], turn[5]]
    assert await found("m2") == [chunk("open", "m2")]
    assert await store.lookup("missing") == {}


async def test_sessions_are_listed_newest_first_by_directory_without_the_deleted(store):
    ids = [await store.create(f"/project/{number % 2}") for number in range(5)]
    await store.delete(ids[2])
    first = await store.list(cwd="/project/0/", limit=1)
    second = await store.list(cwd="/project/0", limit=1, cursor=first.next_cursor)
    assert [s.session_id for s in first.sessions + second.sessions] == [ids[4], ids[0]]
    assert second.next_cursor is None
    with pytest.raises(UnknownSessionError):
        await store.append(ids[2], chunk("x", "m1"))
    await store.restore(ids[2])
    assert len((await store.list()).sessions) == 5


async def test_following_gives_the_past_and_then_every_writers_new_events(store, db):
    session_id = await store.create("/project")
    await store.append(session_id, chunk("past", "m1"))
    events = store.follow(session_id, after=1)
    async with Store(db) as other:
        assert (await anext(events)).update == chunk("past", "m1")
        for writer, word in ((store, "here"), (other, "elsewhere")):
            async with anyio.create_task_group() as group:
                group.start_soon(writer.append, session_id, chunk(word, "m1"))
                assert (await anext(events)).update == chunk(word, "m1")
    await events.aclose()


async def test_unknown_and_duplicate_sessions_are_named(store):
    await store.create("/project", session_id="mine")
    with pytest.raises(ConflictError, match="already a session 'mine'"):
        await store.create("/elsewhere", session_id="mine")
    for operation in (store.read, store.transcript, store.delete):
        with pytest.raises(UnknownSessionError, match="'other'"):
            await operation("other")


async def test_a_store_that_was_not_entered_says_so(sqlite_db):
    with pytest.raises(StoreError, match="async with"):
        await Store(sqlite_db).create("/project")


@pytest.mark.parametrize("change", ["UPDATE events SET at = 0", "DELETE FROM events"])
async def test_the_database_refuses_to_change_events(store, db, change):
    await store.create("/project")
    with pytest.raises(Exception, match="append-only"):
        sql(db, change)


async def test_a_store_cannot_write_into_a_hosts_running_turn(store, db):
    refusals = []

    async def reply(turn):
        with pytest.raises(ConflictError) as refusal:
            await store.append(turn.session.id, chunk("intruder", "m1"))
        refusals.append(str(refusal.value))

    async with connect(reply, db=db) as client:
        assert (await client.prompt("one")).stop_reason == "end_turn"
        await store.append(client.session_id, chunk("between turns", "m1"))
        assert (await client.prompt("two")).stop_reason == "end_turn"
        assert chunk("between turns", "m1") in client.updates
    assert len(refusals) == 2


async def test_a_host_goes_on_from_a_log_that_a_store_wrote(store, db, tmp_path):
    session_id = await store.create(tmp_path)
    await store.append(session_id, user("Hi", "u1"), chunk("Hello", "m1"))

    async def reply(turn):
        await turn.say("|".join(entity.text for entity in await turn.history()))

    async with connect(reply, db=db) as client:
        assert (await client.resume(session_id)).text == "Hello"
        assert (await client.prompt("More")).text == "Hi|Hello"
    assert sql(db, "SELECT stop_reason FROM turns ORDER BY turn") == [("end_turn",)] * 2


async def test_a_fenced_writer_in_the_same_commit_harms_nobody(db):
    async with Store(db) as store:
        session, other = await store.create("/w"), await store.create("/w")
        stale = store.journal(await store.reading(lambda conn: load_tip(conn, session)))
        await store.append(session, chunk("one", "m1"))
        stale.add_text("agent_message_chunk", "stale")
        await asyncio.gather(
            store.append(session, chunk("two", "m1")), store.append(other, chunk("x", "m1"))
        )
        with pytest.raises(ConflictError):
            await stale.flush()
        assert [message.text for message in await store.transcript(session)] == ["onetwo"]
