"""Adding up what turns used and cost."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from acp_host.conversation import prices
from acp_host.conversation.usage import COUNTS, ByModel, Tokens, summed
from acp_host.store.damage import stored_json

Money = dict[str, float]  # by currency


@dataclass(slots=True)
class Spending:
    turns: int = 0
    duration_ms: int = 0
    tokens: Tokens = field(default_factory=dict)
    cost: Money = field(default_factory=dict)  # as agents reported it
    estimated_cost: Money = field(default_factory=dict)  # of the other turns
    unpriced_turns: int = 0  # with neither
    sessions: set[int] = field(default_factory=set)

    def add(self, other: Spending) -> None:
        self.turns += other.turns
        self.duration_ms += other.duration_ms
        self.tokens = summed([self.tokens, other.tokens])
        for mine, theirs in ((self.cost, other.cost), (self.estimated_cost, other.estimated_cost)):
            mine |= {name: round(mine.get(name, 0) + n, 9) for name, n in theirs.items()}
        self.unpriced_turns += other.unpriced_turns
        self.sessions |= other.sessions


def models_of(row: Any, turns: int = 1) -> ByModel:
    """The tokens in a row of `turns`, or in the sum of some that have the same `models`."""
    if row.models:
        return {name: summed([each] * turns) for name, each in stored_json(row.models).items()}
    counts = {name: getattr(row, f"{name}_tokens") for name in COUNTS}
    return {row.model or "": {name: int(n) for name, n in counts.items() if n is not None}}


def spending_of(row: Any, turns: int = 1) -> Spending:
    models = models_of(row, turns)
    found = Spending(turns, tokens=summed(models.values()))
    if row.cost is not None:
        found.cost = {row.currency or "": round(row.cost, 9)}
    elif row.total_cost is None:  # or else the agent's next total includes this turn
        estimates = [prices.estimate(*each, row.started_at) for each in models.items()]
        if known := [each for each in estimates if each is not None]:
            found.estimated_cost = {prices.CURRENCY: round(sum(known), 9)}
        found.unpriced_turns = turns * (None in estimates)
    return found


def by_model(row: Any, whole: Spending) -> Iterator[tuple[str, Spending]]:
    """An agent reports one cost for all of a turn's models, so each one's share is an estimate."""
    models = models_of(row, whole.turns)
    if len(models) == 1:
        yield row.model or "", whole
        return
    weights = {name: prices.estimate(name, n, row.started_at) or 0.0 for name, n in models.items()}
    if whole.cost and not all(weights.values()):
        weights = {name: tokens.get("total", 1) for name, tokens in models.items()}
    for name, tokens in models.items():
        share = weights[name] / (sum(weights.values()) or 1)
        money = (whole.cost or whole.estimated_cost) if share else {}
        part = Spending(whole.turns, whole.duration_ms, tokens, sessions=whole.sessions)
        part.estimated_cost = {currency: n * share for currency, n in money.items()}
        part.unpriced_turns = whole.unpriced_turns * (not share)
        yield name, part
