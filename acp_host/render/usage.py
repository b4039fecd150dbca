"""What was used and spent, in words. An estimate is marked with "~"."""

from collections.abc import Iterator
from typing import Final

from acp_host.codec import Json
from acp_host.conversation.usage import COUNTS
from acp_host.render.wording import money
from acp_host.store.queries.spending import Spending, models_of, spending_of
from acp_host.store.queries.transcript import TurnInfo

HEADINGS: Final = ("Sessions", "Turns", "Input", "Cached", "Output", "Cost")
ESTIMATES: Final = "~ marks an estimate, from list prices. Input includes the cached tokens."


def usage_phrases(turn: TurnInfo) -> Iterator[str]:
    spent = spending_of(turn)
    yield from token_phrases(spent)
    if turn.context_used is not None and turn.context_size:
        yield f"context {turn.context_used / turn.context_size:.0%} of {turn.context_size:,}"
    if spent.tokens:
        yield from filter(None, models_of(turn))
    if spent.cost or spent.estimated_cost:
        yield cost_phrase(spent)


def token_phrases(spent: Spending) -> Iterator[str]:
    tokens = spent.tokens
    if "input" in tokens:
        cached = f" ({tokens['cached']:,} cached)" if tokens.get("cached") else ""
        yield f"{tokens['input']:,} tokens in{cached}"
    if "output" in tokens:
        yield f"{tokens['output']:,} tokens out"
    if "total" in tokens and not ("input" in tokens and "output" in tokens):
        yield f"{tokens['total']:,} tokens"


def cost_phrase(spent: Spending, mark: str = " (estimated)") -> str:
    amounts = [money(amount, currency) for currency, amount in spent.cost.items()]
    amounts += (f"~{money(n, currency)}{mark}" for currency, n in spent.estimated_cost.items())
    return " + ".join(amounts + ["unknown"] * bool(spent.unpriced_turns or not amounts))


def columns(spent: Spending) -> list[str]:
    """A row of a table, under HEADINGS."""
    tokens = (spent.tokens.get(name) for name in ("input", "cached", "output"))
    counts = (len(spent.sessions), spent.turns, *tokens)
    return [*("unknown" if n is None else f"{n:,}" for n in counts), cost_phrase(spent, "")]


def as_json(spent: Spending) -> Json:
    return {
        "sessions": len(spent.sessions),
        "turns": spent.turns,
        "duration_ms": spent.duration_ms,
        **{f"{name}_tokens": spent.tokens.get(name) for name in COUNTS},
        "cost": spent.cost,
        "estimated_cost": spent.estimated_cost,
        "unpriced_turns": spent.unpriced_turns,
    }
