"""The lines of an export, and of a file of chain heads.

A session is one `Head` line and then that many event lines. Each event carries the start of its
link in the chain, so that a fault can be traced to its line.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import lru_cache
from typing import IO, Any, Final, NamedTuple

from acp_host.codec import Json, dumps, dumps_within, loads
from acp_host.conversation.events import MAX_SEQ, UNKNOWN_TIME, Event, rfc3339, to_datetime
from acp_host.conversation.fold import checked_id
from acp_host.store.errors import StoreError
from acp_host.store.journal import DEEPEST, MAX_EVENT_BYTES
from acp_host.store.maintenance.worker import Progress, unwatched

FORMAT: Final = 1
MAX_LINE: Final = 6 * MAX_EVENT_BYTES + 8192  # an export spells a control character in six
_CHECK_BYTES: Final = 4
_EPOCH: Final = to_datetime(0)
_LATEST: Final = 8000 * 365 * 86_400_000  # early enough to show in any time zone
_time_text = lru_cache(1)(rfc3339)


class FileError(StoreError):
    """A fault in a file that was given to read."""


class Head(NamedTuple):
    """How far a session's log went, and the chain's value there."""

    session_id: str
    events: int
    chain: bytes

    def line(self, record_type: str = "session", **more: Any) -> bytes:
        head = {"sessionId": self.session_id, "events": self.events, "chain": self.chain.hex()}
        return dumps({"type": record_type, "format": FORMAT} | head | more) + b"\n"

    @classmethod
    def read(cls, record: Json) -> Head:
        if record.get("type") not in ("session", "purge"):
            raise ValueError('a line with "type":"session" was expected')
        if record.get("format") != FORMAT:
            raise ValueError(f'"format" must be the number {FORMAT}, the only one known here')
        chain = record.get("chain")
        if not isinstance(chain, str) or not re.fullmatch("[0-9a-fA-F]{64}", chain):
            raise ValueError("the chain must be 64 hexadecimal digits")
        session_id = checked_id(record.get("sessionId"), "sessionId")
        return cls(session_id, _number(record, "events"), bytes.fromhex(chain))


def check_of(link: bytes) -> str:
    return link[:_CHECK_BYTES].hex()


def event_line(event: Event, link: bytes) -> bytes:
    header = {
        "seq": event.seq,
        "at": _time_text(event.at),
        "turn": event.turn,
        "messageId": event.message_id,
        "actor": event.actor,
        "check": check_of(link),
    }
    return b'%b,"update":%b}\n' % (dumps(header)[:-1], event.raw)


def read_event(record: Json) -> Event:
    update = record.get("update")
    if not isinstance(update, dict):
        raise ValueError("the update must be an object")
    checked_id(update.get("sessionUpdate"), "sessionUpdate")
    return Event(
        _number(record, "seq"),
        UNKNOWN_TIME if record.get("at", ...) is None else read_time(record, "at"),
        None if record.get("turn") is None else _number(record, "turn"),
        optional_id(record, "messageId"),
        optional_id(record, "actor"),
        update,
        dumps_within(update, DEEPEST),
    )


def optional_id(record: Json, name: str) -> str | None:
    return None if record.get(name) is None else checked_id(record[name], name)


def read_time(record: Json, name: str) -> int:
    try:
        at = _milliseconds(record[name])
    except KeyError, AttributeError, TypeError, ValueError:
        raise ValueError(f'"{name}" must be a time such as 2026-01-31T09:30:00.000Z') from None
    if not 0 <= at <= _LATEST:
        raise ValueError(f'"{name}" is before 1970, or too far in the future')
    return at


@lru_cache(maxsize=1)  # events often share their time
def _milliseconds(time: str) -> int:
    return (datetime.fromisoformat(time.upper()) - _EPOCH) // timedelta(milliseconds=1)


def _number(record: Json, name: str) -> int:
    value: Any = record.get(name)
    if type(value) not in (int, float) or value % 1 or not 0 < value <= MAX_SEQ:
        raise ValueError(f'"{name}" must be a whole number from 1 to {MAX_SEQ}')
    return int(value)


class Lines:
    """The objects in a JSON Lines file, one at a time. It knows which line it is on."""

    def __init__(
        self, file: IO[str], progress: Progress = unwatched, limit: int = MAX_LINE
    ) -> None:
        self._limit = limit
        self._file = file
        self._progress = progress
        self.number = 0

    def next(self) -> Json | None:
        """The next object, or None at the end. Raises ValueError."""
        while line := self._file.readline(self._limit + 1):
            self.number += 1
            self._progress(len(line))
            if len(line) > self._limit:
                raise ValueError(f"a line may have at most {self._limit:,} characters")
            # Files that were joined together may each have begun with a byte order mark.
            if line := line.strip("\ufeff \t\r\n"):
                try:
                    record = loads(line)
                except ValueError as error:
                    cause = str(error).partition(":")[0]
                    raise ValueError(f"this is not a line of JSON in UTF-8 ({cause})") from None
                if not isinstance(record, dict):
                    raise ValueError("each line must be one JSON object")
                return record
        return None

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put the line's number on what goes wrong while reading it."""
        try:
            yield
        except (ValueError, TypeError) as error:
            raise FileError(f"Line {self.number}: {error}") from None
