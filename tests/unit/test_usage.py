"""One meaning for every way of reporting tokens and cost."""

import pytest

from acp_host.conversation import prices, usage
from acp_host.conversation.events import Fact
from acp_host.conversation.state import State
from tests.support.logs import START, Log

ONE_REQUEST = {"total": 1115, "input": 1110, "cached": 1000, "cache_write": 100, "output": 5}
CACHE = {"cachedReadTokens": 1000, "cachedWriteTokens": 100, "totalTokens": 1115}


@pytest.mark.parametrize(
    "report",
    [
        {**CACHE, "inputTokens": 10, "outputTokens": 5},
        {**CACHE, "inputTokens": 1110, "outputTokens": 5, "thoughtTokens": 2},
        {**CACHE, "inputTokens": 10, "outputTokens": 3, "thoughtTokens": 2},
        {**CACHE, "inputTokens": 10, "outputTokens": 5, "totalTokens": None},
    ],
)
def test_input_includes_the_cache_and_output_the_thoughts(report):
    assert usage.tokens_in(report) == ONE_REQUEST


def test_what_is_not_reported_stays_unknown():
    assert usage.tokens_in({"totalTokens": 9, "inputTokens": "x", "outputTokens": -1}) == {
        "total": 9
    }


def spent(*steps):
    """What each turn spent. A step is a turn's updates, or whether a reopening is `fresh`."""
    log, state, turns = Log("s"), State(), []
    for step in steps:
        if isinstance(step, bool):
            log.add(Fact.REOPENED, fresh=step)
            continue
        log.prompt("go")
        for kind, fields in step:
            log.add(kind, **fields)
        log.end()
        for event in log.events[state.head :]:
            state.apply(event)
        turns.append(state.spent)
    return turns


def total(amount, currency="USD"):
    return [("usage_update", {"cost": {"amount": amount, "currency": currency}})]


@pytest.mark.parametrize(
    ("steps", "costs"),
    [
        ([total(3), total(5), False, total(0.5), False, total(4)], [3, 2, 0.5, 4]),
        ([total(3), False, total(5), False, total(9)], [3, 2, 4]),
        ([total(3), True, total(5)], [3, 5]),
        ([total(3), total(0), False, total(5)], [3, None, 2]),
        ([total(3), total(1), False, total(4)], [3, 1, 3]),
        ([total(3), [], total(5) + total(6), total(7, "EUR")], [3, None, 3, 7]),
    ],
)
def test_a_turn_costs_the_rise_of_a_total_that_may_begin_anew(steps, costs):
    assert [turn.get("cost") for turn in spent(*steps)] == costs


def counts(given, output):
    return {"totalTokens": given + output, "inputTokens": given, "outputTokens": output}


def test_counts_add_up_and_running_totals_count_their_rise():
    def so_far(**models):
        listed = [{"model": name, "usage": counts(n, 1)} for name, n in models.items()]
        whole = counts(sum(models.values()), len(models)) | {"models": listed}
        return "usage_update", {"cumulativeUsage": whole}

    call = "token_usage", {"usage": counts(10, 1), "model": "a"}
    turns = spent([call, call, so_far(a=20)], [so_far(a=50, b=7)], False, [so_far(a=4)])
    inputs = [{name: n["input"] for name, n in usage.by_model(turn).items()} for turn in turns]
    assert inputs == [{"a": 20}, {"a": 30, "b": 7}, {"a": 4}]


@pytest.mark.parametrize("name", ["claude-sonnet-4-5", "anthropic/claude-sonnet-4-5[1m]"])
def test_an_estimate_takes_the_cache_and_the_price_of_short_requests(name):
    tokens = {
        "input": 3_000_000,
        "cached": 1_000_000,
        "cache_write": 1_000_000,
        "output": 1_000_000,
    }
    assert prices.estimate(name, tokens, START) == pytest.approx(3 + 0.3 + 3.75 + 15)
    assert prices.estimate("home-made", tokens, START) is None
    assert prices.estimate(name, {"total": 9}, START) is None
