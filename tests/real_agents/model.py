"""A model on Anthropic's Messages API and OpenAI's Responses API. Usage: model.py LOG

The latest prompt with a word such as `#build!/its/folder` names a plan, and each tool result since
then moves that on a step. It prints its port, and ends with its input.
"""

import json
import re
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TITLE = "A made-up title"
CHECK = "sleep 1; echo 'first okapi'; echo 'second okapi'; touch checked.txt"
PLANS = {
    "build": [
        ("I will write it.", "write", "greeting.txt"),
        ("Now the checks.", "run", CHECK),
        ("And the linter.", "run", "touch linted.txt; sleep 1; echo 'one quagga'; exit 3"),
    ],
    "refused": [("This needs leave.", "run", "touch refused.txt")],
    "background": [("Starting.", "detach", "while [ ! -e go ]; do sleep 0.1; done; echo ready")],
    "woken": [("It has ended.", "run", "touch woken.txt")],
    "wait": [("Waiting.", "run", "touch waiting; while [ ! -e go ]; do sleep 0.1; done")],
}


def tool_use(tools, action, subject, cwd):
    """The name and input of the call that does this, among one agent's tools."""
    if "exec_command" in tools:
        if action == "write":
            return "apply_patch", f"*** Begin Patch\n*** Add File: {subject}\n+hello\n*** End Patch"
        leave = {"sandbox_permissions": "require_escalated", "justification": "May I?"}
        return "exec_command", {"cmd": subject, "yield_time_ms": 60_000, **leave}
    is_claude = "Bash" in tools
    if action == "write":
        name, path = ("Write", "file_path") if is_claude else ("write", "filePath")
        return name, {path: f"{cwd}/{subject}", "content": "hello\n"}
    detached = {"run_in_background": True} if action == "detach" else {}
    return "Bash" if is_claude else "bash", {"command": subject, "description": "Run", **detached}


def conversation(request):
    """(role, text) for each part. A tool's result has the role "tool"."""
    for item in request.get("messages") or request.get("input"):
        if "output" in item:
            yield "tool", json.dumps(item["output"])
        content = item.get("content") or []
        for part in [{"text": content}] if isinstance(content, str) else content:
            if part.get("type") == "tool_result":
                yield "tool", json.dumps(part.get("content"))
            elif "text" in part:
                yield item.get("role"), part["text"]


def decide(request):
    """The text and the tool call of the answer. None for a request that is no part of a turn."""
    tools = {tool.get("name") for tool in request.get("tools") or ()}
    if not tools or (request.get("text") or {}).get("format"):
        return None
    plan, cwd, done = "", "", 0
    for role, text in conversation(request):
        if role == "tool":
            done += 1
        elif role != "assistant" and "<task-notification>" in text[:1000]:
            plan, done = "woken", 0
        elif role == "user" and (named := re.findall(r"#([a-z]+)!(/\S*)?", text)):
            (plan, cwd), done = named[-1], 0
    if done >= len(steps := PLANS.get(plan, [])):
        return f"Done with {plan}.", None
    words, action, subject = steps[done]
    return words, tool_use(tools, action, subject, cwd)


def messages_events(model, words, call):
    tokens = {"input_tokens": 20, "output_tokens": 1}
    message = {"id": unique("msg"), "role": "assistant", "model": model, "content": []}
    yield "message_start", {"message": {"type": "message", "usage": tokens, **message}}
    blocks = [({"type": "text", "text": ""}, "text_delta", "text", words)]
    if call:
        use = {"type": "tool_use", "id": unique("toolu"), "name": call[0], "input": {}}
        blocks.append((use, "input_json_delta", "partial_json", json.dumps(call[1])))
    for index, (block, kind, field, whole) in enumerate(blocks):
        yield "content_block_start", {"index": index, "content_block": block}
        for piece in (whole[:4], whole[4:]):
            yield "content_block_delta", {"index": index, "delta": {"type": kind, field: piece}}
        yield "content_block_stop", {"index": index}
    ending = {"stop_reason": "tool_use" if call else "end_turn"}
    yield "message_delta", {"delta": ending, "usage": {"output_tokens": 7}}
    yield "message_stop", {}


def responses_events(model, words, call):
    response = {"id": unique("resp"), "model": model}
    said = {"type": "message", "id": unique("msg"), "role": "assistant"}
    yield "response.created", {"response": response}
    yield "response.output_item.added", {"item": said | {"content": []}}
    for piece in (words[:4], words[4:]):
        yield "response.output_text.delta", {"item_id": said["id"], "delta": piece}
    items = [said | {"content": [{"type": "output_text", "text": words}]}]
    if call:
        name, given = call
        free_form = {"type": "custom_tool_call", "input": given}
        typed = {"type": "function_call", "arguments": json.dumps(given)}
        named = {"id": unique("fc"), "call_id": unique("call"), "name": name}
        items.append(named | (free_form if isinstance(given, str) else typed))
    for item in items:
        yield "response.output_item.done", {"item": item}
    tokens = {"input_tokens": 20, "output_tokens": 7, "total_tokens": 27}
    yield "response.completed", {"response": response | {"usage": tokens}}


def unique(prefix):
    return f"{prefix}_{uuid.uuid4().hex}"


class Provider(BaseHTTPRequestHandler):
    def do_GET(self):
        """The list of models, by which an agent checks a gateway."""
        self.send_response(200 if self.path.startswith("/gateway/models") else 404)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "gpt-5.5"}]}')

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not request.get("stream"):
            self.send_error(404)
            return
        if answer := decide(request):
            with open(sys.argv[1], "a") as log:
                print(json.dumps({"path": self.path, "said": [*conversation(request)]}), file=log)
        wants_json = (request.get("text") or request.get("output_config") or {}).get("format")
        words, call = answer or (json.dumps({"title": TITLE}) if wants_json else TITLE, None)
        events = messages_events if "/messages" in self.path else responses_events
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for name, fields in events(request["model"], words, call):
            data = json.dumps({"type": name, **fields})
            self.wfile.write(f"event: {name}\ndata: {data}\n\n".encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Provider)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
