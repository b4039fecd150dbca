"""How long an update or a turn takes."""

import re
import sqlite3
import statistics
import time
from contextlib import closing
from pathlib import Path

from benchmarks.client import END_OF_TURN, check_chunks, parse

COMMITS_PER_TURN = 2  # the prompt, before the backend may start; then the answer and the end


def _delays(reader, turns, updates):
    """The ms from `turn.say` to a client's read, in order of arrival."""
    reads, rest, ended = [], b"", 0
    while ended < turns:
        lines, _, rest = (rest + reader.read()).rpartition(b"\n")
        reads.append((time.monotonic_ns(), lines))
        ended += lines.count(END_OF_TURN)
    delays = [
        (arrived - int(sent)) / 1e6
        for arrived, lines in reads
        for sent in re.findall(rb"@(\d+)@", lines)
    ]
    assert len(delays) == turns * updates
    return delays


def _percentile(delays, percent):
    return sorted(delays)[len(delays) * percent // 100]


def _spread(delays):
    return f"p50 {_percentile(delays, 50):.1f} ms, p99 {_percentile(delays, 99):.1f} ms"


def _busy_host(rig, db, sessions):
    updates = rig.size(300)
    with rig.in_process(db) as client:
        for session_id in [client.new_session() for _ in range(sessions)]:
            client.start_turn(session_id, paced=updates, interval=1 / 50)
        return _delays(client, sessions, updates)


def many_sessions(rig):
    for name, db in rig.databases():
        for sessions in (rig.size(100), rig.size(200)):
            runs = [_busy_host(rig, db, sessions) for _ in range(min(3, rig.repeats))]
            delays = sorted(runs, key=lambda run: _percentile(run, 99))[len(runs) // 2]
            edge = len(delays) // 6  # a second, in which all the turns begin or end
            steady = _percentile(delays[edge : len(delays) - edge], 99)
            result = f"{_spread(delays)}; {steady:.1f} ms without the first and last second"
            work = f"{sessions} sessions at 50 updates/s each, {name}"
            rig.report(work, result, "p99 under 20 ms", _percentile(delays, 99) < 20)


def _cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def another_process(rig):
    updates, quiet = rig.size(200), 10 * rig.scale
    for name, db in rig.databases():
        with rig.in_process(db) as writer, rig.in_process(db, version=2) as reader:
            session_id = writer.new_session()
            reader.open("session/resume", session_id)
            writer.start_turn(session_id, paced=updates, interval=0.023)  # out of step with polls
            delays = _delays(reader, 1, updates)
            writer.read_until(END_OF_TURN)
            time.sleep(quiet)
            before = _cpu_seconds(reader.process.pid)
            time.sleep(quiet)
            used = (_cpu_seconds(reader.process.pid) - before) / quiet
        work = f"to a client of another process, {name}"
        rig.report(work, _spread(delays), "about 10 ms", _percentile(delays, 50) < 12)
        rig.report(f"an idle host, {name}", f"{used:.2%} of a core", "under 1%", used < 0.01)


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
        rig.report(f"a one-chunk turn, {work}", result, "within 1 ms", ms - floor <= 1)
