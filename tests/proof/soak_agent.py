"""A small v1 agent for the soak to wrap. It starts quickly, and only reads its prompt's words."""

import json
import os
import sys


def send(**frame):
    print(json.dumps({"jsonrpc": "2.0", **frame}), flush=True)


def main():
    hanging = {}
    for frame in map(json.loads, sys.stdin):
        method, params = frame.get("method"), frame.get("params", {})
        session = params.get("sessionId")
        if method == "initialize":
            send(id=frame["id"], result={"protocolVersion": 1})
        elif method == "session/new":
            send(id=frame["id"], result={"sessionId": os.urandom(8).hex()})
        elif method == "session/prompt":
            script = params["prompt"][-1]["text"].rstrip()
            for number in range(20):
                content = {"type": "text", "text": f"{number} "}
                update = {"sessionUpdate": "agent_message_chunk", "content": content}
                send(method="session/update", params={"sessionId": session, "update": update})
            if script.endswith('["hang"]]'):
                hanging[session] = frame["id"]
            elif script.endswith('["fail", "on purpose", -32603]]'):
                sys.exit(1)
            else:
                send(id=frame["id"], result={"stopReason": "end_turn"})
        elif method == "session/cancel" and session in hanging:
            send(id=hanging.pop(session), result={"stopReason": "cancelled"})
        elif method and "id" in frame:
            send(id=frame["id"], error={"code": -32601, "message": "Method not found"})


if __name__ == "__main__":
    main()
