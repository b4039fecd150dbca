"""A scripted model on loopback, in the Anthropic, Chat Completions and Responses wire formats.

Like a real provider, it answers 400 to a call without its result, a repeated call ID, blank text,
a thought that does not match its signature, and a request larger than its window.
"""

import hashlib
import itertools
import json
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import model_wires
from tests.support.waiting import PATIENCE


@dataclass
class Reply:
    text: str = ""
    thought: str = ""
    calls: list = field(default_factory=list)  # (name, arguments)
    stop: str = "end"  # or "length", "refusal"
    # After the text: "eof" ends the stream cleanly, "reset" mid-frame, and "hang" never.
    cut: str = ""
    status: int = 200
    error: str = ""

    @property
    def signature(self):
        return sign(self.thought)


def sign(thought):
    return "sig-" + hashlib.sha256(thought.encode()).hexdigest()[:12]


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    system: str
    items: list  # ("user", text), ("media", data), ("thought", text, signature), ("call", id...)
    tokens: int

    def of(self, *kinds):
        return [item[1:] for item in self.items if item[0] in kinds]

    @property
    def said(self):
        """Without the reminders that pydantic-ai adds."""
        said = [item for item in self.items if item[0] in ("user", "assistant")]
        return [item for item in said if not item[1].startswith("<system")]

    @property
    def results(self):
        return [text for _, text in self.of("result")]

    @property
    def tools(self):
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools", ())]

    @property
    def is_summary(self):
        return "You summarise" in self.system

    def fault(self):
        waiting, seen = set(), set()
        for kind, *rest in self.items:
            if kind == "call":
                if rest[0] in seen:
                    return f"the call ID {rest[0]} is repeated"
                seen.add(rest[0])
                waiting.add(rest[0])
            elif kind == "result":
                if rest[0] not in waiting:
                    return f"{rest[0]} answers no call"
                waiting.remove(rest[0])
            elif kind == "user" and waiting:
                break
            elif kind == "thought" and rest[1] != sign(rest[0]):
                return "a thought does not match its signature"
            elif kind in ("user", "assistant") and not rest[0].strip():
                return "blank text"
        return f"{waiting} have no result" if waiting else None


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies = deque()
        self.requests = []
        self.faults = []
        self.window = None  # in tokens of four characters
        self.listed = {}  # more fields for its entry in /models
        self.loaded = {}  # its entry in Ollama's /api/ps
        self.takes_media = True
        self.numbers = itertools.count(1)
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def script(self, *replies):
        self.replies += [Reply(each) if isinstance(each, str) else each for each in replies]

    @property
    def last(self):
        return self.requests[-1]

    @property
    def summaries(self):
        return [request for request in self.requests if request.is_summary]

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def reply_to(self, request):
        self.requests.append(request)
        if fault := request.fault():
            self.faults.append(fault)
            return Reply(status=400, error=fault)
        if self.window and request.tokens > self.window:
            local = "chat" in request.path  # as llama.cpp puts it
            text = "request exceeds the available context size" if local else "prompt is too long"
            return Reply(status=400, error=text)
        if request.of("media") and not self.takes_media:
            status = 500 if "chat" in request.path else 400
            return Reply(status=status, error="image input is not supported")
        if request.is_summary:
            return Reply(f"SUMMARY-{len(self.summaries)}")
        if self.replies and self.replies[0].status != 200:
            return self.replies[0]  # for the SDK's retries too
        return self.replies.popleft() if self.replies else Reply("ok")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        listed = {"data": [{"id": "tiny", **self.server.listed}]}
        self.send_json(200, {"models": [self.server.loaded]} if self.path == "/api/ps" else listed)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        path = self.path.partition("?")[0]
        if path == "/api/generate":
            self.send_json(200, {"done": True})
            return
        read, write = model_wires.BY_PATH[path]
        system, items = read(body)
        tokens = len(system + json.dumps(items)) // 4
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.reply_to(Request(path, headers, body, system, items, tokens))
        if reply.status != 200:
            code = "context_length_exceeded" if "too long" in reply.error else None
            error = {"type": "invalid_request_error", "message": reply.error, "code": code}
            self.send_json(reply.status, {"type": "error", "error": error})
            return
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        if reply.cut == "reset":
            self.send_header("content-length", "1000000")
        self.end_headers()
        for event in write(reply, body["model"], tokens, next(self.server.numbers)):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if reply.cut == "hang":
            self.server.closing.wait(PATIENCE)

    def send_json(self, status, body):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())
