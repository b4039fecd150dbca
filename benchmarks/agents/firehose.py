"""A v1 agent with no SDK, fast enough that wrapping it measures the host alone."""

import json
import sys
from functools import cache
from itertools import islice

from benchmarks import workload


def frame(**members):
    return json.dumps({"jsonrpc": "2.0", **members}, separators=(",", ":")).encode() + b"\n"


@cache
def chunk_frame(text):
    params = {"sessionId": "session", "update": workload.text_update(text)}
    return frame(method="session/update", params=params)


def answer(request):
    if request["method"] != "session/prompt":
        return {"protocolVersion": 1, "sessionId": "session"}
    texts = workload.chunks(json.loads(request["params"]["prompt"][-1]["text"])["chunks"])
    while block := b"".join(map(chunk_frame, islice(texts, 1000))):
        sys.stdout.buffer.write(block)
    return {"stopReason": "end_turn"}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin.buffer):
        if "id" in request:
            sys.stdout.buffer.write(frame(id=request["id"], result=answer(request)))
            sys.stdout.buffer.flush()
