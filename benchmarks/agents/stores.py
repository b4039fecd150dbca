"""Appends from many concurrent sessions, then reads of one conversation, on one of three stores.

Usage: stores.py NAME DATABASE SESSIONS APPENDS. Prints the rates as JSON.
"""

import asyncio
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from uuid import uuid4

from benchmarks import workload


@asynccontextmanager
async def ours(db, count):
    from acp_host import Store

    async with Store(db) as store:
        ids = [await store.create("/project") for _ in range(count)]

        async def append(session, number, update):
            await store.append(ids[session], update)

        async def read(session):
            return "".join(message.text for message in await store.transcript(ids[session]))

        yield append, read


@asynccontextmanager
async def eventsourcing(db, count):
    from eventsourcing.persistence import StoredEvent
    from eventsourcing.sqlite import SQLiteAggregateRecorder, SQLiteDatastore

    recorder = SQLiteAggregateRecorder(SQLiteDatastore(db, lock_timeout=60))
    recorder.create_table()
    ids = [uuid4() for _ in range(count)]
    # Its calls block. One thread is its fastest way: more only contend for SQLite's lock.
    with ThreadPoolExecutor(1) as thread:

        async def append(session, number, update):
            event = StoredEvent(ids[session], number, "update", json.dumps(update).encode())
            await asyncio.wrap_future(thread.submit(recorder.insert_events, [event]))

        async def read(session):
            events = recorder.select_events(ids[session])
            return "".join(json.loads(event.state)["content"]["text"] for event in events)

        yield append, read


@asynccontextmanager
async def openai_agents(db, count):
    from agents import SQLiteSession

    sessions = [SQLiteSession(str(number), db) for number in range(count)]

    async def append(session, number, update):
        await sessions[session].add_items([update])

    async def read(session):
        return "".join(item["content"]["text"] for item in await sessions[session].get_items())

    yield append, read


async def measure(name, db, count, appends):
    stores = {"acp-host": ours, "eventsourcing": eventsourcing, "SQLiteSession": openai_agents}
    texts = list(workload.chunks(appends))
    async with stores[name](db, count) as (append, read):

        async def converse(session):
            for number, text in enumerate(texts):
                update = workload.text_update(text) | {"messageId": f"message-{number // 100}"}
                await append(session, number, update)

        start = time.perf_counter()
        await asyncio.gather(*map(converse, range(count)))
        written = time.perf_counter()
        conversations = [await read(session) for session in range(count)]
        end = time.perf_counter()
    assert conversations == ["".join(texts)] * count
    return {"appends": count * appends / (written - start), "reads": count / (end - written)}


if __name__ == "__main__":
    name, db, count, appends = sys.argv[1:]
    print(json.dumps(asyncio.run(measure(name, db, int(count), int(appends)))))
