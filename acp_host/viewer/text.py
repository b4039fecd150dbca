"""Stored text as HTML. Nothing here lets it add a tag or an attribute, or load anything."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any, Final, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup, escape

from acp_host.conversation.parts import Part
from acp_host.render.markdown import MAX_PARSED, SAFE_LINK
from acp_host.render.wording import visible

_HUNK: Final = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_FILE_HEADERS: Final = ("diff --git ", "index ", "--- ", "+++ ")
_MEDIA_TYPE: Final = re.compile(r"image/(png|jpeg|gif|webp|avif)|audio/[a-z0-9.+-]+")
_SOURCE: Final = '<details class="source"><summary>Source</summary><pre>{}</pre></details>'
_LEFT_OUT: Final = re.compile(r"\\ ([\d,]+) more lines? (added|removed|unchanged)")
_LONGEST_LINE: Final = 500  # characters, in a patch that is shortened
_BASE64: Final = re.compile(r"[A-Za-z0-9+/=\r\n]+")


class _Renderer(RendererHTML):
    """markdown-it calls the method that is named for each type of token."""

    def link_open(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        return _link(tokens[index].attrs["href"])

    def image(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        token = tokens[index]
        address = f"{_link(token.attrs['src'])}{escape(token.attrs['src'])}</a>"
        return f'<span class="unloaded">Image: {escape(token.content)} {address}</span>'

    def heading_open(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        # Below the page's own headings, so that a message cannot pose as a turn.
        return f'<h4 class="{tokens[index].tag}">'

    def heading_close(self, *_: Any) -> str:
        return "</h4>\n"

    def td_open(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        # The policy forbids style attributes.
        alignment = str(tokens[index].attrs.get("style", "")).removeprefix("text-align:")
        return f'<{tokens[index].tag} class="{alignment}">'

    th_open = td_open


def _link(address: object) -> str:
    href = f' href="{escape(address)}" rel="noopener noreferrer nofollow"'
    return f'<a{href if SAFE_LINK.match(str(address)) else ""} title="{escape(address)}">'


# Without "reference", link definitions stay in sight, like everything else that was said.
_MARKDOWN: Final = MarkdownIt(
    "js-default", {"html": False, "breaks": True, "maxNesting": 40}, renderer_cls=_Renderer
).disable("reference")


def prose(text: str) -> Markup:
    text = visible(text)
    if len(text) <= MAX_PARSED:
        tokens = _MARKDOWN.parse(text)
        # The parser drops whatever is nested deeper than its limit.
        if all(token.level < _MARKDOWN.options["maxNesting"] - 2 for token in tokens):
            html = _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
            shown = Markup(visible(html))  # again, for controls that were written as `&#x202e;`
            # Markup may not have been meant as such, as in `2*3*4`, and some of it drops text.
            is_plain = "".join(shown.striptags().split()) == "".join(text.split())
            return shown if is_plain else shown + Markup(_SOURCE).format(text)
    return Markup("<pre>{}</pre>").format(text)


def media_address(part: Part) -> str | None:
    """A `data:` address, for the types that cannot hold a script."""
    usable = _MEDIA_TYPE.fullmatch(part.label) and _BASE64.fullmatch(part.text)
    return f"data:{part.label};base64,{''.join(part.text.split())}" if usable else None


class DiffLine(NamedTuple):
    kind: str  # added, removed, same, hunk or note
    old: int | str
    new: int | str
    text: str


def diff_lines(part: Part) -> Iterator[DiffLine]:
    """A patch's lines with their numbers, but for the header of a file that is named already."""
    patch = part.text
    old = new = old_left = new_left = 0
    in_header = bool(part.label) and "\ndiff --git " not in patch
    for line in patch.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        in_header = in_header and line.startswith(_FILE_HEADERS)
        if in_header:
            continue
        if hunk := _HUNK.match(line):
            old, old_left, new, new_left = (int(number or 1) for number in hunk.groups())
            yield DiffLine("hunk", "", "", line)
        elif left_out := _LEFT_OUT.fullmatch(line):
            count = int(left_out[1].replace(",", "")[:9] or 0)
            of_old, of_new = count * (left_out[2] != "added"), count * (left_out[2] != "removed")
            old, new, old_left, new_left = (
                old + of_old,
                new + of_new,
                old_left - of_old,
                new_left - of_new,
            )
            yield DiffLine("note", "", "", f"… {line[2:]}")
        elif line.startswith("+") and new_left > 0:
            yield DiffLine("added", "", new, line)
            new, new_left = new + 1, new_left - 1
        elif line.startswith("-") and old_left > 0:
            yield DiffLine("removed", old, "", line)
            old, old_left = old + 1, old_left - 1
        elif line[:1] in ("", " ") and old_left > 0:
            yield DiffLine("same", old, new, line)
            old, new, old_left, new_left = old + 1, new + 1, old_left - 1, new_left - 1
        else:  # between hunks, or in one whose counts are wrong
            sign = "" if line.startswith(_FILE_HEADERS) else line[:1]
            yield DiffLine({"+": "added", "-": "removed"}.get(sign, "note"), "", "", line)


def shortened_patch(patch: str, room: int) -> str:
    """The start of each stretch of added or removed lines, so that neither side is missing."""
    if len(patch) <= room:
        return patch
    stretches = [[*lines] for _, lines in groupby(patch.split("\n"), itemgetter(slice(1)))]
    share, kept = room // min(len(stretches), 20), list[str]()
    for lines in stretches:
        sizes = accumulate(min(len(line), _LONGEST_LINE) + 1 for line in lines)
        count = max(bisect_right([*sizes], share), 1)
        shown = [line[:_LONGEST_LINE] + "…" * (len(line) > _LONGEST_LINE) for line in lines[:count]]
        if rest := len(lines) - count:
            change = {"+": "added", "-": "removed"}.get(lines[0][:1], "unchanged")
            shown.append(f"\\ {rest:,} more line{'s' * (rest > 1)} {change}")
        kept += shown
        if (room := room - sum(map(len, shown))) < 0 and not lines[0].startswith("-"):
            break
    return "\n".join(kept)


def highlighted(text: str, matches: Sequence[tuple[int, int]]) -> Markup:
    pieces, done = [], 0
    for start, end in matches:
        pieces += [visible(text[done:start]), Markup("<mark>%s</mark>") % visible(text[start:end])]
        done = end
    return Markup().join([*pieces, visible(text[done:])])
