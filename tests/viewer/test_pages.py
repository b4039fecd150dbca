"""What the pages say, over plain HTTP, on both databases."""

import re

import pytest
from sqlalchemy import select

from acp_host.conversation.asks import ELICITATION
from acp_host.conversation.events import Fact
from acp_host.store.opening import open_database
from acp_host.store.tables import permissions
from acp_host.viewer.rendering import link
from acp_host.viewer.window import LIVE_PAGE, PAGE
from tests.support import updates
from tests.support.logs import START, Log, output
from tests.viewer.samples import long, realistic


def chunk(text, message_id="live"):
    return updates.chunk(text, message_id)


def item_ids(page):
    return [each for each in page.values("id") if re.fullmatch(r"(e|turn-|end-)\d+", each)]


def pages_from(site, address, direction):
    while address:
        yield (page := site.get(address))
        address = next(iter(page.values("href", rel=direction)), None)


def test_a_transcript_says_what_was_done_and_who_allowed_it(site, db):
    realistic("s").save(db)
    page = site.get("session?id=s")
    for phrase in (
        "Turn 1 payments-dev · 2026-09-21 14:13:20 UTC",
        "1 of 3 done: Keep the remainder",
        "Modify/srv/shop/billing/refunds.py",
        "3+ return [share + (i < left) for i in range(parts)]",
        "48 passed in 7.94s",
        "Run pytest tests/billing? Allowed once by payments-dev at 14:13:33 6.4 s",
        "Connect to production? Rejected once by on-call at 14:16:04 41.0 s",
        "psql prod -f short.sql",
    ):
        assert phrase in page.text
    assert "<strong>33.34, 33.33, 33.33</strong>" in page.source
    with open_database(db) as database, database.read() as conn:
        deciders = conn.scalars(select(permissions.c.decided_by).order_by(permissions.c.seq)).all()
    assert re.findall(r"once by (\S+)", page.text) == deciders


def test_the_timeline_gives_each_moment_to_one_activity(site, db):
    realistic("s").save(db)
    text = site.get("session?id=s").text
    assert (
        "Finished 26.8 s 18,240 tokens in · 612 tokens out · context 9% of 200,000 · 0.0639 USD "
        "Waiting for a person 6.4 s Tools 8.5 s Writing 3.6 s Thinking 3.1 s No output 5.2 s"
    ) in text
    assert "0.0709 USD" in text  # the second turn's share of 0.1348


def test_parallel_tools_count_once_and_an_unended_turn_is_shown(site, db):
    log = Log("s")
    log.prompt("go")
    first, second = log.start_tool("first"), log.start_tool("second")
    log.finish_tool(first, 2)
    log.finish_tool(second, 1)
    log.wait(4)
    log.start_tool("never finished")
    log.wait(10)
    log.ask("May I?")
    log.save(db)
    text = site.get("session?id=s").text
    assert "Not ended yet 17.0 s to its last event Tools 13.0 s No output 4.0 s" in text
    assert "May I? Waiting for an answer" in text


def test_plans_questions_and_cancels_appear_where_they_happened(site, db):
    log = Log("s")
    log.prompt("one")
    log.plan(pending=["paint"])
    log.end()
    log.prompt("two")
    log.plan(completed=["paint"])
    log.add(Fact.ASKED, askId="q", method=ELICITATION, params={"message": "Which colour?"})
    log.add(Fact.ANSWERED, "web-dev", askId="q", result={"action": "accept", "content": {"c": 7}})
    log.add(Fact.CANCELLED, "on-call")
    log.end("error", error={"message": "The disk is full"})
    log.save(db)
    expected = '0 of 1 done.*Turn 2.*1 of 1 done.*Which colour. Answered by web-dev.*"c": 7'
    expected += ".*Cancelled by on-call.*Failed.*The disk is full"
    assert re.search(expected, site.get("session?id=s").text)


@pytest.mark.parametrize(("turns", "answers"), [(130, 1), (2, 170), (7, 49)])
def test_paging_either_way_shows_every_item_once(site, db, turns, answers):
    long("s", turns, answers).save(db)
    forwards = [item_ids(page) for page in pages_from(site, "session?id=s&after=0", "next")]
    backwards = [item_ids(page) for page in pages_from(site, "session?id=s", "prev")]
    everything = [each for page in forwards for each in page]
    assert len(everything) == len(set(everything)) == turns * (answers + 3)
    assert [each for page in reversed(backwards) for each in page] == everything
    assert len(forwards) > 2
    assert not any(page[-1].startswith("turn-") for page in forwards + backwards)


def test_questions_and_plans_fill_a_page_too(site, db):
    log = Log("s")
    log.prompt("go")
    for _ in range(PAGE):
        log.answer(log.ask("Again?"), "allow", "web-dev")
        log.plan(pending=["again"])
    log.save(db)
    sizes = [len(page.values("id", "article")) for page in pages_from(site, "session?id=s", "prev")]
    assert sizes == [PAGE, PAGE, 1]


