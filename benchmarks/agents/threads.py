"""A v1 agent that has threads from before the host. Usage: threads.py COUNT TURNS."""

import json
import os
import sys

from benchmarks import workload
from benchmarks.agents.firehose import frame

COUNT, TURNS = map(int, sys.argv[1:])


def answer(request):
    match request["method"]:
        case "initialize":
            offered = {"loadSession": True, "sessionCapabilities": {"list": {}, "close": {}}}
            return {"protocolVersion": 1, "agentCapabilities": offered}
        case "session/list":
            return {"sessions": [{"sessionId": f"t{n}", "cwd": os.getcwd()} for n in range(COUNT)]}
        case "session/load":
            for turn in range(TURNS):
                prompt = workload.text_update(f"Question {turn}", "user_message_chunk")
                for update in (prompt, *workload.mix(2, turn)):
                    params = {"sessionId": request["params"]["sessionId"], "update": update}
                    sys.stdout.buffer.write(frame(method="session/update", params=params))
    return {}


for request in map(json.loads, sys.stdin.buffer):
    if "id" in request:
        sys.stdout.buffer.write(frame(id=request["id"], result=answer(request)))
        sys.stdout.buffer.flush()
