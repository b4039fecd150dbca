"""What one session does, or gets wrong, costs the others nothing. Work is counted, never timed."""

import asyncio
import contextlib
import os
from base64 import b64encode

import pytest

from acp_host import Host, RpcError, Store, StoreError
from acp_host.host.client import connection
from acp_host.protocol.capabilities import Client
from acp_host.protocol.dialect_v1 import V1Dialect
from acp_host.protocol.jsonrpc import parse, request_frame
from acp_host.store.coordination import Observation
from acp_host.store.indexing import Indexer
from acp_host.store.opening import open_database
from acp_host.testing import connect
from tests.support import logs
from tests.support.databases import connect as connect_to
from tests.support.databases import is_postgres, sql
from tests.support.updates import chunk, text, tool, turn, update


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_nothing_that_a_backend_raises_jams_a_session_or_ends_the_host(sqlite_db, spawn, gate):
    client, held = spawn(sqlite_db), gate()
    session, bystander = client.new_session(), client.start_prompt(client.new_session(), held.step)
    for name in ("BaseException", "SystemExit", "KeyboardInterrupt", "GeneratorExit"):
        for how in ("directly", "in a task", "in a group"):
            outcome = client.start_prompt(session, ("escape", name, how)).outcome()
            assert name in outcome["error"]["message"], how
    assert client.prompt(session, ("exit_in_a_callback",), ("say", "on")) == "on"
    held.open()
    assert bystander.stop_reason() == "end_turn"
    assert client.prompt(session, "next") == "heard: next"


class Unprintable(Exception):
    def __str__(self):
        raise TypeError


@pytest.mark.anyio
@pytest.mark.parametrize(
    "error",
    [
        Unprintable(),
        RpcError(-1, "deep", nested(300)),
        RpcError(-1, "odd", object()),
        asyncio.CancelledError(),
    ],
    ids=["unprintable", "deep", "not JSON", "cancelled"],
)
async def test_an_error_that_is_itself_unfit_still_ends_the_turn(sqlite_db, error):
    async def reply(turn):
        raise error

    async with connect(reply, db=sqlite_db) as client:
        assert [(await client.prompt("Hi")).stop_reason for _ in range(2)] == ["error"] * 2


def test_an_answer_that_could_not_be_exported_is_no_answer(sqlite_db, spawn, tmp_path):
    client = spawn(sqlite_db)
    asking = client.start_prompt(client.new_session(), ("approve", "Run it?"))
    outcome = {"outcome": "selected", "optionId": "allow"}
    client.answer(client.asked(), {"outcome": outcome, "_meta": {"x": nested(230)}})
    assert asking.text() == "false"
    assert logs.imported(str(tmp_path / "copy.db"), logs.exported(sqlite_db)) == ["imported"]


@pytest.mark.anyio
async def test_a_batch_that_the_database_refuses_fails_alone(db):
    async with Store(db) as store:
        names = [await store.create("/", session_id=f"s{n}") for n in range(7)]
        refusal = "WHEN NEW.actor = 'bad' BEGIN SELECT RAISE(ABORT, 'no'); END"
        sql(
            db,
            "ALTER TABLE events ADD CHECK (actor <> 'bad')"
            if is_postgres(db)
            else f"CREATE TRIGGER refuse BEFORE INSERT ON events {refusal}",
        )
        appends = (
            store.append(n, *turn(n, chunk("a")), actor=n.replace("s3", "bad")) for n in names
        )
        results = await asyncio.gather(*appends, return_exceptions=True)
        assert isinstance(results.pop(3), StoreError) and results == [5] * 6
        assert await store.append("s3", chunk("again")) == 2
    assert logs.problems(db) == []


@pytest.mark.anyio
async def test_a_file_name_that_is_not_utf8_harms_nobody(db):
    name = os.fsdecode(b"/caf\xe9")

    async def reply(turn):
        await turn.tell(name)
        await turn.emit(update("session_info_update", title=name))

    async with Host(reply, db) as host, connect(host) as client:
        with pytest.raises(ValueError, match="UTF-8"):
            await host.store.create(name)
        assert "caf\ufffd" in (await client.prompt("Hi")).text


@pytest.mark.anyio
async def test_on_postgres_a_heavy_batch_holds_up_only_its_own_session(postgres_db):
    async with Store(postgres_db) as store:
        for name in ("heavy", "light"):
            await store.create("/", session_id=name)
        with contextlib.closing(connect_to(postgres_db)) as brake:
            brake.execute("BEGIN; SELECT FROM sessions WHERE session_id = 'heavy' FOR UPDATE")
            heavy = asyncio.create_task(store.append("heavy", chunk("x" * 3_000_000)))
            await store.append("light", chunk("a"))
            later = asyncio.create_task(store.append("heavy", chunk("y")))
            await store.append("light", chunk("b"))
            assert not heavy.done()
        assert await asyncio.gather(heavy, later) == [2, 3]


def test_a_long_text_is_found_before_and_after_it_is_indexed(db):
    words = " ".join(f"w{number}x" for number in range(40_000))
    log = logs.Log("s")
    log.prompt(words)
    log.save(db)
    steps = 0
    with open_database(db) as database:
        indexer = Indexer(database)
        while True:
            assert logs.found(db, "w0x w39999x") and not logs.found(db, "w40000x")
            if not indexer.step():
                break
            steps += 1
    assert steps > 3 and logs.problems(db) == []