def test_any_place_in_30000_messages_is_one_small_page(site, db):
    long("s", 3000, 9).save(db)
    linked = site.get("message?id=m1500.4", status=303).headers["location"]
    for address, expected in [
        ("session?id=s", "answer 3000.8"),
        ("session?id=s&turn=7", "question 7 "),
        (linked, "answer 1500.4"),
    ]:
        page = site.get(address)
        assert expected in page.text
        assert len(page.values("id", "article")) == PAGE
        assert page.values("data-target")[0] in page.values("id")


def test_long_text_is_shortened_with_a_link_to_all_of_it(site, db):
    log = Log("s")
    log.prompt("go")
    log.finish_tool(log.start_tool("cat"), content=output("line\n" * 100_000 + "last line"))
    log.save(db)
    page = site.get("session?id=s")
    assert len(page.source) < 50_000
    (whole,) = (address for address in page.values("href") if "only=" in address)
    assert "last line" in site.get(whole).text


def test_text_that_markdown_would_drop_is_still_there(site, db):
    log = realistic("s")
    log.say(">" * 100 + " deeply quoted")
    log.say("| a |\n|---|\n| b | surplus |")
    log.say("```sh aside\nls\n```")
    log.say("It is 2*3*4, in __init__.py")
    log.say("Plain words, on\ntwo lines.")
    log.save(db)
    page = site.get("session?id=s")
    assert all(words in page.text for words in ("deeply quoted", "surplus", "aside", "2*3*4"))
    assert page.text.count("Plain words") == 1


def test_the_list_pages_filters_and_searches(site, db):
    for number in range(55):
        log = Log(f"s{number}", title=f"Job {number}", cwd=f"/p{number % 2}", at=START + number)
        log.prompt(f"call foo.bar() 数据库迁移 number{number}")
        log.save(db)
    listed = [page.values("href", **{"class": "name"}) for page in pages_from(site, "./", "next")]
    assert [*listed[0], *listed[1]] == [f"./session?id=s{n}" for n in reversed(range(55))]
    assert len(site.get("?cwd=/p1").values("href", **{"class": "name"})) == 27
    assert "<mark>number7</mark>" in site.get("?q=number7").source
    for words in ("foo.bar()", "数据库"):
        first = site.get(link("", q=words))
        (more,) = (address for address in first.values("href") if "limit=" in address)
        assert (first.source.count('"hit"'), site.get(more).source.count('"hit"')) == (50, 55)
    assert "Nothing matches" in site.get(link("", q="%_\0\"'")).text


def test_bad_addresses_get_a_reason(site, db):
    realistic("s").save(db)
    assert "“at” must be a whole number" in site.get("session?id=s&at=-1", status=400).text
    assert "no turn 3" in site.get("session?id=s&turn=3", status=404).text
    assert "cursor" in site.get("?cursor=x", status=400).text
    assert "1,000 characters" in site.get(f"?q={'x' * 1001}", status=400).text
    for address in ("session", "session?id=%00%ff", "message", "message?id=%00"):
        site.get(address, status=404)
    for name in ("at", "after", "until", "only"):
        for number in (0, 2**64):
            site.get(f"session?id=s&{name}={number}")


def test_updates_of_the_wrong_shape_are_still_shown(site, db):
    log = Log("s")
    log.prompt("go")
    for number, odd in enumerate([None, 7, "text", [7], [{}], {"a": None}, [{"type": "diff"}]]):
        names = "title kind status content locations rawInput rawOutput output exitStatus summary"
        fields = dict.fromkeys([*names.split(), "_meta", "cost", "used", "size"], odd)
        log.add("tool_call_update", toolCallId=f"t{number}", **fields)
        log.add("terminal_update", terminalId=f"t{number}", **fields)
        log.add("compaction_update", compactionId=f"t{number}", **fields)
        log.add("agent_message", messageId=f"t{number}", **fields)
        log.add("plan_update", plan={"planId": "p", "entries": odd, "content": odd})
        log.add("usage_update", **fields)
        log.answer(log.ask(odd, options=odd, subject=odd), "allow", None)
    log.save(db)
    assert len(site.get("session?id=s").values("id", "article")) == 1 + 7 * 6


def test_a_stream_sends_only_what_changed_and_resumes(site, db):
    realistic("s").save(db)
    page = site.get("session?id=s")
    head = site.call("append", "s", chunk("one"))
    with site.watch(page) as updates:
        assert item_ids(next(updates)) == [f"e{head}"]
        site.call("append", "s", chunk(" **two**"))
        assert "one <strong>two</strong>" in (update := next(updates)).source
        assert update.values("id") == [f"e{head}"]
    site.call("append", "s", chunk("three", "another"))
    with site.watch(page, headers={"Last-Event-ID": str(head + 1)}) as updates:
        assert item_ids(next(updates)) == [f"e{head + 2}"]


def test_a_watched_page_stops_growing(site, db):
    Log("s").save(db)
    page = site.get("session?id=s")
    site.call("append", "s", *(chunk("x", f"m{n}") for n in range(LIVE_PAGE + 5)))
    with site.watch(page) as updates:
        update = next(updates)
    assert len(item_ids(update)) == LIVE_PAGE
    assert len(item_ids(site.get(update.values("href", rel="next")[0]))) == 5
