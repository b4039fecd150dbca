"""What is open between an editor and a remote host, kept so that a new connection can take it up.

It does no I/O. `protocol/reconnecting.py` describes the exchange.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Final

from cachetools import FIFOCache

from acp_host.codec import Json, dumps_within, loads
from acp_host.conversation.events import member
from acp_host.protocol import jsonrpc, reconnecting, requests
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.protocol.jsonrpc import Notification, Request, RequestId, Response

_UPDATE: Final = b'{"jsonrpc":"2.0","method":"session/update"'
_END: Final = reconnecting.end("", 0).partition(b',"params"')[0]
_KEYED: Final = ("session/prompt", requests.STEER)
_REPLAYING: Final = ("session/load", "session/resume")
# Whether these took effect or not, sending them again does no harm.
_REPEATABLE: Final = {
    *_KEYED,
    *_REPLAYING,
    *("initialize", "auth/status", requests.WITHDRAW, requests.PROMPTS),
    *(f"session/{name}" for name in ("new", "list", "status", "options", "cancel", "close")),
    *(f"session/{name}" for name in ("delete", "archive", "unarchive", "set_title", "set_mode")),
    "session/set_config_option",
}
_UNKNOWN: Final = "The connection to the remote host was lost during this request. Try it again"
_REMEMBERED_ANSWERS: Final = 1024


@dataclass(slots=True)
class _Sent:
    request: Request
    frame: bytes
    since: int  # how far the editor was in the session
    is_repeatable: bool
    is_own: bool = False  # the editor waits for no answer
    epoch: int = 0  # of the connection that has it


@dataclass(slots=True)
class _Asked:
    """A request of the host's, which the editor knows by an ID of ours."""

    host_id: RequestId  # None once its connection is lost
    ask_id: str | None


