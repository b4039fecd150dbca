"""A session's first title, from its first prompt."""

import re
from typing import Final

from acp_host.codec import Json
from acp_host.conversation.events import text_of

_LENGTH: Final = 80
_OPENING_TAG: Final = re.compile(r"\s*<([A-Za-z][\w:-]{0,80})(?:\s[^<>]{0,1000})?>")


def title_of(blocks: list[Json]) -> str:
    texts = [text_of([block]) for block in blocks]
    return _shortened(list(map(without_context, texts))) or _shortened(texts)


def without_context(text: str) -> str:
    """Editors put context before the user's words, in elements such as <open_files>."""
    start = 0
    while (tag := _OPENING_TAG.match(text, start)) and (
        end := text.find(f"</{tag[1]}>", tag.end())
    ) >= 0:
        start = end + len(tag[1]) + len("</>")
    return text[start:].lstrip()


def _shortened(texts: list[str]) -> str:
    words = " ".join(word for text in texts for word in text[: 10 * _LENGTH].split())
    title = "".join(filter(str.isprintable, words)).strip()
    return title if len(title) <= _LENGTH else title[: _LENGTH - 1].rstrip() + "…"
