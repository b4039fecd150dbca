"""Removing texts from a session's events, however those were split, escaped or cut short.

It takes two passes over a log, because the first part of a text is harmless until the rest comes.
"""

import json
import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Final, NamedTuple
from urllib.parse import quote

from acp_host.codec import Json, dumps
from acp_host.conversation.events import REDACTED, Entry, Event, Run, unwrap
from acp_host.conversation.fold import decode_output, is_chunk, key_of

SHORTEST: Final = 4
LONGEST_INPUT: Final = 16 * 1024
_SHORTEST_STUB: Final = 6
_COLOUR: Final = rb"(?:\x1b\[[0-9;]*[A-Za-z])*"  # such as grep puts in the middle of a word
_COLOUR_ROOM: Final = 256
# The fields that a session cannot be replayed without, and those whose shape is nobody's concern.
_STRUCTURE: Final = re.compile(
    r"sessionUpdate|type|kind|status|state|method|outcome|action|mode|stopReason|reason|mimeType"
    r"|format|operation|priority|severity|position|to|host|owner|backend|forkedFrom|declared"
    r"|id|\w+Id"
)
_FREE_FORM: Final = frozenset({"rawInput", "rawOutput", "value", "_meta", "meta", "extra"})


class Texts:
    """What to remove: each line of what was given. Raises ValueError if there is none."""

    def __init__(self, given: str) -> None:
        if len(given) > LONGEST_INPUT:
            raise ValueError(f"The text may have at most {LONGEST_INPUT:,} characters")
        lines = dict(enumerate(map(str.strip, given.splitlines()), 1))
        # By line number, those that nothing has matched so far.
        self.unseen = {number: line for number, line in lines.items() if len(line) >= SHORTEST}
        self._lines = set(self.unseen.values())
        if not self._lines:
            raise ValueError(f"Give a text of at least {SHORTEST} characters")
        spellings = sorted({s for line in self._lines for s in _spellings(line)}, key=len)[::-1]
        self._plain = [spelling.encode() for spelling in spellings]
        self._coloured = re.compile(
            b"|".join(_COLOUR.join(re.escape(c.encode()) for c in each) for each in spellings)
        )
        self.reach = len(self._plain[0]) + _COLOUR_ROOM  # the most bytes that a match can span

    def matches(self, data: bytes) -> list[tuple[int, int]]:
        if b"\x1b" not in data and not any(each in data for each in self._plain):
            return []
        matches = [*self._coloured.finditer(data)]
        for text in {re.sub(_COLOUR, b"", each[0]).decode() for each in matches if self.unseen}:
            self.unseen = {
                number: line
                for number, line in self.unseen.items()
                if not any(spelling in text for spelling in _spellings(line))
            }
        return [each.span() for each in matches]

    def stub(self, data: bytes) -> list[tuple[int, int]]:
        """The start of a text at the very end, as in a title or in output that still grows."""
        data = data.removesuffix("…".encode()).removesuffix(b"...")
        for line in self._lines:
            whole, opening = line.encode(), line[:_SHORTEST_STUB].encode()
            start = max(len(data) - len(whole), 0) - 1
            while (start := data.find(opening, start + 1)) >= 0:
                if whole.startswith(data[start:]):
                    return [(start, len(data))]
        return []


def _spellings(text: str) -> set[str]:
    in_json = (json.dumps(text, ensure_ascii=ascii_only)[1:-1] for ascii_only in (True, False))
    return {text, quote(text, safe=""), *in_json}


class _Piece(NamedTuple):
    """A value in an update."""

    holder: Any
    place: str | int
    stream: Hashable  # the same for pieces that a reader joins up; None if it stands alone
    is_base64: bool = False

    @property
    def data(self) -> bytes:
        value = self.holder[self.place]
        return decode_output(value) if self.is_base64 else str(value).encode()

    def put(self, data: bytes) -> None:
        self.holder[self.place] = (b64encode(data) if self.is_base64 else data).decode()


def _pieces(event: Event) -> Iterator[_Piece]:
    subject = key_of(event) or event.seq
    is_terminal = unwrap(event.update)[1]["sessionUpdate"].startswith("terminal_")

    def within(holder: Any, is_free: bool) -> Iterator[_Piece]:
        is_object = isinstance(holder, dict)
        is_media = is_object and holder.get("type") in ("image", "audio")
        for place, value in [*(holder.items() if is_object else enumerate(holder))]:
            if isinstance(value, dict | list):
                yield from within(value, is_free or place in _FREE_FORM)
            elif place in ("text", "data", "blob") and isinstance(value, str):
                is_base64 = place == "blob" or (is_terminal and place == "data" and not is_free)
                if not (is_media and place == "data"):
                    yield _Piece(holder, place, (subject, place, is_free), is_base64)
            elif is_free or place in _FREE_FORM:
                if type(value) in (str, int, float):
                    yield _Piece(holder, place, None)
            elif isinstance(value, str) and not _STRUCTURE.fullmatch(str(place)):
                yield _Piece(holder, place, None)

    return within(event.update, False)