def test_large_content_is_stored_once_and_read_everywhere(db):
    big = "word " * 1000
    diff = logs.diff("/a.py", "", big)
    call = tool("t", rawInput={"command": big}, rawOutput=big, content=diff, status="in_progress")
    logs.write(
        db, "s", turn(big, call, call | {"rawOutput": big + "!"}, tool("t", status="failed"))
    )
    assert sql(db, "SELECT max(length(body) + coalesce(length(text), 0)) FROM entities") < [(200,)]
    assert sql(db, "SELECT text FROM acp_messages") == [(big,)]
    assert sql(db, "SELECT command, raw_output FROM acp_tool_calls") == [(big, f'"{big}!"')]
    assert sql(db, "SELECT path FROM acp_files") == [("/a.py",)]
    assert logs.transcript(db, "s")[1][-1]["rawOutput"] == big + "!" and logs.problems(db) == []


def test_a_title_does_not_rewrite_a_running_calls_output(sqlite_db):
    piece = update("tool_call_content_chunk", toolCallId="t", content=logs.output("x" * 100)[0])

    async def work(store):
        await store.create("/", session_id="s")
        for number in range(30):
            await store.append("s", tool("t", title=f"Step {number}"), piece)
        (call,) = await store.transcript("s")
        assert (call.update["title"], len(call.update["content"])) == ("Step 29", 30)
        assert sql(sqlite_db, "SELECT title FROM acp_tool_calls") == [("Step 29",)]
        assert sql(sqlite_db, "SELECT length(body) FROM entities") < [(200,)]

    logs.with_store(sqlite_db, work)


@pytest.mark.parametrize(("chunks", "size"), [(100, 20_000), (10_000, 200)])
def test_a_terminal_costs_a_v1_client_a_fixed_multiple_of_its_output(chunks, size):
    dialect, data = V1Dialect("s", Client()), b64encode(b"x" * size).decode()
    dialect.frames(tool("t", content=[{"type": "terminal", "terminalId": "x"}]))
    output = update("terminal_output_chunk", terminalId="x", data=data)
    sent = sum(len(dialect.frames(output)) for _ in range(chunks))
    assert sent < 11 * chunks * size
    assert b"x" * (chunks * size) in dialect.frames(tool("t", status="completed"))


async def _never_reads(frames, session_id):
    await asyncio.Event().wait()


@pytest.mark.anyio
async def test_pages_are_made_only_as_fast_as_a_client_reads(sqlite_db):
    class Counting(Store):
        reads = 0

        async def reading(self, query):
            result = await super().reading(query)
            self.reads += isinstance(result, dict) and "sessions" in result
            return result

    host = Host(_never_reads, Counting(sqlite_db))
    host.outbox_bytes, host.parting = 4000, 0
    async with host, host.connect(_never_reads) as deaf, connect(host) as other:
        await deaf.receive(parse(request_frame(0, "initialize", {"protocolVersion": 1})))
        for number in range(1, 200):
            await deaf.receive(parse(request_frame(number, "session/list", {})))
        for _ in range(100):
            await other.request("session/list")
        assert 100 < host.store.reads < 150


@pytest.mark.anyio
async def test_requests_in_progress_are_limited_in_bytes(sqlite_db, monkeypatch):
    monkeypatch.setattr(connection, "MAX_IN_FLIGHT_BYTES", 10_000)

    async def reply(turn):
        await asyncio.Event().wait()

    async with connect(reply, db=sqlite_db) as client:
        session = (await client.request("session/new", cwd="/"))["sessionId"]
        params = {"sessionId": session, "prompt": [text("x" * 6000)]}
        asks = [asyncio.create_task(client.request("session/prompt", **params)) for _ in range(3)]
        with pytest.raises(RpcError, match="10000 bytes"):
            await asks[2]
        await asks[0]
        asks[1].cancel()


def test_lists_in_a_request_have_limits(sqlite_db, spawn):
    client = spawn(sqlite_db)
    assert client.new_session(additionalDirectories=[f"/d{n}" for n in range(4096)])
    for directories in (["/d"] * 4097, ["/" + "d" * 2000] * 200):
        assert (
            client.refused("session/new", client.setup_params(additionalDirectories=directories))
            == -32602
        )
    assert client.refused("session/list", {"_meta": {"acp_host/idPrefix": "x" * 60_000}}) == -32602


@pytest.mark.anyio
async def test_many_idle_sessions_are_not_looked_at_and_still_hear_of_changes(db):
    surveys = asyncio.Queue()

    class Watched(Store):
        async def reading(self, query):
            result = await super().reading(query)
            if isinstance(result, dict) and all(
                isinstance(v, Observation) for v in result.values()
            ):
                surveys.put_nowait(len(result))
            return result

    async with Host(_never_reads, Watched(db)) as host, connect(host) as client, Store(db) as other:
        for _ in range(60):
            session = (await client.request("session/new", cwd="/"))["sessionId"]
        sizes = []
        for number in range(5):
            while not surveys.empty():
                surveys.get_nowait()
            await other.append(session, chunk("x", f"m{number}"))
            hosted = host.sessions[session]
            head = len(await other.read(session))
            await hosted.changed.until(lambda hosted=hosted, head=head: hosted.state.head == head)
            sizes.append(await surveys.get())
        assert min(sizes) == 1
