"""What an auditor reads on the pages: filters, usage, and text as it was typed."""

import pytest

from acp_host.conversation.events import Fact
from acp_host.render import markdown
from tests.support.logs import START, Log, diff, output
from tests.viewer.samples import realistic
from tests.viewer.test_exports import exported

DAY = 86_400_000


@pytest.fixture
def team(db):
    for day, (owner, agent, cwd) in enumerate(
        [
            ("web-dev", "one", "/srv/web"),
            ("payments-dev", "two", "/srv/pay"),
            ("web-dev", "two", "/x"),
        ]
    ):
        log = Log(f"s{day}", title=f"day {day}", owner=owner, cwd=cwd, at=START + day * DAY)
        log.add(Fact.SETTINGS, backend=agent)
        log.prompt("alike", actor=owner)
        log.end(tokens=(1000, 10), cost=2.0**day)
        log.save(db)


def listed(page):
    return [href.partition("=")[2] for href in page.values("href", "a", **{"class": "name"})]


def test_the_list_filters_by_date_user_agent_directory_and_state(site, team):
    expected = {
        "since=2026-09-22": ["s2", "s1"],
        "since=2026-09-22&until=2026-09-22": ["s1"],
        "user=web-dev": ["s2", "s0"],
        "user=web-dev&agent=two": ["s2"],
        "cwd=/srv": ["s1", "s0"],
        "state=Idle": ["s2", "s1", "s0"],
    }
    assert {query: listed(site.get(f"?{query}")) for query in expected} == expected
    assert "No session matches" in site.get("?state=working").text
    assert "must be a date" in site.get("?since=soon", status=400).text
    assert "/srv/pay · payments-dev" in site.get("?q=alike").text


def test_each_figure_of_usage_leads_to_its_sessions(site, team):
    def behind(address, token="admin"):
        links = site.get(address, token).values("href", "a", tabindex="-1")
        return [listed(site.get(link, token)) for link in dict.fromkeys(links)]

    everything = ["s2", "s1", "s0"]
    assert behind("usage") == [["s2"], ["s1"], ["s0"], everything]
    assert behind("usage?by=user") == [["s2", "s0"], ["s1"], everything]
    assert behind("usage?by=agent") == [["s2", "s1"], ["s0"], everything]
    assert "7.00" in site.get("usage").text
    own = site.get("usage?by=user", "web-dev").text
    assert "5.00" in own and "payments-dev" not in own
    assert site.get("usage").values("height", "rect", **{"class": "writing"}) == [
        "0.25",
        "0.5",
        "1.0",
    ]


def test_a_prompt_is_shown_as_typed(site, db):
    typed = "pkg/__init__.py 2*3*4 C:\\a\\_b\n    code\n- old\n+ new\n1. a\n3. b\n7. c"
    log = Log("s")
    log.prompt(typed)
    log.save(db)
    assert typed in site.get("session?id=s").source
    assert typed in exported(markdown, db, "s")


def test_a_long_change_shows_both_sides_and_progress_its_last_state(site, db):
    log = Log("s")
    log.prompt("Go")
    old, new = ("".join(f"{side} {n} {'x' * 90}\n" for n in range(300)) for side in ("old", "new"))
    log.finish_tool(log.start_tool("Edit", "edit"), content=diff("/a", old, new))
    log.finish_tool(log.start_tool("Get"), content=output("10%\r\x1b[K55%\r\x1b[K100%\n"))
    log.save(db)
    text = site.get("session?id=s").text
    assert "+300" in text and "old 0 x" in text and "new 0 x" in text
    assert "100%" in text and "55%" not in text


def test_a_session_has_its_totals_and_both_times_of_a_question(site, db):
    log = realistic().save(db)
    page = site.get(f"session?id={log.id[:9]}")
    assert "40,145 tokens in, 956 tokens out" in page.text
    assert "by on-call at 14:16:04" in page.text and "14:15:23" in page.text
    beyond = site.get(f"session?id={log.id}&turn=99", status=404)
    assert f"session?id={log.id}" in str(beyond.values("href", "a"))


def test_an_auditor_learns_who_purged_a_session(site, db, cli):
    Log("gone", owner="web-dev").save(db)
    cli("purge", "gone", "--yes", "--db", db, env={"LOGNAME": "operator"})
    assert "purged by operator at" in site.get("session?id=gone", "auditor", status=410).text
    site.get("session?id=gone", "payments-dev", status=404)


def test_an_id_that_two_sessions_have_offers_a_choice(site, db):
    for name in "ab":
        log = Log(name, title=f"session {name}")
        log.prompt("Go")
        log.add("tool_call", toolCallId="call_1", title="Run")
        log.save(db)
    text = site.get("message?id=call_1", status=300).text
    assert "session a" in text and "session b" in text
