"""Where rendered text goes. Everything is made safe here, so nothing above can forget to."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from typing import Final

import click

from acp_host.cli.terminal import safe_line
from acp_host.render.wording import visible

PROSE: Final = "prose"  # a style that colours Markdown, and keeps all its characters

_EFFECTS: Final = ("bold", "dim", "italic")  # any other word of a style is its colour
_INLINE_MARK: Final = re.compile(r"(`+|\*\*)")
_LIST_MARK: Final = re.compile(r" *(?:(?:[-*+]|\d+[.)]) )?")

Span = tuple[str, str]  # text and style


def is_screen() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str) -> str:
    if not text or not style or not is_screen() or os.environ.get("NO_COLOR"):
        return text
    words = style.split()
    colour = next((word for word in words if word not in _EFFECTS), None)
    bold, dim, italic = (effect in words or None for effect in _EFFECTS)
    return click.style(text, fg=colour, bold=bold, dim=dim, italic=italic)


class Page:
    """Plain text, written as it comes. A margin keeps stored text from passing for our own."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._in_line = False
        self._blank = True  # whether the last line was
        self._held_return = False

    def line(self, *spans: Span) -> None:
        self.end_line()
        self._write("".join(self._paint(safe_line(text), style) for text, style in spans) + "\n")
        self._blank = False

    def text(self, text: str, style: str = "", margin: str = "") -> None:
        """Add to the current line, and to as many more as the text has."""
        if self._held_return:
            text = "\r" + text
        self._held_return = text.endswith("\r")  # its "\n" may be in the next chunk
        *whole, rest = visible(text.removesuffix("\r")).split("\n")
        for part in whole:
            self._blank = not part and not self._in_line
            self._add(part, style, margin)
            self._break()
        self._add(rest, style, margin)

    def block(self, text: str, style: str = "", margin: str = "") -> None:
        self.end_line()
        self.text(text, style, margin)
        self.end_line()

    def end_line(self) -> None:
        self._held_return = False
        if self._in_line:
            self._break()
            self._blank = False

    def gap(self) -> None:
        """Make sure of one blank line."""
        self.end_line()
        if not self._blank:
            self._write("\n")
            self._blank = True

    def skip_gap(self) -> None:
        self._blank = True

    def flush(self) -> None:
        sys.stdout.flush()

    def _paint(self, text: str, style: str) -> str:
        return text

    def _add(self, text: str, style: str, margin: str) -> None:
        if text:
            self._write(text if self._in_line else margin + text)
            self._in_line = True

    def _break(self) -> None:
        self._write("\n")
        self._in_line = False


class Screen(Page):
    """Coloured rows, broken between words. It writes whole rows, and holds the last in `tail`."""

    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__(write)
        self._row = self._style = self._margin = ""
        self._hang = ""  # what the line's later rows begin with
        self._wrapped = False
        self._fenced = self._heading = False
        self._marks: frozenset[str] = frozenset()  # inline marks that are open

    @property
    def tail(self) -> str:
        return self._painted(self._row)[0] if self._row else ""

    def gap(self) -> None:
        super().gap()
        self._fenced = False

    def _paint(self, text: str, style: str) -> str:
        return paint(text, style)

    def _add(self, text: str, style: str, margin: str) -> None:
        from rich.cells import cell_len, chop_cells

        if not text:
            return
        self._in_line, self._style, self._margin = True, style, margin
        text, start = self._row + text.replace("\t", "    "), 0
        columns = shutil.get_terminal_size().columns
        while True:
            room = max(8, columns - len(margin) - len(self._hang) - 1)
            row = text[start : start + 4 * room]  # marks that combine take no room
            if cell_len(row) > room:
                row = row[:room] if row.isascii() else chop_cells(row, room)[0]
            if start + len(row) >= len(text):
                break
            if (space := text.rfind(" ", start, start + len(row) + 1) - start) > room // 2:
                row = text[start : start + space + 1]
            self._commit(row)
            if not self._wrapped and (mark := _LIST_MARK.match(row)):
                self._hang = " " * min(mark.end(), room // 4)
            start, self._wrapped = start + len(row), True
        self._row = row

    def _break(self) -> None:
        if self._row:
            self._commit(self._row)
        else:
            self._write("\n")
        self._row = self._hang = ""
        self._in_line = self._wrapped = self._heading = False
        self._marks = frozenset()

    def _commit(self, row: str) -> None:
        painted, self._marks = self._painted(row)
        self._write(painted + "\n")
        if self._style == PROSE and not self._wrapped:
            self._fenced ^= _is_fence(row)
            self._heading = _is_heading(row)

    def _painted(self, row: str) -> tuple[str, frozenset[str]]:
        """A row as it is shown, and the inline marks that it leaves open."""
        lead, marks = paint(self._margin, "dim") + self._hang, self._marks
        if self._style != PROSE:
            return lead + paint(row, self._style), marks
        if _is_fence(row) and not self._wrapped:
            return lead + paint(row, "dim"), marks
        if self._fenced:
            return lead + paint(row, "cyan"), marks
        if self._heading or (_is_heading(row) and not self._wrapped):
            return lead + paint(row, "bold"), marks
        parts = [lead]
        for index, part in enumerate(_INLINE_MARK.split(row)):
            if index % 2 and (part != "**" or "`" not in marks):
                marks ^= {part[0]}
                parts.append(paint(part, "dim"))
            else:
                parts.append(paint(part, "cyan" if "`" in marks else "bold" if marks else ""))
        return "".join(parts), marks


class FollowedScreen(Screen):
    """A screen on standard output that also shows its unfinished row at each flush."""

    def __init__(self) -> None:
        super().__init__(self._replace_tail)
        self._tail_shown = False

    def flush(self) -> None:
        if tail := self.tail:
            self._replace_tail(tail)
            self._tail_shown = True
        super().flush()

    def _replace_tail(self, text: str) -> None:
        sys.stdout.write("\r\x1b[K" + text if self._tail_shown else text)
        self._tail_shown = False


def standard_page() -> Page:
    """A page on standard output, as fancy as that allows."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return FollowedScreen() if is_screen() else Page(sys.stdout.write)


def _is_fence(row: str) -> bool:
    return row.lstrip().startswith("```")


def _is_heading(row: str) -> bool:
    return row.startswith("#") and row.lstrip("#").startswith(" ")
