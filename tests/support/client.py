"""A synchronous ACP client that works in raw JSON, and records and validates every frame.

    session = client.new_session()
    assert client.prompt(session, ("say", "hi")) == "hi"

    turn = client.start_prompt(session, ("approve", "Run it?"))
    client.choose(client.asked(), "allow_once")
    assert turn.stop_reason() == "end_turn"

`since` is always a position in `client.frames`; `client.mark()` gives the current one.
"""

import itertools
import json
import os
import threading

from tests.support import schema
from tests.support.view import View
from tests.support.waiting import PATIENCE

PERMISSION = "session/request_permission"


def text_block(text):
    return {"type": "text", "text": text}


def emit(kind, /, **fields):
    """The step that emits an update."""
    return ("emit", {"sessionUpdate": kind, **fields})


def counted(start, stop, width=0):
    """What the "count" step says."""
    return "".join(f"{number:{width}} " for number in range(start, stop))


def blocks(*parts):
    """A prompt: tuples are steps for the scripted backend, strings text, and dicts blocks."""
    steps = [part for part in parts if isinstance(part, tuple)]
    rest = [part for part in parts if not isinstance(part, tuple)]
    rest = [text_block(part) if isinstance(part, str) else part for part in rest]
    return [text_block(json.dumps(steps)), *rest] if steps else rest


def initialize_params(version, capabilities=None):
    info = {"name": "test-client", "version": "1"}
    names = ("clientInfo", "clientCapabilities") if version == 1 else ("info", "capabilities")
    return {"protocolVersion": version, names[0]: info, names[1]: capabilities or {}}


def _update_in(frame, session=None):
    if frame.get("method") == "session/update" and session in (None, frame["params"]["sessionId"]):
        return frame["params"]["update"]
    return {}


def _has(update, fields):
    return bool(update) and all(update.get(name) == value for name, value in fields.items())


class Call:
    """A request that has been sent."""

    def __init__(self, client, id, method, params):
        self.client, self.id, self.method, self.params = client, id, method, params
        self.since = client.mark()
        self._position = None

    @property
    def done(self):
        return self._position is not None

    def position(self):
        """Wait for the response, and return its place among the client's frames."""
        self.client.wait_until(lambda: self.done, f"the response to {self.method}")
        return self._position

    def response(self):
        return self.client.frames[self.position()]

    def result(self):
        assert "result" in self.response(), f"{self.method} failed: {self.response()}"
        return self.response()["result"]

    def error(self):
        assert "error" in self.response(), f"{self.method} succeeded: {self.response()}"
        return self.response()["error"]

    def cancel(self):
        self.client.notify("$/cancel_request", {"requestId": self.id})


class Prompt(Call):
    """A prompt and the turn that it starts, alike in both versions."""

    def end(self):
        """Wait for the turn's last frame: the v1 response or the v2 idle state. Its position."""
        if self.client.version == 1:
            return self.position()
        session = self.params["sessionId"]
        echo = {"messageId": self.result()["messageId"]}
        start = self.client.find(lambda f: _has(_update_in(f, session), echo), self.since)
        idle = {"sessionUpdate": "state_update", "state": "idle"}
        return self.client.find(lambda f: _has(_update_in(f, session), idle), start)

    def outcome(self):
        """The stop reason, with the error if there is one."""
        frame = self.client.frames[self.end()]
        if "error" in frame:
            return {"stopReason": "error", "error": frame["error"]}
        return frame.get("result") or _update_in(frame)

    def stop_reason(self):
        return self.outcome().get("stopReason")

    def was_dropped(self):
        """Wait for the response, and say whether it reports a cancelled prompt, not a turn."""
        response = self.response()
        if "error" in response:
            return response["error"]["code"] == -32800
        return response["result"].get("stopReason") == "cancelled"

    def text(self):
        """All that the agent said between the sending of this prompt and the end of its turn."""
        view = self.client.view(self.params["sessionId"], self.since, self.end())
        return "".join(view.texts())


