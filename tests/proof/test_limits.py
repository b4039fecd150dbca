"""Past a limit the refusal is clear, and on both sides of it memory and output stay in bounds."""

import io
import json
import re
import sys
from base64 import b64encode
from pathlib import Path

import pytest

from acp_host.codec import dumps, holds_more_values
from acp_host.conversation.queue import MAX_HELD, MAX_HELD_BYTES
from acp_host.protocol.jsonrpc import MAX_FRAME_BYTES, MAX_FRAME_VALUES
from acp_host.store import terms
from acp_host.store.maintenance import records
from tests.proof.fuzz_inputs import ODD
from tests.support import logs, updates
from tests.support.client import counted, emit, text_block
from tests.support.databases import sql

MB = 1024 * 1024
NEARLY_FULL = MAX_FRAME_BYTES - 1000
measured = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


def peak(process):
    """The most memory that it has had, in MiB."""
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
    )


def refusal_of(client, params):
    """The error for a frame, which the host may refuse without reading its ID."""
    since = client.mark()
    client.send(b'{"jsonrpc":"2.0","id":"big","method":"_test/big","params":%b}' % params)
    return client.wait_for(lambda frame: "error" in frame, since)["error"]


@measured
@pytest.mark.parametrize(
    ("opening", "unit", "closing", "message", "cap"),
    [
        (b"[", b"[],", b"0]", "1000000 JSON values", 400),
        (b"[", b'"",', b"0]", "1000000 JSON values", 400),
        (b"[", b'{"type":"text","text":"a"},', b"0]", "1000000 JSON values", 400),
        (b"", b"[", b"", "1000000 JSON values", 400),
        (b'["', b"aa", b"a" * 2000 + b'"]', "67108864-byte limit", 200),
        (b'["', b'\\",[', b'"]', "must be an object", 800),
        (b'["', b"\\n", b'"]', "must be an object", 800),
        (b'["', b"\\ud800", b'"]', "must be an object", 800),
    ],
    ids=["lists", "strings", "blocks", "depth", "bytes", "punctuation", "newlines", "surrogates"],
)
def test_a_full_frame_is_answered_in_bounded_memory(
    spawn, sqlite_db, opening, unit, closing, message, cap
):
    client = spawn(sqlite_db)
    error = refusal_of(client, opening + unit * (NEARLY_FULL // len(unit)) + closing)
    assert message in error["message"]
    assert peak(client.wire.process) < cap
    assert client.prompt(client.new_session(), "hi") == "heard: hi"


def test_values_are_counted_exactly_whatever_the_strings_hold():
    data = dumps({'a,"[': ["\\", ',{\\"', 1], "b": None})
    assert not holds_more_values(data, 6)
    assert holds_more_values(data, 5)


@measured
def test_a_prompt_just_below_the_limit_of_values_is_stored(spawn, sqlite_db):
    client = spawn(sqlite_db, 1)
    count = MAX_FRAME_VALUES // 3 - 10
    client.prompt(client.new_session(), ("say", "ok"), *["a "] * count)
    ((length,),) = sql(sqlite_db, "SELECT length(text) FROM acp_messages WHERE role = 'user'")
    assert length == len('[["say", "ok"]]') + 2 * count
    assert peak(client.wire.process) < 600


@measured
def test_a_prompt_of_short_words_is_indexed_in_bounded_memory(spawn, sqlite_db):
    client = spawn(sqlite_db, 1)
    client.prompt(client.new_session(), ("say", "ok"), "ab " * (10 * MB) + "needle")
    assert peak(client.wire.process) < 700
    assert len(logs.found(sqlite_db, "needle")) == 1


def test_slicing_a_long_text_cuts_no_word():
    assert set(terms.terms("seven 漢字,wörd " * 200_000)) == set(terms.terms("seven 漢字,wörd"))


@measured
@pytest.mark.parametrize(
    ("size", "taken", "message"),
    [(1, MAX_HELD, "holds 100 prompts"), (20 * MB, MAX_HELD_BYTES // (20 * MB), "134217728 bytes")],
)
def test_a_full_queue_refuses_more_and_can_be_emptied(spawn, sqlite_db, size, taken, message):
    client = spawn(sqlite_db, 1)
    session = client.new_session()
    client.start_prompt(session, ("hang",))
    held = [client.start_prompt(session, "x" * size) for _ in range(taken)]
    for _ in range(3):
        assert message in client.start_prompt(session, "x" * size).error()["message"]
    assert not any(prompt.done for prompt in held)
    assert peak(client.wire.process) < 1000
    client.cancel(session)
    assert all(prompt.was_dropped() for prompt in held)
    assert client.prompt(session, "hi") == "heard: hi"


@pytest.mark.parametrize("kind", ["content", "terminal"])
def test_v1_gets_a_long_output_whole_without_a_copy_for_each_chunk(spawn, sqlite_db, kind):
    count = 100_000 if kind == "terminal" else 20_000  # the test validates every item it is sent
    item = {"type": "content", "content": text_block("§")}
    content, chunk = [], emit("tool_call_content_chunk", toolCallId="t", content=item)
    if kind == "terminal":
        content = [{"type": "terminal", "terminalId": "x"}]
        chunk = emit("terminal_output_chunk", terminalId="x", data=b64encode("§".encode()).decode())
    client = spawn(sqlite_db, 1)
    client.prompt(
        client.new_session(),
        emit("tool_call_update", toolCallId="t", title="Build", content=content),
        ("repeat", count, chunk),
        emit("tool_call_update", toolCallId="t", status="completed"),
    )
    updates = client.updates(kind="tool_call_update")
    shown = [json.dumps(update, ensure_ascii=False).count("§") for update in updates]
    assert shown[:100] == list(range(1, 101))
    assert shown[-1] == count
    assert sum(shown) < 12 * count


def test_an_id_that_a_database_cannot_hold_fails_only_its_own_turn(spawn, db):
    widest = next(value for value in ODD if isinstance(value, str) and len(value) == 128)
    client = spawn(db)
    session = client.new_session()
    for unfit in (widest + "a", "a\0"):
        turn = client.start_prompt(session, emit("tool_call_update", toolCallId=unfit))
        assert "1 to 512 UTF-8 bytes" in turn.outcome()["error"]["message"]
    half_a_pair = emit("agent_message_chunk", messageId="\ud800", content=text_block("a"))
    assert "UTF-8" in client.start_prompt(session, half_a_pair).outcome()["error"]["message"]
    client.prompt(session, emit("tool_call_update", toolCallId=widest, status="completed"))


@pytest.mark.parametrize(
    ("method", "field", "limit"),
    [("session/new", "cwd", 2048), ("session/set_title", "title", 1000)],
)
def test_a_field_is_taken_at_its_limit_and_refused_past_it(spawn, sqlite_db, method, field, limit):
    client = spawn(sqlite_db)
    params = client.setup_params(client.new_session())
    client.request(method, params | {field: "/".ljust(limit, "a")})
    error = client.start(method, params | {field: "/".ljust(limit + 1, "a")}).error()
    assert field in error["message"] and str(limit) in error["message"]


def test_import_stops_reading_at_the_longest_line():
    file = io.StringIO("[" * 5000)
    with pytest.raises(ValueError, match="at most 1,000 characters"):
        records.Lines(file, limit=1000).next()
    assert file.tell() == 1001


@measured
def test_33000_messages_open_in_flat_memory_while_another_session_streams(
    shared_host, sqlite_db, version, gate
):
    messages = [updates.chunk(f"{n:<2000}", messageId=f"m{n}") for n in range(33_000)]
    logs.write(sqlite_db, "long", updates.turn("Go", *messages))
    host = shared_host(sqlite_db)
    reader, other, stop = host.join(version), host.join(version), gate()
    session = other.new_session()
    other.prompt(session, "warm up")
    before = peak(host.process)

    reader.stop_reading()
    load = reader.start_load("long", cwd="/srv/shop")
    assert other.prompt(session, ("count", 0, 500)) == counted(0, 500)
    assert not load.done
    turn = other.start_prompt(session, ("count_until", str(stop.path)))
    other.wait_text("9 ", turn.since)
    seen = other.mark()
    reader.start_reading()
    load.result()
    assert other.mark() > seen + 10
    stop.open()

    assert turn.stop_reason() == "end_turn"
    assert 33_000 <= len(reader.updates("long")) < 33_010
    assert peak(host.process) - before < 45  # the messages are 63 MiB


def test_a_hosts_file_stays_small_and_a_purge_returns_the_space(spawn, cli, sqlite_db):
    def size():
        sql(sqlite_db, "PRAGMA wal_checkpoint(TRUNCATE)")
        return Path(sqlite_db).stat().st_size

    client = spawn(sqlite_db)
    session = client.new_session()
    empty = size()
    client.prompt(session, ("repeat", 100, ("count", 0, 1000, 6)))
    after_chunks = size()
    assert after_chunks - empty <= 50 * 100_000
    lines = [f"{number:04} compiled\n" for number in range(1000)]
    resent = [("emit", updates.tool("t", rawOutput="".join(lines[:n]))) for n in range(1, 1001)]
    # The prompt holds every version too, so only the updates are measured.
    client.prompt(session, *resent)
    query = "SELECT sum(length(body)) FROM events WHERE kind = 'tool_call_update'"
    assert sql(sqlite_db, query)[0][0] < 1_000_000
    client.wire.end_input()
    client.wire.wait()
    cli("purge", session, "--yes", "--db", sqlite_db)
    assert size() < empty + 100_000
