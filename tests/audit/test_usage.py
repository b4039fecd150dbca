"""`acp-host usage`, against sums that are worked out here."""

import json

import pytest

from acp_host.conversation.events import Fact
from tests.support import logs
from tests.support.client import emit
from tests.support.databases import sql
from tests.support.logs import Log

SONNET, HAIKU = "claude-sonnet-4-5", "claude-haiku-4-5"
DAY = 86_400


def counts(given, output, cached=0):
    fresh = {"inputTokens": given - cached, "cachedReadTokens": cached}
    return fresh | {"outputTokens": output, "totalTokens": given + output}


def spending(db):
    """From Monday 2026-09-21: one agent reports its cost, one only tokens, and one nothing."""
    log = Log("priced", cwd="/a", owner="ann")
    log.add(Fact.SETTINGS, backend="@org/claude")
    for total, models in ((1.0, [SONNET]), (3.0, [SONNET, HAIKU])):
        log.prompt("go", actor="ann")
        log.add("usage_update", used=1, size=2, cost={"amount": total, "currency": "USD"})
        listed = [{"model": name, "token_count": counts(67_200, 50, 66_500)} for name in models]
        log.end(usage=counts(67_200, 50, 66_500), _meta={"quota": {"model_usage": listed}})
        log.wait(DAY)
    log.save(db)
    log = Log("estimated", cwd="/a/b")
    log.add(Fact.SETTINGS, backend="codex")
    log.wait(7 * DAY)
    log.prompt("go", actor="bob")
    log.add("token_usage", model=SONNET, usage=counts(1_000_000, 100_000))
    log.end()
    log.save(db)
    log = Log("silent", cwd="/c")
    log.prompt("go", actor="bob")
    log.end()
    log.save(db)


@pytest.fixture
def usage(db, cli):
    def usage(by, *options, zone="UTC"):
        done = cli("usage", "--by", by, "--json", "--db", db, *options, env={"TZ": zone})
        report = json.loads(done.stdout)
        figures = ("turns", "input_tokens", "cost", "estimated_cost")
        return {
            name: tuple(sum(row[f].values()) if "cost" in f else row[f] for f in figures)
            for name, row in [*((row[by], row) for row in report["rows"]), ("all", report["total"])]
        }

    return usage


def test_each_grouping_adds_up(db, usage, cli):
    spending(db)
    total = {"all": (4, 1_201_600, 3, 4.5)}
    priced, estimated, silent = (2, 201_600, 3, 0), (1, 1_000_000, 0, 4.5), (1, None, 0, 0)
    assert usage("agent") == {"codex": estimated, "@org/claude": priced, None: silent} | total
    assert usage("project") == {"/a/b": estimated, "/a": priced, "/c": silent} | total
    assert usage("user") == {"bob": (2, 1_000_000, 0, 4.5), "ann": priced} | total
    assert usage("week") == {"2026-09-21": (3, 201_600, 3, 0), "2026-09-28": estimated} | total
    assert [*usage("day")] == ["2026-09-21", "2026-09-22", "2026-09-28", "all"]
    assert [*usage("day", zone="XXX-11")] == ["2026-09-22", "2026-09-23", "2026-09-29", "all"]
    # Sonnet's list prices are three times Haiku's, and so is its share of the turn that had both.
    models = {SONNET: (3, 1_134_400, 1, 6.0), HAIKU: (1, 67_200, 0, 0.5), None: silent}
    assert usage("model") == models | total
    assert usage("user", "--model", HAIKU)["ann"] == models[HAIKU]
    for options, turns in {
        ("--agent", "Claude"): 2,
        ("--cwd", "/a"): 3,
        ("--actor", "bob", "--since", "2026-09-22"): 1,
        ("--until", "2026-09-21"): 2,
        ("--turn", "2"): 1,
    }.items():
        assert usage("day", *options)["all"][0] == turns
    *_, last, note = cli("usage", "--db", db).stdout.splitlines()
    assert last.endswith("3.00 USD + ~4.50 USD + unknown") and "estimate" in note
    assert "~4.50 USD (estimated)" in cli("show", "estimated", "--db", db).stdout
    query = "SELECT input_tokens, cached_tokens, output_tokens, model, cost FROM acp_usage"
    assert sql(db, f"{query} WHERE actor = 'ann' AND turn = 1") == [(67_200, 66_500, 50, SONNET, 1)]
    assert logs.problems(db) == []


def test_totals_survive_restarts_and_count_once_in_a_fork(db, spawn, usage, cli):
    session = spawn(db).new_session()
    for totals in ([3, 5], [0.5], [4]):
        client = spawn(db)
        client.load(session)
        for amount in totals:
            cost = emit("usage_update", used=1, size=2, cost={"amount": amount, "currency": "USD"})
            client.prompt(session, cost, ("usage", counts(10, 1) | {"model": "mine"}))
        client.kill()
    client = spawn(db)
    client.request("session/fork", client.setup_params(session))
    assert sql(db, "SELECT cost, total_cost FROM acp_usage ORDER BY turn") == [
        (3, 3), (2, 5), (0.5, 5.5), (4, 9.5),
    ]  # fmt: skip
    assert usage("model") == dict.fromkeys(("mine", "all"), (4, 40, 9.5, 0))
    assert "40 tokens in · 4 tokens out · 9.50 USD" in cli("show", session, "--db", db).stdout


def test_a_late_first_total_and_a_corrected_one_count_once(db, usage):
    log = Log("s")
    log.add(Fact.SETTINGS, backend="one")
    for totals in ([], [(0.63, "USD"), (0.62, "usd")]):
        log.prompt("go")
        log.add("token_usage", model=SONNET, usage=counts(100_000, 1000))
        for amount, currency in totals:
            log.add("usage_update", cost={"amount": amount, "currency": currency})
        log.end()
    log.save(db)
    assert usage("day")["all"] == (2, 200_000, 0.62, 0) and logs.problems(db) == []
