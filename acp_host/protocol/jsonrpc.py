"""JSON-RPC messages, one per line."""

from codecs import BOM_UTF8
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Final

from acp_host.codec import Json, dumps, holds_more_values, loads
from acp_host.protocol.errors import INVALID_REQUEST, PARSE_ERROR, RpcError

MAX_FRAME_BYTES: Final = 64 * 1024 * 1024
MAX_FRAME_VALUES: Final = 1_000_000  # once parsed, a value of two bytes can take a hundred

RequestId = int | str | None


@dataclass(slots=True)
class Request:
    id: RequestId
    method: str
    params: Any
    size: int = field(default=0, compare=False)  # of its frame


@dataclass(slots=True)
class Notification:
    method: str
    params: Any
    size: int = field(default=0, compare=False)


@dataclass(slots=True)
class Response:
    id: RequestId
    result: Any
    error: RpcError | None

    def outcome(self) -> Any:
        """Return the result, or raise the error."""
        if self.error:
            raise self.error
        return self.result


@dataclass(slots=True)
class Malformed:
    """A frame that is no message, with the error that answers it."""

    id: RequestId
    error: RpcError
    frame: bytes = field(repr=False)  # empty if it was over a limit


Message = Request | Notification | Response | Malformed


def parse(frame: bytes, loads: Callable[[bytes], Any] = loads) -> Message:
    if len(frame) > MAX_FRAME_VALUES and holds_more_values(frame, MAX_FRAME_VALUES):
        return _invalid(None, f"The message is over the limit of {MAX_FRAME_VALUES} JSON values")
    try:
        message = loads(frame)
    except ValueError as error:
        if frame.startswith(BOM_UTF8):
            return parse(frame.lstrip(BOM_UTF8), loads)
        return Malformed(
            None, RpcError(PARSE_ERROR, f"The message is not valid JSON: {error}"), frame
        )
    if type(message) is not dict:
        return _invalid(None, "A message must be one JSON object; batches are not supported", frame)
    request_id = message.get("id")
    if request_id is not None and type(request_id) not in (int, str):
        return _invalid(None, "The id must be a string or an integer", frame)
    if message.get("jsonrpc") != "2.0":
        return _invalid(request_id, 'The jsonrpc member must be "2.0"', frame)
    method = message.get("method")
    if type(method) is str:
        if "id" in message:
            return Request(request_id, method, message.get("params"), len(frame))
        return Notification(method, message.get("params"), len(frame))
    if "method" in message or "id" not in message:
        return _invalid(request_id, "The method must be a string", frame)
    if "error" in message:
        return Response(request_id, None, RpcError.from_json(message["error"]))
    if "result" in message:
        return Response(request_id, message["result"], None)
    return _invalid(request_id, "A message needs a method, a result or an error", frame)


def _invalid(request_id: RequestId, why: str, frame: bytes = b"") -> Malformed:
    return Malformed(request_id, RpcError(INVALID_REQUEST, why), frame)


class LineDecoder:
    """Turns a byte stream into messages. An oversized line is dropped as it arrives."""

    def __init__(self, limit: int = MAX_FRAME_BYTES, loads: Callable[[bytes], Any] = loads) -> None:
        self._limit = limit
        self._loads = loads
        self._parts: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[Message]:
        messages: list[Message] = []
        *lines, rest = data.split(b"\n")
        for line in lines:
            if self._size or len(line) > self._limit:
                self._keep(line, messages)
                line = b"".join(self._parts)
                self._parts, self._size = [], 0
            if line and not line.isspace():
                messages.append(parse(line, self._loads))
        if rest:
            self._keep(rest, messages)
        return messages

    def finish(self) -> list[Message]:
        """The last message of a stream that ends without a newline."""
        return self.feed(b"\n")

    def _keep(self, part: bytes, messages: list[Message]) -> None:
        within_limit = self._size <= self._limit
        self._size += len(part)
        if self._size <= self._limit:
            self._parts.append(part)
        elif within_limit:
            self._parts = []
            messages.append(_invalid(None, f"The message is over the {self._limit}-byte limit"))


class Unanswered[T](dict[RequestId, T]):
    """The requests that one end has sent, each with whatever waits for its response."""

    def __init__(self) -> None:
        self._ids = count(1)

    def add(self, method: str, params: Any, waiter: T) -> tuple[int, bytes]:
        """Returns a new request's ID and frame."""
        request_id = next(self._ids)
        frame = request_frame(request_id, method, params)
        self[request_id] = waiter
        return request_id, frame


def request_frame(request_id: RequestId, method: str, params: Any) -> bytes:
    return _frame({"id": request_id, "method": method, "params": params})


def notification_frame(method: str, params: Any) -> bytes:
    return _frame({"method": method, "params": params})


def result_frame(request_id: RequestId, result: Any) -> bytes:
    return _frame({"id": request_id, "result": result})


def error_frame(request_id: RequestId, error: RpcError) -> bytes:
    return _frame({"id": request_id, "error": error.as_json()})


def _frame(members: Json) -> bytes:
    return dumps({"jsonrpc": "2.0", **members}) + b"\n"