class Client:
    def __init__(self, wire, cwd=None):
        self.wire = wire
        self.cwd = str(cwd or os.getcwd())
        self.version = 1
        self.capabilities = {}
        self.agent = None  # The result of `initialize`.
        self.setup = None  # The result of the last new_session, load or resume.
        self.frames = []
        self.faults = []
        self.validates = True  # Off for an agent that goes beyond the schema.
        self.handlers = {}  # Method: a function from params to result, to answer automatically.
        self.ended = False
        self._calls = {}
        self._ids = itertools.count(1)
        self._handed_out = 0
        self._changed = threading.Condition()
        self._closed = False
        self._sending = threading.Lock()
        self._reading = threading.Event()
        self._reading.set()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    # JSON-RPC

    def send(self, frame):
        """Send bytes as they are, or a dict with "jsonrpc" added."""
        if isinstance(frame, dict):
            frame = json.dumps({"jsonrpc": "2.0", **frame}).encode()
        with self._sending:
            self.wire.send(frame)

    def start(self, method, params=None, id=None):
        id = next(self._ids) if id is None else id
        kind = Prompt if method == "session/prompt" else Call
        call = self._calls[id] = kind(self, id, method, {} if params is None else params)
        self.send({"id": id, "method": method, "params": call.params})
        return call

    def request(self, method, params=None):
        return self.start(method, params).result()

    def refused(self, method, params=None):
        """The error code of a request that must fail."""
        return self.start(method, params).error()["code"]

    def notify(self, method, params):
        self.send({"method": method, "params": params})

    def sync(self):
        """One round trip, after which the host has read all that was sent before."""
        self.start("_test/sync").error()

    def asked(self, method=PERMISSION):
        """Wait for the host's next request of this method."""
        position = self.find(lambda frame: frame.get("method") == method, self._handed_out)
        self._handed_out = position + 1
        return self.frames[position]

    def answer(self, request, result):
        self.send({"id": request["id"], "result": result})

    def choose(self, request, choice):
        """Answer a permission request with the option of this ID or kind. None dismisses it."""
        by_kind = {option["kind"]: option["optionId"] for option in request["params"]["options"]}
        selected = {"outcome": "selected", "optionId": by_kind.get(choice, choice)}
        self.answer(request, {"outcome": selected if choice else {"outcome": "cancelled"}})

    # ACP, alike in both versions

    def initialize(self, version, capabilities=None):
        self.agent = self.request("initialize", initialize_params(version, capabilities))
        return self

    def setup_params(self, session=None, **extra):
        named = {"sessionId": session} if session else {}
        return {**named, "cwd": self.cwd, "mcpServers": [], **extra}

    def new_session(self, **extra):
        self.setup = self.request("session/new", self.setup_params(**extra))
        return self.setup["sessionId"]

    def start_load(self, session, **extra):
        if self.version == 1:
            return self.start("session/load", self.setup_params(session, **extra))
        extra = {"replayFrom": {"type": "start"}, **extra}
        return self.start("session/resume", self.setup_params(session, **extra))

    def load(self, session, **extra):
        """Attach with a replay, and return the view of all that preceded the response."""
        call = self.start_load(session, **extra)
        self.setup = call.result()
        return self.view(session, call.since, call.position())

    def resume(self, session, **extra):
        self.setup = self.request("session/resume", self.setup_params(session, **extra))
        return self.setup

    def start_prompt(self, session, *parts, **extra):
        params = {"sessionId": session, "prompt": blocks(*parts), **extra}
        return self.start("session/prompt", params)

    def prompt(self, session, *parts, expect="end_turn", **extra):
        """Run a whole turn, check its stop reason, and return what the agent said."""
        turn = self.start_prompt(session, *parts, **extra)
        assert turn.stop_reason() == expect, turn.outcome()
        return turn.text()

    def steer(self, session, text, **extra):
        """By the adapters' extension. Returns its outcome."""
        params = {"sessionId": session, "prompt": [text_block(text)], **extra}
        return self.request("_session/steering", params)["outcome"]

    def rewind(self, session, back=1):
        """Drop the last turns, by the adapters' extension."""
        prompts = self.request("_acp_host/prompts", {"sessionId": session})["prompts"]
        params = {"sessionId": session, "cursorId": prompts[-back]["cursorId"]}
        return self.request("_session/rewind", params)

    def cancel(self, session):
        self.notify("session/cancel", {"sessionId": session})

    def start_configure(self, session, id, value):
        params = {"sessionId": session, "configId": id, "value": value}
        if isinstance(value, bool):
            params["type"] = "boolean"
        elif self.version == 2:
            params["type"] = "id"
        return self.start("session/set_config_option", params)

    def configure(self, session, id, value):
        return self.start_configure(session, id, value).result()

    def list_sessions(self, **params):
        """The rows of every page."""
        page = self.request("session/list", params)
        rows = list(page["sessions"])
        while page.get("nextCursor") is not None:
            page = self.request("session/list", {**params, "cursor": page["nextCursor"]})
            rows += page["sessions"]
        return rows

    # What has arrived

    def mark(self):
        return len(self.frames)

    def received(self, method, since=0):
        return [frame for frame in self.frames[since:] if frame.get("method") == method]

    def updates(self, session=None, since=0, until=None, kind=None):
        found = (_update_in(frame, session) for frame in self.frames[since:until])
        return [update for update in found if update and kind in (None, update["sessionUpdate"])]

    def view(self, session=None, since=0, until=None):
        return View(self.version, self.updates(session, since, until))

    def wait_until(self, check, what="a condition"):
        """Wait until `check()`, which is tried again whenever frames arrive, is true."""
        with self._changed:
            self._changed.wait_for(lambda: self.faults or self.ended or check(), PATIENCE)
            assert not self.faults, self.faults[:5]
            if value := check():
                return value
        recent = "\n".join(str(frame)[:400] for frame in self.frames[-12:])
        cause = "the connection ended" if self.ended else "timed out"
        raise AssertionError(f"{cause} while waiting for {what}. Last frames:\n{recent}")

    def find(self, matches, since=0):
        """Wait for a frame that matches, and return its position."""
        position = since

        def found():
            nonlocal position
            while position < len(self.frames) and not matches(self.frames[position]):
                position += 1
            return position < len(self.frames)

        self.wait_until(found, "a frame")
        return position

    def wait_for(self, matches, since=0):
        return self.frames[self.find(matches, since)]

    def wait_update(self, kind, since=0, session=None, **fields):
        fields["sessionUpdate"] = kind
        return _update_in(self.wait_for(lambda f: _has(_update_in(f, session), fields), since))

    def wait_text(self, text, since=0, session=None):
        """Wait until an agent message contains `text`."""
        self.wait_until(lambda: text in "".join(self.view(session, since).texts()), repr(text))

    def wait_withdrawn(self, request):
        """Wait for the host to cancel one of its requests. The position of that frame."""
        wanted = {"method": "$/cancel_request", "params": {"requestId": request["id"]}}
        return self.find(lambda frame: _has(frame, wanted))

    # The connection

    def stop_reading(self):
        """Become a stalled client, after at most one more frame."""
        self._reading.clear()

    def start_reading(self):
        self._reading.set()

    def wait_ended(self):
        self.wait_until(lambda: self.ended, "the connection to end")

    def close(self):
        """Drop the connection (SIGKILL, for a spawned host) and read what was on its way."""
        self._closed = True
        self.wire.close()
        self.start_reading()
        self._reader.join(PATIENCE)
        assert not self.faults, self.faults[:5]

    kill = close

    def _read(self):
        try:
            while self._reading.wait() and (line := self.wire.receive()) is not None:
                self._record(line)
        except Exception as error:
            self.faults.append(f"reading failed: {error!r}")
        with self._changed:
            self.ended = True
            self._changed.notify_all()

    def _record(self, line):
        frame = json.loads(line)
        call = None if "method" in frame else self._calls.get(frame["id"])
        if call and call.method == "initialize" and "result" in frame:
            self.version = frame["result"]["protocolVersion"]
            self.capabilities = call.params.get("capabilities") or call.params.get(
                "clientCapabilities"
            )
        faults = schema.faults(frame, self.version, self.capabilities, call and call.method)
        faults = faults if self.validates else []
        if call and call.done:
            faults.append("a second response")
        with self._changed:
            self.faults += [f"{fault}, in {line[:600]!r}" for fault in faults]
            self.frames.append(frame)
            if call:
                call._position = len(self.frames) - 1
            self._changed.notify_all()
        if "id" in frame and (handler := self.handlers.get(frame.get("method"))):
            result = handler(frame["params"])
            try:
                self.answer(frame, result)
            except Exception:
                if not self._closed:  # else it was on its way when this client left
                    raise
