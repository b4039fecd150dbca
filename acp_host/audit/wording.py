"""How the viewer and the exports word stored text, times and usage."""

import re
from collections.abc import Iterator
from typing import Final

from sqlalchemy import Connection, bindparam, select

from acp_host.audit.transcript import TurnInfo
from acp_host.conversation.events import to_datetime
from acp_host.store.tables import turns

# Controls, and the characters that make text read in another order than it runs.
_UNSEEN: Final = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]"
)
_ENDINGS: Final = {
    None: "Ended",
    "end_turn": "Finished",
    "max_tokens": "Reached the token limit",
    "max_turn_requests": "Reached the request limit",
    "refusal": "Refused",
    "cancelled": "Cancelled",
    "error": "Failed",
}
_EARLIER_COST = (
    select(turns.c.total_cost, turns.c.currency)
    .where(turns.c.session == bindparam("session"), turns.c.turn < bindparam("turn"))
    .where(turns.c.total_cost.is_not(None))
    .order_by(turns.c.turn.desc())
    .limit(1)
)


def visible(text: str) -> str:
    r"""Text with its controls spelled out, as in `\x1b`, but for newline and tab."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def moment(at: int) -> str:
    return f"{to_datetime(at):%Y-%m-%d %H:%M:%S} UTC"


def duration(milliseconds: int) -> str:
    if milliseconds < 1000:
        return f"{milliseconds} ms"
    if milliseconds < 59_950:
        return f"{milliseconds / 1000:.1f} s"
    minutes, seconds = divmod(round(milliseconds / 1000), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def money(amount: float, currency: str | None) -> str:
    return f"{amount:,.{2 if abs(amount) >= 1 else 4}f} {currency or ''}".rstrip()


def ending(turn: TurnInfo) -> str:
    if turn.last_seq is None:
        return "Not ended yet"
    return _ENDINGS.get(turn.stop_reason, f"Stopped ({turn.stop_reason})")


def usage(conn: Connection, session: int, turn: TurnInfo) -> Iterator[str]:
    """What a turn used, in a few phrases."""
    if turn.input_tokens is not None:
        yield f"{turn.input_tokens:,} tokens in"
    if turn.output_tokens is not None:
        yield f"{turn.output_tokens:,} tokens out"
    if turn.context_used is not None and turn.context_size:
        yield f"context {turn.context_used / turn.context_size:.0%} of {turn.context_size:,}"
    if (cost := turn.total_cost) is not None:
        # Agents report a running total, which starts again when they do.
        earlier = conn.execute(_EARLIER_COST, {"session": session, "turn": turn.turn}).first()
        if earlier and earlier.currency == turn.currency and earlier.total_cost <= cost:
            cost -= earlier.total_cost
        yield money(cost, turn.currency)
