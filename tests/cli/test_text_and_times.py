import io
import json
import time
import unicodedata
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from acp_host.cli.page import PROSE, Page, Screen
from acp_host.cli.render import Renderer
from acp_host.cli.terminal import progress, safe_json, safe_line
from acp_host.cli.times import parse_time
from acp_host.codec import dumps
from acp_host.render.wording import visible
from tests.support.waiting import eventually

NOW = datetime(2027, 1, 2, 12, tzinfo=UTC)
REORDERING = {"LRE", "RLE", "PDF", "LRO", "RLO", "LRI", "RLI", "FSI", "PDI"}
quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def acts_on_a_terminal(character):
    is_control = unicodedata.category(character) in ("Cc", "Zl", "Zp")
    return is_control or unicodedata.bidirectional(character) in REORDERING


def test_no_control_character_survives():
    everything = "".join(map(chr, range(0xD800)))
    assert set(filter(acts_on_a_terminal, visible(everything))) == {"\n", "\t"}
    assert not any(map(acts_on_a_terminal, safe_line(everything)))
    encoded = safe_json(dumps(everything)).decode()
    assert not any(map(acts_on_a_terminal, encoded))
    assert json.loads(encoded) == everything


def test_ordinary_text_is_left_alone():
    text = "[bold]日本語[/] עברית 👩‍💻\n\tdone"
    assert visible(text) == text
    assert visible("a\r\nb\x1b[2J") == "a\nb\\x1b[2J"


@pytest.fixture
def in_tokyo(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2027-01-02", "2027-01-01T15:00"),
        (" 2027/1/2 ", "2027-01-01T15:00"),
        ("20270102", "2027-01-01T15:00"),
        ("2 JAN 2027", "2027-01-01T15:00"),
        ("January 2, 2027 3:04 pm", "2027-01-02T06:04"),
        ("25.12.2026", "2026-12-24T15:00"),
        ("12/25/2026", "2026-12-24T15:00"),
        ("2027-01-02 10:30", "2027-01-02T01:30"),
        ("2027-01-02T10:30:00.250Z", "2027-01-02T10:30:00.250"),
        ("2027-01-02T10:30-05:00", "2027-01-02T15:30"),
        ("2027-01-02 10:30 UTC", "2027-01-02T10:30"),
        ("2027-01-02 10:30 UTC+2", "2027-01-02T08:30"),
        ("20270102T1030Z", "2027-01-02T10:30"),
        ("Sat, 02 Jan 2027 10:30:00 +0000", "2027-01-02T10:30"),
        ("2nd January 2027", "2027-01-01T15:00"),
        ("yesterday 3pm", "2027-01-01T06:00"),
        ("Yesterday", "2026-12-31T15:00"),
        ("9:00", "2027-01-02T00:00"),
        ("7d", "2026-12-26T12:00"),
        ("2 weeks ago", "2026-12-19T12:00"),
        ("1h30m", "2027-01-02T10:30"),
    ],
)
def test_times_as_people_type_them(in_tokyo, typed, meant):
    assert parse_time(typed, now=NOW) == datetime.fromisoformat(meant + "Z")


def test_the_end_of_a_range_includes_its_day(in_tokyo):
    assert parse_time("2027-01-02", end=True) == datetime(2027, 1, 2, 15, tzinfo=UTC)
    assert parse_time("2027-01-02T01:00Z", end=True) == datetime(2027, 1, 2, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("01/02/2027", "2027-01-02 or 2027-02-01"),
        ("2027-01-02 10:30 EST", "write its offset"),
        *((part, "is not a time") for part in ("2027", "March", "Jan 2027", "2 Jan", "Monday")),
        ("6m", "minutes or months"),
        *((bad, "is not a time") for bad in ("", "7", "2027-02-30", "1/2/27", "99999999y", "-1d")),
    ],
)
def test_unclear_times_are_refused(typed, why):
    with pytest.raises(ValueError, match=why):
        parse_time(typed)


def written(page_type, chunks):
    out = io.StringIO()
    page = page_type(out.write)
    for chunk in chunks:
        page.text(chunk, PROSE, "  ")
    page.end_line()
    return out.getvalue()


@quick
@given(st.lists(st.sampled_from(["word ", "x" * 70, "日本語" * 9, "\r\n", "- ", "`", "é "])))
def test_chunk_boundaries_leave_no_trace_and_rows_fit(pieces):
    text = "".join(pieces)
    assert written(Page, text) == written(Page, [text])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "40")
        for rows in (written(Screen, text), written(Screen, [text])):
            assert "".join(rows.split()) == "".join(text.split())
            assert all(cell_len(row) <= 40 for row in rows.split("\n"))


def rendered(*updates, **options):
    out = io.StringIO()
    renderer = Renderer(Page(out.write), **options)
    for update in updates:
        renderer.update(update)
    renderer.page.end_line()
    return out.getvalue()


def test_a_message_sent_whole_again_adds_only_what_is_new():
    def whole(text):
        content = [{"type": "text", "text": text}]
        return {"sessionUpdate": "agent_message", "messageId": "m", "content": content}

    assert rendered(whole("né"), whole("né à"), whole("né à")) == "  né à\n"
    assert rendered(whole("one"), whole("two")) == "  one\n\nRevised:\n\n  two\n"


def test_terminal_output_may_be_cut_inside_a_character():
    def update(kind, **fields):
        return {"sessionUpdate": f"terminal_{kind}", "terminalId": "t", **fields}

    assert rendered(
        update("update", command="echo é"),
        update("output_chunk", data="ww=="),
        update("output_chunk", data="qQ0K"),
        update("update", exitStatus={"exitCode": 0}),
    ) == ("$ echo é\n│ é\n└ exit 0\n")


odd_values = st.recursive(
    st.none() | st.integers(-9, 9) | st.sampled_from(["text", "diff", "content", "\x1b[2J"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "text", "content", "patch", "changes"]), inner)
    ),
)
FIELDS = "content rawInput rawOutput status title kind locations output exitStatus state summary"


@quick
@given(st.dictionaries(st.sampled_from(FIELDS.split()), odd_values))
def test_any_stored_shape_is_shown_safely(fields):
    ids = dict.fromkeys(["messageId", "toolCallId", "terminalId", "compactionId", "sessionId"], "a")
    kinds = ["agent_message", "agent_message_chunk", "notice", "plan_update"]
    kinds += [f"{kind}_update" for kind in ("tool_call", "terminal", "compaction", "subagent")]
    plan = {"planId": "p", "entries": fields.get("content"), **fields}
    text = rendered(*({"sessionUpdate": kind, "plan": plan, **ids, **fields} for kind in kinds))
    assert "Plan" in text
    assert "\x1b" not in text


def test_long_work_gets_a_bar_only_on_a_terminal(monkeypatch, capsys):
    with progress("Quiet", 2) as advance:
        advance(1)
    assert capsys.readouterr() == ("", "")

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress("[red]Reading", 2) as advance:
        advance(1)
        eventually(lambda: "50%" in terminal.getvalue(), "the bar")
    assert "[red]Reading" in terminal.getvalue()
