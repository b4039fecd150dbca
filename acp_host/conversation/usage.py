"""What each turn used and cost, with one meaning whichever way an agent reports it.

Input includes the cached tokens, and output includes thoughts. A count that nobody reported is
missing, not zero. Agents report cost, and may report tokens, as running totals: a turn's share is
the rise. Nothing is changed in place, as in the rest of a session's state.
"""

from collections.abc import Iterable
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation.events import member, objects, typed

# On figures that follow from those in the log, and so add nothing to them.
DERIVED_META: Final = "acp_host/derived"
MODEL_META: Final = "acp_host/model"  # in the `_meta` of a turn's usage
_FIELDS: Final = {
    "total": "totalTokens",
    "input": "inputTokens",
    "cached": "cachedReadTokens",
    "cache_write": "cachedWriteTokens",
    "output": "outputTokens",
}
COUNTS: Final = tuple(_FIELDS)
_LARGEST: Final = 2**40  # so that sums fit a column
_MOST_MODELS: Final = 32
_CORRECTED: Final = 0.9  # a total that falls only to this part of itself has not begun anew

Tokens = dict[str, int]  # by the names in COUNTS
ByModel = dict[str, Tokens]  # "" for a model that is not named


def tokens_in(report: Any) -> Tokens:
    def count(*names: str) -> int | None:
        found = (typed(report, name, int) for name in names)
        return next((n for n in found if n is not None and 0 <= n < _LARGEST), None)

    total, given, output = count("totalTokens"), count("inputTokens"), count("outputTokens")
    cached = count("cachedReadTokens", "cachedInputTokens")
    written = count("cachedWriteTokens", "cacheWriteInputTokens")
    cache, thought = (cached or 0) + (written or 0), count("thoughtTokens") or 0
    if total is None or output is None:
        if given is not None and given < cache:
            given += cache
    else:
        # Some leave the cache out of the input, and some thoughts out of the output.
        if given is not None and total == given + cache + output + thought:
            output += thought
        given = max(total - output, given or 0)
    if given is not None and output is not None:
        total = given + output
    counts = zip(COUNTS, (total, given, cached, written, output), strict=True)
    return {name: number for name, number in counts if number is not None}


def as_update(report: Any) -> Json | None:
    """A turn's report as a `token_usage`, whose input includes the cached tokens."""
    if "total" not in (tokens := tokens_in(report)):
        return None
    counts = {_FIELDS[name]: number for name, number in tokens.items()}
    model = typed(member(report, "_meta"), MODEL_META, str)
    return {"sessionUpdate": "token_usage", "usage": counts} | ({"model": model} if model else {})


def as_report(spent: Json) -> Json:
    """The sum of a turn's `token_usage`s, for the clients that look only at its end."""
    counts = {_FIELDS[name]: number for name, number in summed(by_model(spent).values()).items()}
    return counts | {"_meta": {DERIVED_META: True}}


def summed(each: Iterable[Tokens]) -> Tokens:
    result: Tokens = {}
    for tokens in each:
        result |= {name: result.get(name, 0) + number for name, number in tokens.items()}
    return result


def by_model(spent: Json) -> ByModel:
    """A turn's tokens. Its own reports are more exact than the rise of a running total."""
    found: ByModel = spent.get("counted") or spent.get("risen") or {}
    return _added({}, ((name or spent.get("model", ""), each) for name, each in found.items()))


def with_count(spent: Json, update: Json) -> Json:
    """What a turn has spent after a `token_usage`, or after the `state_update` that ends it."""
    usage = update.get("usage")
    if member(usage, "_meta", DERIVED_META):
        return spent
    model = typed(update, "model", str) or typed(member(usage, "_meta"), MODEL_META, str) or ""
    # The adapters' list has subagents and compaction too, which their `usage` leaves out.
    listed = _listed(member(update, "_meta", "quota", "model_usage"), "token_count")
    if not (new := listed or _added({}, [(model, tokens_in(usage))])):
        return spent
    earlier = spent.get("counted", {}) if update["sessionUpdate"] == "token_usage" else {}
    return spent | {"counted": _added(earlier, new.items())}


def with_totals(spent: Json, meter: Json, update: Json) -> tuple[Json, Json]:
    """What a turn has spent after a `usage_update`, and the `meter`: the last running totals."""
    spent, after, fell = dict(spent), dict(meter), False
    cost = None if member(update, "cost", "_meta", DERIVED_META) else update.get("cost")
    amount, currency = member(cost, "amount"), typed(cost, "currency", str)
    currency = currency and currency.upper()
    # An agent that is crashing may report zero, and then go on from its earlier total.
    if type(amount) in (int, float) and 0 <= amount < _LARGEST and (amount or "reopened" in meter):
        if meter.get("currency", currency) != currency:
            after |= {"cost": 0, "sum": 0}
            spent.pop("cost", None)
        fell = amount < after.get("cost", 0) * (1 if "reopened" in meter else _CORRECTED)
        rise = amount - (0 if fell else after.get("cost", 0))
        spent |= {"cost": round(spent.get("cost", 0) + rise, 9), "currency": currency}
        after |= {"cost": amount, "currency": currency, "sum": round(after.get("sum", 0) + rise, 9)}
        after.pop("reopened", None)
    report = update.get("cumulativeUsage")
    if whole := tokens_in(report):
        now, before = _listed(member(report, "models"), "usage"), meter.get("tokens", {})
        now = _added(now, [("", _less(whole, summed(now.values())))])
        if whole.get("total", 0) < summed(before.values()).get("total", 0):
            before, fell = {}, True
        rises = ((name, _less(each, before.get(name, {}))) for name, each in now.items())
        spent["risen"], after["tokens"] = _added(spent.get("risen", {}), rises), now
        after.pop("reopened", None)
    if fell and "reopened" in meter:
        after["restarts"] = True
    return spent, after


def reopened(meter: Json, fresh: bool) -> Json:
    """An agent whose totals once fell when it reopened the session is taken to do so always."""
    if fresh or "restarts" in meter:
        return {name: value for name, value in meter.items() if name not in ("cost", "tokens")}
    return meter | {"reopened": True}


def _listed(rows: Any, field: str) -> ByModel:
    named = ((typed(row, "model", str) or "", tokens_in(row.get(field))) for row in objects(rows))
    return _added({}, named)


def _added(earlier: ByModel, more: Iterable[tuple[str, Tokens]]) -> ByModel:
    result = dict(earlier)
    for name, tokens in more:
        if any(tokens.values()):
            name = name[:200] if name[:200] in result or len(result) < _MOST_MODELS else ""
            result[name] = summed([result.get(name, {}), tokens])
    return result


def _less(tokens: Tokens, earlier: Tokens) -> Tokens:
    return {name: max(number - earlier.get(name, 0), 0) for name, number in tokens.items()}
