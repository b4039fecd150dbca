"""What a turn used and cost."""

from collections.abc import Iterator

from acp_host.render.wording import money
from acp_host.store.database import Connection
from acp_host.store.queries.transcript import TurnInfo, turn_cost


def usage_phrases(conn: Connection, session: int, turn: TurnInfo) -> Iterator[str]:
    if turn.input_tokens is not None:
        yield f"{turn.input_tokens:,} tokens in"
    if turn.output_tokens is not None:
        yield f"{turn.output_tokens:,} tokens out"
    if turn.context_used is not None and turn.context_size:
        yield f"context {turn.context_used / turn.context_size:.0%} of {turn.context_size:,}"
    if (cost := turn_cost(conn, session, turn)) is not None:
        yield money(cost, turn.currency)
