import pytest

from acp_host.conversation.titles import title_of


@pytest.mark.parametrize(
    ("texts", "title"),
    [
        (["<editor_context>\na.py\n</editor_context>", "Why?"], "Why?"),
        (['<files n="1">a</files>\n<system-reminder>b</system-reminder> Fix it'], "Fix it"),
        (["<b>Only this</b>"], "<b>Only this</b>"),
        (["<div> is not closed"], "<div> is not closed"),
        (["Keep <b>this</b> too"], "Keep <b>this</b> too"),
        (["<a>" + "x" * 100_000 + "</a>" + "word " * 40], "word " * 15 + "word…"),
    ],
)
def test_a_title_is_what_the_user_typed(texts, title):
    assert title_of([{"type": "text", "text": text} for text in texts]) == title
