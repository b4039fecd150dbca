"""Where the time of a turn went."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappush, heappushpop, merge
from itertools import groupby
from typing import Final, NamedTuple

from acp_host.render.cards import tool_title
from acp_host.store import history
from acp_host.store.activity import Standing
from acp_host.store.database import Connection
from acp_host.store.queries.items import item_times
from acp_host.store.queries.transcript import Ask, TurnInfo, facts

# Where activities overlap, the time goes to the first: a tool that awaits approval is not running.
ACTIVITIES: Final = {
    "waiting": "Waiting for a person",
    "tool": "Tools",
    "writing": "Writing",
    "thinking": "Thinking",
    "silent": "No output",
}
CELLS: Final = 400  # the resolution of the bar
_ROWS: Final = 20
_ACTIVITY_OF: Final = {"tool_call": "tool", "agent_message": "writing", "agent_thought": "thinking"}


class Span(NamedTuple):
    seq: int
    start: int  # milliseconds into the turn
    end: int
    activity: str
    title: str = ""
    tool_call: tuple[str, str, str] | None = None  # to look the title up by, if the span is shown


@dataclass(frozen=True, slots=True)
class Timeline:
    length: int  # milliseconds
    totals: dict[str, int]  # by activity; they add up to `length`
    bar: list[tuple[str, int, int]]  # activity, first cell, cells
    rows: list[Span]  # the longest, in order
    omitted: int


class _Clock:
    """Gives each moment to one activity. Spans must come in the order of their starts."""

    def __init__(self, length: int) -> None:
        self.totals: Counter[str] = Counter()
        self.cells = ["silent"] * CELLS
        self._length = length
        self._now = 0
        self._busy_until = dict.fromkeys(ACTIVITIES, 0) | {"silent": length}

    def begin(self, span: Span) -> None:
        self.run_to(span.start)
        self._busy_until[span.activity] = max(self._busy_until[span.activity], span.end)

    def run_to(self, time: int) -> None:
        for activity, busy_until in self._busy_until.items():
            if (end := min(time, busy_until)) > self._now:
                first, last = (round(t * CELLS / self._length) for t in (self._now, end))
                self.cells[first:last] = [activity] * (last - first)
                self.totals[activity] += end - self._now
                self._now = end


def timeline(conn: Connection, tip: Standing, turn: TurnInfo) -> Timeline:
    """A turn that has not ended counts up to the session's last event."""
    length = 0 if turn.adopted else max(0, (turn.ended_at or tip.state.at) - turn.started_at)
    clock, count = _Clock(length), 0
    longest: list[tuple[int, Span]] = []
    for span in merge(_work(conn, tip, turn), _waits(conn, tip, turn)):
        start = min(max(span.start, 0), length)
        span = span._replace(start=start, end=min(max(span.end, start), length))
        clock.begin(span)
        count += 1
        (heappush if count <= _ROWS else heappushpop)(longest, (span.end - span.start, span))
    clock.run_to(length)
    bar, cell = [], 0
    for activity, cells in groupby(clock.cells):
        bar.append((activity, cell, width := len(list(cells))))
        cell += width
    totals = {name: clock.totals[name] for name in ACTIVITIES if clock.totals[name]}
    rows = sorted(_titled(conn, tip, span) for _, span in longest)
    return Timeline(length, totals, bar, rows, count - len(rows))


def _work(conn: Connection, tip: Standing, turn: TurnInfo) -> Iterator[Span]:
    for item in item_times(conn, tip.key, turn.first_seq, turn.last_seq or tip.state.head):
        if activity := _ACTIVITY_OF.get(item.key[1]):
            end = item.updated_at if item.finished else tip.died_at or tip.state.at
            times = item.at - turn.started_at, end - turn.started_at
            tool_call = item.key if activity == "tool" else None
            yield Span(item.seq, *times, activity, ACTIVITIES[activity], tool_call)


def _waits(conn: Connection, tip: Standing, turn: TurnInfo) -> Iterator[Span]:
    head = tip.state.head
    for ask in facts(conn, tip.key, head, turn.first_seq, turn.last_seq or head):
        if isinstance(ask, Ask):
            end = ask.answer.at if ask.answer else tip.died_at or tip.state.at
            times = ask.at - turn.started_at, end - turn.started_at
            yield Span(ask.seq, *times, "waiting", f"Asked: {ask.title}")


def _titled(conn: Connection, tip: Standing, span: Span) -> Span:
    if span.tool_call is None:
        return span
    call = history.stored_entity(conn, history.stored_row(conn, tip.key, span.tool_call))
    return span._replace(title=tool_title(call.update))
