"""What a turn used and cost."""

from collections.abc import Iterator

from sqlalchemy import Connection, bindparam, select

from acp_host.render.wording import money
from acp_host.store.queries.transcript import TurnInfo
from acp_host.store.tables import turns

_EARLIER_COST = (
    select(turns.c.total_cost, turns.c.currency)
    .where(turns.c.session == bindparam("session"), turns.c.turn < bindparam("turn"))
    .where(turns.c.total_cost.is_not(None))
    .order_by(turns.c.turn.desc())
    .limit(1)
)


def usage_phrases(conn: Connection, session: int, turn: TurnInfo) -> Iterator[str]:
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