class Ledger:
    def __init__(self, to_editor: Callable[[bytes], None]) -> None:
        self.greeting: Request | None = None  # the `initialize` that succeeded
        self.version: Any = None
        self.sessions: dict[str, int] = {}  # the last event of each that the editor has had
        self.to_host: list[bytes] = []
        self.responses: dict[RequestId, Response] = {}  # to our own requests
        self._to_editor = to_editor
        self._prefix = f"relay-{os.urandom(8).hex()}-"
        self._numbers = count(1)
        self._epoch = 0
        self._sent: dict[RequestId, _Sent] = {}
        self._asked: dict[int, _Asked] = {}
        self._answers: FIFOCache[str, Response] = FIFOCache(_REMEMBERED_ANSWERS)
        self._is_returning = False
        self._batch: list[bytes] | None = None

    @property
    def is_settled(self) -> bool:
        return all(sent.is_own for sent in self._sent.values())

    def from_editor(self, message: Request | Notification | Response) -> None:
        """Raises ValueError if it cannot be sent."""
        if isinstance(message, Response):
            _frame(message)  # before anything changes
            if not isinstance(message.id, int) or not (asked := self._asked.pop(message.id, None)):
                return
            if asked.ask_id:  # it may not arrive
                self._answers[asked.ask_id] = message
            if asked.host_id is not None:
                self.to_host.append(_frame(replace(message, id=asked.host_id)))
            return
        # As a request, a cancel is known to have arrived.
        if is_own := isinstance(message, Notification) and message.method == "session/cancel":
            message = Request(self._own_id(), message.method, message.params)
        if message.method in _KEYED and isinstance(params := message.params, dict):
            params["idempotencyKey"] = params.get("idempotencyKey") or self._own_id()
        frame = _frame(message)
        if isinstance(message, Request):
            since, repeatable = (
                self.sessions.get(_session(message), 0),
                message.method in _REPEATABLE,
            )
            self._sent[message.id] = _Sent(message, frame, since, repeatable, is_own, self._epoch)
        self.to_host.append(frame)

    def from_host(self, line: bytes) -> None:
        batch = self._batch
        if batch is None:
            if line + b"\n" == reconnecting.BEGIN:
                self._batch = []
                return
            if line.startswith(_UPDATE):  # a replay, which could not be sent again without repeats
                for sent in self._sent.values():
                    sent.is_repeatable &= sent.request.method not in _REPLAYING
            self._pass_on(line)
        elif line.startswith(_END):
            self._batch = None
            for each in batch:
                self._pass_on(each)
            session_id, seq = loads(line)["params"]
            self.sessions[session_id] = seq
            if seq is None:
                del self.sessions[session_id]
        else:
            batch.append(line)

    def _pass_on(self, line: bytes) -> None:
        match None if line.startswith(_UPDATE) else jsonrpc.parse(line):
            case Response(request_id) as response if sent := self._sent.pop(request_id, None):
                if sent.is_own:
                    return
                if sent.request.method == "initialize" and not response.error:
                    self.greeting = sent.request
                    self.version = member(response.result, "protocolVersion")
            case Response(str(request_id)) as response if request_id.startswith(self._prefix):
                self.responses[request_id] = response
                return
            case Request() as request:
                self._ask(request)
                return
            case Notification("$/cancel_request", {"requestId": host_id}):
                self._withdraw(lambda asked: asked.host_id == host_id)
                return
        self._to_editor(line + b"\n")

    def _ask(self, request: Request) -> None:
        params = request.params
        ask_id = params.pop(reconnecting.ASK_ID, None) if isinstance(params, dict) else None
        for asked in self._asked.values() if ask_id else ():
            if asked.ask_id == ask_id:  # the editor is still showing it
                asked.host_id = request.id
                return
        if self._is_returning and ask_id and ask_id in self._answers:
            self.to_host.append(_frame(replace(self._answers[ask_id], id=request.id)))
            return
        self._asked[number := next(self._numbers)] = _Asked(request.id, ask_id)
        self._to_editor(jsonrpc.request_frame(number, request.method, params))

    def _withdraw(self, is_gone: Callable[[_Asked], bool]) -> None:
        for number in [number for number, asked in self._asked.items() if is_gone(asked)]:
            del self._asked[number]
            self._to_editor(jsonrpc.notification_frame("$/cancel_request", {"requestId": number}))

    # A new connection.

    def lost(self) -> None:
        self._batch, self._is_returning, self.to_host = None, True, []
        self._epoch += 1
        for asked in self._asked.values():
            asked.host_id = None
        self.fail(RpcError(INTERNAL_ERROR, _UNKNOWN), lambda sent: not sent.is_repeatable)

    def request(self, method: str, params: Any) -> str:
        """Send one of our own. Its response will be in `responses`."""
        self.to_host.append(jsonrpc.request_frame(request_id := self._own_id(), method, params))
        return request_id

    def reattach(self, session_id: str) -> str:
        prompts = self._prompts(session_id)
        params = {
            "sessionId": session_id,
            "seq": (seq := self.sessions[session_id]),
            "since": min((sent.since for sent in prompts), default=seq),
            "prompts": {str(s.request.params["idempotencyKey"]): s.request.id for s in prompts},
            "own": self._prefix,
        }
        return self.request(reconnecting.REATTACH, params)

    def reattached(self, session_id: str, response: Response) -> None:
        if response.error:
            self.sessions.pop(session_id, None)
            self.fail(response.error, lambda sent: _session(sent.request) == session_id)
        for sent in self._prompts(session_id):
            if sent.request.id not in response.result["unsent"]:
                sent.epoch = self._epoch

    def returned(self) -> None:
        self._is_returning = False
        self._withdraw(lambda asked: asked.host_id is None)
        for sent in self._sent.values():
            if sent.epoch != self._epoch:
                sent.epoch = self._epoch
                self.to_host.append(sent.frame)

    def fail(self, error: RpcError, which: Callable[[_Sent], bool] = lambda sent: True) -> None:
        for sent in [*filter(which, self._sent.values())]:
            del self._sent[sent.request.id]
            if not sent.is_own:
                self._to_editor(jsonrpc.error_frame(sent.request.id, error))

    def _prompts(self, session_id: str) -> list[_Sent]:
        prompts = (sent for sent in self._sent.values() if sent.request.method == "session/prompt")
        return [sent for sent in prompts if _session(sent.request) == session_id]

    def _own_id(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"


def _session(request: Request) -> str:
    return str(member(request.params, "sessionId"))


def _frame(message: Request | Notification | Response) -> bytes:
    members: Json
    if isinstance(message, Response):
        members = (
            {"error": message.error.as_json()} if message.error else {"result": message.result}
        )
    else:
        members = {"method": message.method, "params": message.params}
    if isinstance(message, Request | Response):
        members["id"] = message.id
    return dumps_within({"jsonrpc": "2.0", **members})
