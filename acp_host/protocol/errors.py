"""Errors that carry their JSON-RPC code."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final

from acp_host.codec import Json, is_within_depth

PARSE_ERROR: Final = -32700
INVALID_REQUEST: Final = -32600
METHOD_NOT_FOUND: Final = -32601
INVALID_PARAMS: Final = -32602
INTERNAL_ERROR: Final = -32603
CANCELLED: Final = -32800
AUTH_REQUIRED: Final = -32000
NOT_FOUND: Final = -32002
QUOTA_EXHAUSTED: Final = -32003
OVERLOADED: Final = -32004
UNSUPPORTED_VERSION: Final = -32022


class RpcError(Exception):
    """A JSON-RPC error. Raise it in a backend to choose the code and message that clients get."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code = int(code)
        self.message = str(message)
        self.data = data

    def as_json(self) -> Json:
        error = {"code": self.code, "message": self.message}
        has_data = self.data is not None and is_within_depth(self.data)  # or it could not be sent
        return error | {"data": self.data} if has_data else error

    @classmethod
    def from_json(cls, error: Any) -> RpcError:
        fields = error if isinstance(error, dict) else {}
        code = fields.get("code")
        message = str(fields.get("message", "The peer reported an error"))
        return cls(code if type(code) is int else INTERNAL_ERROR, message, fields.get("data"))

    @classmethod
    def describing(cls, error: BaseException) -> RpcError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, RpcError):
            return error
        with suppress(Exception):  # its own `__str__` may be what is broken
            return cls(INTERNAL_ERROR, f"{type(error).__name__}: {error}")
        return cls(INTERNAL_ERROR, type(error).__name__)


def session_not_found(session_id: str, why: str = "There is no session") -> RpcError:
    return RpcError(NOT_FOUND, f"{why} {session_id[:100]!r}", {"sessionId": session_id})


def not_opened(session_id: str) -> RpcError:
    return session_not_found(session_id, "This connection has not opened the session")


def method_not_found(method: str) -> RpcError:
    return RpcError(METHOD_NOT_FOUND, f"Unknown method {method[:100]!r}")


@contextmanager
def as_invalid_params() -> Iterator[None]:
    """Blame a ValueError on the request."""
    try:
        yield
    except ValueError as error:
        raise RpcError(INVALID_PARAMS, str(error)) from None
