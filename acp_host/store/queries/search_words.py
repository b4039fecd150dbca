"""What a search means. It has no operators, so whatever people type is a valid query.

Every word, and every "quoted phrase", must occur. Letter case and width are ignored, and any
punctuation inside a word stands for any other: `foo.bar()` finds `foo.bar(1)` and `foo_bar`.
A word outside quotes may be only the beginning of one: `refund` finds `refunds`.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Final, NamedTuple

from acp_host.store.terms import WORD, normalized, terms, unspaced

Span = tuple[int, int]

_PHRASE: Final = re.compile(r'["“]([^"“”]+)["”]|(\S+)')
_INDEXED_TERMS: Final = 8  # more would narrow the candidates very little
_SHORTEST_PREFIX: Final = 3  # a shorter one stands for too much of the index
_BEFORE: Final = 50
_SNIPPET_LENGTH: Final = 180


class _Phrase(NamedTuple):
    pattern: re.Pattern[str]
    prefix: str  # its last word, if that may go on in the text


class Query:
    def __init__(self, text: str) -> None:
        typed = dict.fromkeys(_PHRASE.findall(normalized(text)))
        self._phrases = [
            _Phrase(_pattern(phrase), _prefix(bare))
            for quoted, bare in typed
            if (phrase := (quoted or bare).strip())
        ]
        self.prefixes = {term for phrase in self._phrases for term in terms(phrase.prefix)}
        # Longer terms tend to be rarer. There are none in a query of symbols alone.
        self.terms = sorted(terms(text), key=lambda term: (-len(term), term))[:_INDEXED_TERMS]

    def __bool__(self) -> bool:
        return bool(self._phrases)

    def snippet(self, text: str) -> tuple[str, list[Span]] | None:
        """One line of a text and the matches in it, or None if the text does not match."""
        folded = normalized(text)
        firsts = []
        for phrase in self._phrases:
            if (first := next(_occurrences(phrase, folded), None)) is None:
                return None
            firsts.append(first)
        start, end = _original(text, min(firsts))
        start = max(0, start - _BEFORE)
        end = max(end, start + _SNIPPET_LENGTH)
        line = "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))
        return line, self._spans(line)

    def _spans(self, line: str) -> list[Span]:
        folded = normalized(line)
        found = (span for phrase in self._phrases for span in _occurrences(phrase, folded))
        spans: list[Span] = []
        for start, end in sorted(_original(line, span) for span in found):
            if spans and start <= spans[-1][1]:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((start, end))
        return spans


def _pattern(phrase: str) -> re.Pattern[str]:
    words = WORD.findall(phrase)
    return re.compile(r"[\W_]+".join(words) if words else re.escape(phrase))


def _prefix(bare: str) -> str:
    last = "".join(WORD.findall(unspaced().split(bare)[-1])[-1:])
    return last if len(last) >= _SHORTEST_PREFIX and bare.endswith(last) else ""


def _occurrences(phrase: _Phrase, folded: str) -> Iterator[Span]:
    position = 0
    while match := phrase.pattern.search(folded, position):
        cut_short = not phrase.prefix and _splits_word(folded, match.end())
        if cut_short or _splits_word(folded, match.start()):
            position = match.start() + 1
        else:
            position = match.end()
            yield match.span()


def _splits_word(text: str, offset: int) -> bool:
    pair = text[offset - 1 : offset + 1] if 0 < offset < len(text) else ""
    return pair.isalnum() and (pair.isascii() or not unspaced().search(pair))


def _original(text: str, span: Span) -> Span:
    """Where a span of the normalized text lies in the text itself."""
    if text.isascii():
        return span

    def folded_length(offset: int) -> int:
        return len(normalized(text[:offset]))

    offsets = range(len(text) + 1)
    start = bisect_right(offsets, span[0], key=folded_length) - 1
    end = bisect_right(offsets, span[1], key=folded_length) - 1
    return start, max(end, bisect_left(offsets, span[1], key=folded_length))
