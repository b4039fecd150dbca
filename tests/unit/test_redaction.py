"""Finding a text however an agent splits, escapes or shortens it."""

import json
from base64 import b64encode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_host.codec import dumps, loads
from acp_host.conversation.events import Event, Run, expand
from acp_host.conversation.fold import fold, terminal_text
from acp_host.conversation.redaction import Redaction, Texts
from tests.support.updates import chunk, text, tool, update

SECRET = 'sk-é漢"key/42'


def redacted(*items, secret=SECRET):
    """Each item is an update, or a list of texts for a run."""

    def entries():
        seq = 1
        for item in items:
            if isinstance(item, list):
                yield Run(seq, 1, None, "m", None, "agent_message_chunk", [*item])
            else:
                yield Event(seq, 1, None, None, None, loads(dumps(item)), dumps(item))
            seq += len(item) if isinstance(item, list) else 1

    redaction = Redaction(Texts(secret))
    redaction.scan(entries())
    events = list(expand(redaction.apply(entries())))
    changed = [new.seq for old, new in zip(expand(entries()), events, strict=True) if old != new]
    assert [s for first, last in redaction.changed for s in range(first, last + 1)] == changed
    assert all(loads(event.raw) == event.update for event in events)
    return events, redaction


def cut(whole, places):
    ends = sorted(place % (len(whole) + 1) for place in places)
    return [whole[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([SECRET, "sk-", " ", "é"])), st.lists(st.integers(0, 99)))
def test_chunks_may_split_it_anywhere(parts, places):
    whole = "".join(parts)
    expected = whole.replace(SECRET, "[redacted]")
    items = []
    for number, piece in enumerate(cut(whole, places)):
        items.append(chunk(piece, "m", _meta={}) if number % 3 == 2 else [piece])
        content = {"type": "content", "content": text(piece)}
        items.append(update("tool_call_content_chunk", toolCallId="t", content=content))
    for piece in cut(whole.encode(), places):
        items.append(
            update("terminal_output_chunk", terminalId="x", data=b64encode(piece).decode())
        )
    events, redaction = redacted(*items)
    message, call, terminal = fold(events)
    output = "".join(item["content"]["text"] for item in call.update["content"])
    assert (message.text, output, terminal_text(terminal.update)) == (expected,) * 3
    assert (redaction.found, redaction.unremovable) == (3 * whole.count(SECRET), 0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (json.dumps({"k": SECRET}), '{"k": "[redacted]"}'),
        ("?k=sk-%C3%A9%E6%BC%A2%22key%2F42&", "?k=[redacted]&"),
        (f"a \x1b[1;31m{SECRET[:3]}\x1b[m\x1b[K{SECRET[3:]} b", "a \x1b[1;31m[redacted] b"),
        ({SECRET: [1, {"id": SECRET}]}, {"[redacted]": [1, {"id": "[redacted]"}]}),
        (SECRET.upper(), SECRET.upper()),
    ],
)
def test_other_spellings_of_it(before, after):
    (event,), _ = redacted(tool(rawOutput=before))
    assert event.update["rawOutput"] == after


def test_its_beginning_goes_from_titles_and_from_output_that_grew():
    growing = [tool(rawOutput=f"key {SECRET}"[:size]) for size in (7, 12, 99)]
    others = [update("session_info_update", title=f"Use {SECRET[:8]}…"), chunk(SECRET[:8], "n")]
    events, _ = redacted(*growing, *others)
    assert [e.update["rawOutput"] for e in events[:3]] == ["key sk-", *["key [redacted]"] * 2]
    assert events[3].update["title"] == "Use [redacted]…"
    assert events[4].update == others[1]


def test_each_line_counts_and_so_do_numbers_and_attached_files():
    blob = {"type": "resource", "resource": {"uri": "f", "blob": b64encode(b"\xff1234").decode()}}
    items = (
        tool(rawInput={"pin": 1234}, title="{ other }"),
        update("user_message", messageId="u", content=[blob]),
    )
    (call, prompt), _ = redacted(*items, secret="{\r\n 1234 \r\n\r\nother\n}")
    assert (call.update["rawInput"], call.update["title"]) == (
        {"pin": "[redacted]"},
        "{ [redacted] }",
    )
    assert prompt.update["content"][0]["resource"]["blob"] == b64encode(b"\xff[redacted]").decode()


def test_structure_stays_and_is_reported():
    events, redaction = redacted(tool("text", "some text"), secret="text")
    assert events[0].update == tool("text", "some [redacted]")
    assert redaction.unremovable == 1


@pytest.mark.parametrize("given", ["", "\n \n", "abc", "x" * 20_000], ids=len)
def test_too_little_or_too_much_is_refused(given):
    with pytest.raises(ValueError, match="characters"):
        Texts(given)