class Redaction:
    """Give `scan` all of a session's entries, and then give them to `apply`."""

    def __init__(self, texts: Texts) -> None:
        self.found = 0  # occurrences
        self.unremovable = 0  # events that still have a text afterwards, in an ID or the like
        self.changed: list[list[int]] = []  # the first and last sequence number of each stretch
        self._texts = texts
        self._ends: dict[Hashable, tuple[int, bytes]] = {}  # each stream's length, and last bytes
        self._matches: defaultdict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        self._passed: defaultdict[Hashable, int] = defaultdict(int)  # bytes, in `apply`
        self._subjects: set[Hashable] = set()  # the entities that have a match

    def scan(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            before = self.found
            if isinstance(entry, Run):
                self._scan((key_of(entry), "text", False), "".join(entry.texts).encode())
            else:
                for piece in _pieces(entry):
                    self._scan(piece.stream, piece.data)
                self.found += sum(map(self._has_text, _free_names(entry.update)))
                self.unremovable += self.found == before and self._is_in_structure(entry)
            if self.found > before:
                self._subjects.add(key_of(entry) or entry.seq)

    def _scan(self, stream: Hashable, data: bytes) -> None:
        if stream is None:
            self.found += len(self._texts.matches(data))
            return
        length, end = self._ends.get(stream, (0, b""))
        window, done = end + data, 0
        for start, done in self._texts.matches(window):
            self._matches[stream].append((length - len(end) + start, length - len(end) + done))
            self.found += 1
        self._ends[stream] = (
            length + len(data),
            window[max(done, len(window) - self._texts.reach) :],
        )

    def _has_text(self, named: tuple[Json, str]) -> bool:
        return bool(self._texts.matches(named[1].encode()))

    def _is_in_structure(self, event: Event) -> bool:
        return bool(self._texts.matches(event.raw))

    def apply(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for stream_matches in self._matches.values():
            stream_matches.reverse()  # the next one last
        self.unremovable = 0
        for entry in entries:
            yield self._in_run(entry) if isinstance(entry, Run) else self._in_event(entry)

    def _in_run(self, run: Run) -> Run:
        if (stream := (key_of(run), "text", False)) not in self._matches:
            return run
        texts = [self._in_stream(stream, text.encode()).decode() for text in run.texts]
        for seq, (old, new) in enumerate(zip(run.texts, texts, strict=True), run.seq):
            if old != new:
                self._note(seq)
        return replace(run, texts=texts, _encoded=[])

    def _in_event(self, event: Event) -> Event:
        may_be_growing = (key_of(event) or event.seq) in self._subjects and not is_chunk(event)
        changed = False
        for piece in _pieces(event):
            old = piece.data
            if piece.stream is None:
                new = _without(old, self._texts.matches(old))
            else:
                new = self._in_stream(piece.stream, old)
            if may_be_growing or piece.place == "title":
                new = _without(new, self._texts.stub(new))
            if new != old:
                piece.put(new)
                changed = True
        for holder, name in [*filter(self._has_text, _free_names(event.update))]:
            new = _without(name.encode(), self._texts.matches(name.encode()))
            holder[new.decode()], changed = holder.pop(name), True
        if changed:
            self._note(event.seq)
            event = replace(event, raw=dumps(event.update))
        self.unremovable += self._is_in_structure(event)
        return event

    def _in_stream(self, stream: Hashable, data: bytes) -> bytes:
        if not (ahead := self._matches.get(stream)):
            return data
        start = self._passed[stream]
        end = self._passed[stream] = start + len(data)
        here = []
        while ahead and ahead[-1][0] < end:
            here.append((ahead[-1][0] - start, ahead[-1][1] - start))
            if ahead[-1][1] > end:
                break
            ahead.pop()
        return _without(data, here)

    def _note(self, seq: int) -> None:
        if self.changed and self.changed[-1][1] == seq - 1:
            self.changed[-1][1] = seq
        else:
            self.changed.append([seq, seq])


def _free_names(value: Any, is_free: bool = False) -> Iterator[tuple[Json, str]]:
    """The names of members, where those are somebody's text too."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _free_names(item, is_free or name in _FREE_FORM)
            if is_free:
                yield value, name
    elif isinstance(value, list):
        for item in value:
            yield from _free_names(item, is_free)


def _without(data: bytes, spans: Sequence[tuple[int, int]]) -> bytes:
    """A span that began in an earlier piece has its mark there."""
    parts, done = [], 0
    for start, end in spans:
        if start >= 0:
            parts += [data[done:start], REDACTED.encode()]
        done = end
    return b"".join([*parts, data[done:]])
