"""Reading what is stored: a long session, and one session among very many."""

import asyncio
import json
import statistics
import subprocess
import sys
import time

from acp_host import Store
from acp_host.store.queries.search import search
from benchmarks import workload
from benchmarks.client import answer_texts

RARE_WORD = "zyzzyva"


def load(rig):
    db, turns = rig.sqlite(), rig.size(200)
    with rig.in_process(db) as client:
        session_id = client.new_session()
        for _ in range(turns):
            client.turn(session_id, chunks=500)

    def measure():
        with rig.in_process(db) as client:
            seconds, _, messages = client.open("session/load", session_id)
        assert answer_texts(messages) == ["".join(workload.chunks(500))] * turns
        return seconds

    seconds, baseline = rig.beside_baseline(measure)
    ratio = turns * 500 / baseline / seconds
    result = f"{seconds * 1000:.1f} ms, 1/{ratio:.0f} of the time that TS streams them in"
    rig.report(f"load of {turns} turns x 500 chunks, new process", result)


async def populate(db, cwd, sessions):
    """Sessions of 100 events each. One in the middle has the rare word; its ID is returned."""
    texts = list(workload.chunks(workload.PERIOD))

    async def add(number):
        session_id = await store.create(cwd)
        prompt = f"Question {number}" + f" {RARE_WORD}" * (number == sessions // 2)
        start = number * 97 % (len(texts) - 97)
        await store.append(
            session_id,
            workload.text_update(prompt, "user_message_chunk"),
            *(
                workload.text_update(text) | {"messageId": f"answer-{number}"}
                for text in texts[start : start + 97]
            ),
            {"sessionUpdate": "state_update", "state": "idle", "stopReason": "end_turn"},
        )
        return session_id

    ids = []
    async with Store(db) as store:
        for start in range(0, sessions, 500):
            ids += await asyncio.gather(*map(add, range(start, min(start + 500, sessions))))
    return ids[sessions // 2]


async def _library_times(db, session_id, sessions):
    async def lookup():
        assert len((await store.lookup(f"answer-{sessions // 2}"))[session_id]) == 97

    async def find():
        hits = await store.reading(lambda conn: search(store.database, conn, RARE_WORD))
        assert [hit.session_id for hit in hits] == [session_id]

    async def median(operation):
        times = []
        for _ in range(101):
            start = time.perf_counter()
            await operation()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    async with Store(db) as store:
        return {
            "lookup by message ID": await median(lookup),
            "search for a rare word": await median(find),
        }


def _times(rig, db, sessions):
    session_id = asyncio.run(populate(db, rig.folder, sessions))
    resumes, lists = [], []
    with rig.in_process(db) as client:
        for _ in range(101):
            resumes.append(client.open("session/resume", session_id)[0])
            client.request("session/close", sessionId=session_id)
            seconds, page, _ = client.timed_request("session/list", cwd=client.cwd)
            assert len(page["sessions"]) == min(sessions, 100)
            lists.append(seconds)
    return {
        "resume without replay": statistics.median(resumes),
        "first page of a list": statistics.median(lists),
    } | asyncio.run(_library_times(db, session_id, sessions))


def many_stored_sessions(rig):
    sessions = max(100, rig.size(100_000))
    few, many = _times(rig, rig.sqlite(), 100), _times(rig, rig.sqlite(), sessions)
    for work, seconds in many.items():
        ratio = seconds / few[work]
        result = f"{seconds * 1000:.2f} ms, {ratio:.2f} x its time at 100 sessions"
        rig.report(f"{work}, {sessions:,} sessions of 100 events", result)


def store_alone(rig):
    def rates(python, name, db, appends):
        command = [python, "-m", "benchmarks.agents.stores", name, db, "50", str(appends)]
        return json.loads(subprocess.check_output(command, env=rig.env))

    python = rig.rival_python("eventsourcing==9.5.6", "openai-agents==0.30.0")
    for appends in (rig.size(100), rig.size(1000)):
        ours = rates(sys.executable, "acp-host", rig.sqlite(), appends)
        names = ("eventsourcing", "SQLiteSession")
        rivals = {name: rates(python, name, rig.sqlite(), appends) for name in names}
        on_postgres = rates(sys.executable, "acp-host", rig.postgres(), appends)
        works = {
            "appends": f"`Store`: 50 sessions append {appends:,} updates each, one by one",
            "reads": f"`Store`: read a conversation of {appends:,} updates",
        }
        for measure, work in works.items():
            ratio = ours[measure] / max(rival[measure] for rival in rivals.values())
            others = {**rivals, "ours on PostgreSQL": on_postgres}
            listed = ", ".join(f"{name} {rate[measure]:,.0f}" for name, rate in others.items())
            result = f"{ours[measure]:,.0f}/s, {ratio:.1f} x the better rival ({listed})"
            rig.report(work, result)
