"""The Markdown and HTML exports, and the walk that they share."""

import re
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from acp_host.conversation.events import Fact
from acp_host.render import markdown
from acp_host.store.errors import UnknownSessionError
from acp_host.store.opening import open_database
from acp_host.store.queries.transcript import Ask, TurnEnd, TurnStart, walk
from acp_host.store.sessions import load_tip
from acp_host.viewer import export
from tests.support.logs import Log
from tests.support.needs import ROOT
from tests.viewer.conftest import Html
from tests.viewer.samples import full_of_markup, long, realistic

TRUSTING_RENDERER = MarkdownIt("commonmark").enable("table")
HARMLESS_TAGS = {
    *("h1", "h2", "h3", "h4", "h5", "h6", "p", "ul", "ol", "li", "em", "strong", "code", "pre"),
    *("blockquote", "br", "hr", "table", "thead", "tbody", "tr", "th", "td"),
}


def exported(module, db, session_id):
    with open_database(db) as database, database.read() as conn:
        return "".join(module.render(database, conn, session_id))


def test_markdown_tells_the_whole_session(db):
    text = exported(markdown, db, realistic().save(db).id)
    assert text.startswith("# Fix rounding in partial refunds\n")
    for passage in (
        "## Turn 1\n\nStarted by payments-dev at 2026-09-21 14:13:20 UTC.\n",
        "- [x] Find where a refund is split\n- [ ] Keep the remainder (in progress)\n",
        "\n+    share, left = divmod(cents, parts)\n",
        "- command: `pytest tests/billing`\n",
        "### Permission: Connect to production?\n\nAsked at 2026-09-21 14:15:23 UTC. "
        "**Rejected once** by on-call at 2026-09-21 14:16:04 UTC after 41.0 s\n",
        "- Cost: 0.1348 USD\n",
        "> See [the refund policy](https://example.com/refunds).\n",
        "**Finished** after 49.0 s · 21,905 tokens in",
    ):
        assert passage in text


def test_stored_text_adds_no_markup_to_markdown(sqlite_db):
    text = exported(markdown, sqlite_db, full_of_markup().save(sqlite_db).id)
    page = Html(TRUSTING_RENDERER.render(text))
    assert {tag for tag, _ in page.elements} <= HARMLESS_TAGS
    assert [tag for tag, _ in page.elements].count("h2") == 1
    assert '<script>document.title="ran"</script>' in page.text
    assert not set(text) & set("\x1b\x07\u202e")


PIECES = ["\n", "\r", "\t", "    ", "`", "```", "|", "\n|-|-|\n", "> ", "- ", "\\", "x", "## ", "!"]
PIECES += ["<b>", "<b", ">", "[x]", "(y)", "[x]: y", "![x](y)", "<!--", "\n---\n"]


def test_no_message_escapes_its_place_in_markdown(sqlite_db):
    texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
    saved = []

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.lists(texts, min_size=2, max_size=6))
    def check(messages):
        saved.append(log := Log(f"s{len(saved)}"))
        log.prompt("go")
        for message in messages:
            log.say(message)
            log.start_tool(message, rawInput={message: message})
        source = exported(markdown, sqlite_db, log.save(sqlite_db).id)
        tags = {tag for tag, _ in Html(TRUSTING_RENDERER.render(source)).elements}
        assert tags <= HARMLESS_TAGS
        tokens = TRUSTING_RENDERER.parse(source)
        own = [t.tag for t in tokens if t.type == "heading_open" and t.level == 0]
        assert own == ["h1", "h2", *["h3"] * (1 + 2 * len(messages))]

    check()


def test_the_documented_commands_write_these_exports(cli, sqlite_db, tmp_path):
    realistic("ID").save(sqlite_db)
    manual = (ROOT / "docs" / "viewer.md").read_text("utf-8")
    for command in re.findall(r"^acp-host (export .*)", manual, re.MULTILINE):
        cli(*command.split(), "--db", sqlite_db, cwd=tmp_path)
    assert (tmp_path / "session.html").read_text("utf-8") == exported(export, sqlite_db, "ID")
    assert (tmp_path / "session.md").read_text("utf-8") == exported(markdown, sqlite_db, "ID")


def test_a_stated_format_outranks_the_name_of_the_file(cli, sqlite_db, tmp_path):
    realistic("ID").save(sqlite_db)
    cli("export", "ID", "--format", "markdown", "-o", "a.html", "--db", sqlite_db, cwd=tmp_path)
    assert (tmp_path / "a.html").read_text("utf-8") == exported(markdown, sqlite_db, "ID")


def test_html_has_everything_and_links_only_to_itself(db):
    page = Html(exported(export, db, long("s", 120).save(db).id))
    assert len(page.values("id", "article")) == 240
    assert {address[1:] for address in page.values("href", "a")} <= set(page.values("id"))
    assert "script" not in {tag for tag, _ in page.elements}


@pytest.mark.parametrize("module", [markdown, export])
def test_an_unknown_session_fails_before_any_output(module, sqlite_db):
    with open_database(sqlite_db) as database, database.read() as conn:
        pieces = module.render(database, conn, "missing")
        with pytest.raises(UnknownSessionError):
            next(pieces)


@pytest.mark.parametrize("module", [markdown, export])
def test_memory_does_not_grow_with_the_session(module, sqlite_db):
    peaks = []
    for turns in (1, 51, 105):  # the first warms the caches
        log = long(f"s{turns}", turns, 40).save(sqlite_db)
        with open_database(sqlite_db) as database, database.read() as conn:
            tracemalloc.start()
            for _ in module.render(database, conn, log.id):
                pass
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_the_walk_shows_a_session_as_it_stood(db):
    log = realistic().save(db)
    answered = next(event.seq for event in log.events if event.kind == "_host/answered")
    with open_database(db) as database, database.read() as conn:
        key = load_tip(conn, log.id).key
        *before, ask = walk(conn, key, answered - 1)
        assert (ask.title, ask.outcome) == ("Run pytest tests/billing?", None)
        assert before[0].info.ended_at is None and before[-1].status == "pending"
        *_, ask = walk(conn, key, answered)
        assert (ask.outcome, ask.decided_by) == ("allow_once", "payments-dev")

        second = list(walk(conn, key, len(log.events), first_turn=2, last_turn=2))
        assert (type(second[0]), type(second[-1])) == (TurnStart, TurnEnd)
        assert [item.outcome for item in second if isinstance(item, Ask)] == ["reject_once"]
        assert list(walk(conn, key, len(log.events), first_turn=3)) == []


def test_a_dropped_prompt_is_shown_with_its_text(sqlite_db):
    log = Log("s")
    prompt = [{"type": "text", "text": "Never mind the tests"}]
    log.add(Fact.HELD, "ann", promptId="p", prompt=prompt, host="0" * 24)
    log.add(Fact.DROPPED, "bob", promptId="p", reason="cancelled")
    log.save(sqlite_db)
    for args in (["show"], ["export", "--format", "markdown"], ["export", "--format", "html"]):
        command = [sys.executable, "-m", "acp_host", *args, "s", "--db", str(sqlite_db)]
        text = subprocess.check_output(command, text=True)
        assert "Never mind the tests" in text.partition("Prompt dropped (cancelled)")[2]
