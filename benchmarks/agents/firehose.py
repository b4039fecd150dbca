"""A v1 agent with no SDK, fast enough that wrapping it measures the host alone."""

import json
import sys
from functools import cache, partial
from itertools import islice

from benchmarks import workload


def frame(**members):
    return json.dumps({"jsonrpc": "2.0", **members}, separators=(",", ":")).encode() + b"\n"


@cache
def chunk_frame(session_id, text):
    params = {"sessionId": session_id, "update": workload.text_update(text)}
    return frame(method="session/update", params=params)


def answer(request):
    if request["method"] != "session/prompt":
        return {"protocolVersion": 1, "sessionId": f"session-{request['id']}"}
    texts = workload.chunks(json.loads(request["params"]["prompt"][-1]["text"])["chunks"])
    frames = map(partial(chunk_frame, request["params"]["sessionId"]), texts)
    while block := b"".join(islice(frames, 1000)):
        sys.stdout.buffer.write(block)
    return {"stopReason": "end_turn"}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin.buffer):
        if "id" in request:
            sys.stdout.buffer.write(frame(id=request["id"], result=answer(request)))
            sys.stdout.buffer.flush()
