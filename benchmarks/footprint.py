"""Start-up time, disk and memory."""

import json
import os
import time

from benchmarks import workload
from benchmarks.client import answer_texts, memory, parse


def start_up(rig):
    def first_session_ms(spawn):
        with spawn() as client:
            client.new_session()
            return (time.perf_counter() - client.started) * 1000

    db = rig.sqlite()
    with rig.background(db) as relay, relay():
        baseline, relayed, direct = rig.medians(
            lambda: first_session_ms(rig.typescript),
            lambda: first_session_ms(relay),
            lambda: first_session_ms(lambda: rig.in_process(db, "--backend", "echo")),
        )
    rig.report("TS: spawn to `session/new` answered", f"{baseline:.0f} ms")
    for how, ms in (("background host up", relayed), ("in process", direct)):
        result = f"{ms:.0f} ms, {ms / baseline:.2f} x TS"
        rig.report(f"spawn to `session/new` answered, {how}", result)
    rig.report("`acp-host --help`", f"{rig.median(lambda: rig.run('--help')[0]) * 1000:.0f} ms")


def _bytes_for(rig, turns, **order):
    db = rig.sqlite()
    with rig.in_process(db) as client:
        client.new_session()
    empty, received = os.path.getsize(db), []
    with rig.in_process(db) as client:
        session_id = client.new_session()
        for _ in range(turns):
            received += client.turn(session_id, **order)[1]
    assert not os.path.exists(f"{db}-wal")
    return os.path.getsize(db) - empty, received


def disk(rig):
    for how, order, turns in (("in bursts", "chunks", 200), ("one commit each", "singly", 40)):
        turns = rig.size(turns)
        size, received = _bytes_for(rig, turns, **{order: 500})
        assert answer_texts(parse(received)) == list(workload.chunks(500)) * turns
        each = size / (turns * 500)
        rig.report(f"disk per 7-byte chunk, {how}", f"{each:.1f} bytes")
    times = rig.size(1000)
    size, received = _bytes_for(rig, 1, growing=times)
    result = f"{size / 1e6:.2f} MB, from {sum(map(len, received)) / 1e6:.0f} MB sent"
    rig.report(f"a growing tool output, sent whole {times:,} times", result)
    for what, order in {
        "images from tools": {"images": rig.size(20), "in_tool": True},
        "images as chunks of a message": {"images": rig.size(20), "in_tool": False},
        "tool output, with its index": {"outputs": rig.size(400)},
    }.items():
        size, received = _bytes_for(rig, 1, **order)
        sent = sum(map(len, received))
        rig.report(f"disk for {what}", f"{size / sent:.2f} x the {sent / 1e6:.0f} MB sent")


def memory_use(rig):
    db, turns = rig.sqlite(), rig.size(2000)
    with rig.background(db) as relay, relay() as client:
        session_id = client.new_session()
        (host,) = json.loads(rig.run("status", "--db", db, "--json")[1])["hosts"]
        idle = memory(host["pid"], "VmRSS")
        for _ in range(turns):
            client.turn(session_id, chunks=500)
        relayed = client.memory("VmHWM")
    rig.report("memory: the relay's peak", f"{relayed:.1f} MiB")
    rig.report("memory: an idle host", f"{idle:.1f} MiB")
    with rig.in_process(db) as client:
        client.new_session()
        before = client.memory()
        messages = client.open("session/load", session_id)[2]
        more = client.memory("VmHWM") - before
    assert answer_texts(messages) == ["".join(workload.chunks(500))] * turns
    work = f"memory: more, to replay {turns * 500:,} events"
    rig.report(work, f"{more:.1f} MiB")
