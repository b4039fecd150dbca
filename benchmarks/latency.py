"""How long an update or a turn takes."""

import re
import sqlite3
import statistics
import time
from bisect import bisect_left
from contextlib import closing
from itertools import accumulate

from benchmarks.client import END_OF_TURN, check_chunks, cpu_seconds, parse

COMMITS_PER_TURN = 2  # the prompt, before the backend may start; then the answer and the end


def delays_in(reads):
    """The ms from `turn.say` to each (time, bytes) that a client read."""
    arrivals, ends = [at for at, _ in reads], [*accumulate(len(data) for _, data in reads)]
    stamps = re.finditer(rb"@(\d+)@", b"".join(data for _, data in reads))
    return [(arrivals[bisect_left(ends, each.end())] - int(each[1])) / 1e6 for each in stamps]


def percentile(delays, percent):
    return sorted(delays)[len(delays) * percent // 100]


def spread(delays):
    return f"p50 {percentile(delays, 50):.1f} ms, p99 {percentile(delays, 99):.1f} ms"


def another_process(rig):
    updates, quiet = rig.size(200), 10 * rig.scale
    for name, db in rig.databases():
        with rig.in_process(db) as writer, rig.in_process(db, version=2) as reader:
            session_id = writer.new_session()
            reader.open("session/resume", session_id)
            writer.start_turn(session_id, paced=updates, interval=0.023)  # out of step with polls
            reads = []
            while not reads or END_OF_TURN not in reads[-1][1]:
                data = reader.read()
                reads.append((time.monotonic_ns(), data))
            delays = delays_in(reads)
            assert len(delays) == updates
            writer.read_until(END_OF_TURN)
            time.sleep(quiet)
            before = cpu_seconds(reader.process.pid)
            time.sleep(quiet)
            used = (cpu_seconds(reader.process.pid) - before) / quiet
        work = f"to a client of another process, {name}"
        rig.report(work, spread(delays))
        rig.report(f"an idle host, {name}", f"{used:.2%} of a core")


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
    turns, sample = rig.size(10_000), rig.size(200)

    def median_ms(client, session_id, count):
        results = [client.turn(session_id, chunks=1) for _ in range(count)]
        for _, parts in results:
            check_chunks(parse(parts), 1)
        return statistics.median(seconds for seconds, _ in results) * 1000

    with rig.in_process(rig.sqlite()) as new, rig.in_process(rig.sqlite()) as old:
        long_session = old.new_session()
        median_ms(old, long_session, turns)
        early, late = rig.medians(
            lambda: median_ms(new, new.new_session(), sample),
            lambda: median_ms(old, long_session, sample),
        )
    for work, ms in (("the first turns", early), (f"after {turns:,} turns", late)):
        result = f"{ms:.2f} ms; two bare commits take {floor:.2f} ms"
        rig.report(f"a one-chunk turn, {work}", result)
