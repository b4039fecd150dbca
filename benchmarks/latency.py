"""How long an update or a turn takes."""

import re
import sqlite3
import statistics
import time
from contextlib import closing

from benchmarks.client import END_OF_TURN, check_chunks, parse

COMMITS_PER_TURN = 2  # the prompt, before the backend may start; then the answer and the end


def many_sessions(rig):
    sessions, updates = rig.size(200), rig.size(500)
    for name, db in rig.databases():
        with rig.in_process(db) as client:
            for session_id in [client.new_session() for _ in range(sessions)]:
                client.start_turn(session_id, paced=updates, interval=1 / 50)
            reads, rest, ended = [], b"", 0
            while ended < sessions:
                lines, _, rest = (rest + client.read()).rpartition(b"\n")
                reads.append((time.monotonic_ns(), lines))
                ended += lines.count(END_OF_TURN)
        delays = sorted(
            (arrived - int(sent)) / 1e6
            for arrived, lines in reads
            for sent in re.findall(rb"@(\d+)@", lines)
        )
        assert len(delays) == sessions * updates
        p50, p99 = delays[len(delays) // 2], delays[len(delays) * 99 // 100]
        work = f"{sessions} sessions at 50 updates/s each, {name}"
        rig.report(work, f"p50 {p50:.1f} ms, p99 {p99:.1f} ms", "p99 under 20 ms", p99 < 20)


def _commit_ms(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as conn:
        conn.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (x)")
        times = []
        for _ in range(1000):
            start = time.perf_counter()
            conn.execute("INSERT INTO t VALUES (1)")
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def round_trip(rig):
    floor = COMMITS_PER_TURN * _commit_ms(rig.sqlite())
    turns, sample = rig.size(10_000), rig.size(500)
    with rig.in_process(rig.sqlite()) as client:
        session_id, times = client.new_session(), []
        for _ in range(turns):
            seconds, parts = client.turn(session_id, chunks=1)
            check_chunks(parse(parts), 1)
            times.append(seconds * 1000)
    for work, some in (("the first turns", times[:sample]), (f"turn {turns:,}", times[-sample:])):
        ms = statistics.median(some)
        result = f"{ms:.2f} ms; two bare commits take {floor:.2f} ms"
        rig.report(f"a one-chunk turn, {work}", result, "within 1 ms", ms - floor <= 1)
