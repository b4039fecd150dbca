"""The least that a Python host can do for a paced turn: commit each chunk, and then send it.

It keeps a hash chain and one table in order of arrival. It has no sessions, checks or indexes.
"""

import asyncio
import hashlib
import sqlite3
import sys
import time
from collections import defaultdict
from itertools import count

import orjson

from benchmarks import workload

INTERVAL = 0.004  # between commits, as in acp-host
INSERT = "INSERT INTO events SELECT value->>0, value->>1, value->>2 FROM json_each(?)"

database = sqlite3.connect(sys.argv[1], isolation_level=None, check_same_thread=False)
database.executescript(
    "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE events (session, at, text)"
)
chains = defaultdict(hashlib.sha256)
unsaved, unsent, session_ids = [], [], count(1)


def save(events):
    for session_id, _, text in events:
        chains[session_id].update(text.encode())
    database.execute(INSERT, (orjson.dumps(events).decode(),))


async def commit_and_send():
    while True:
        began, events, lines = time.monotonic(), unsaved[:], unsent[:]
        del unsaved[:], unsent[:]
        if events:
            await asyncio.to_thread(save, events)
        sys.stdout.buffer.write(b"".join(lines))
        sys.stdout.buffer.flush()
        await asyncio.sleep(began + INTERVAL - time.monotonic())


async def respond(request):
    result = {"protocolVersion": 1, "sessionId": str(next(session_ids))}
    if request["method"] == "session/prompt":
        session_id, (block,) = request["params"]["sessionId"], request["params"]["prompt"]
        params = {"sessionId": session_id, "update": workload.text_update("%b")}
        line = orjson.dumps({"jsonrpc": "2.0", "method": "session/update", "params": params})
        async for text in workload.paced(**orjson.loads(block["text"])):
            unsaved.append((session_id, time.time(), text))
            unsent.append(line % text.encode() + b"\n")
        result = {"stopReason": "end_turn"}
    unsent.append(orjson.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}) + b"\n")


async def main():
    requests = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(requests)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async with asyncio.TaskGroup() as tasks:
        sender = tasks.create_task(commit_and_send())
        async for line in requests:
            tasks.create_task(respond(orjson.loads(line)))
        sender.cancel()


asyncio.run(main())
