"""A program's output as a terminal would leave it, where it redraws lines to show progress."""

import re
from typing import Final

_COLOURS: Final = re.compile(
    r"\x1b\[[0-9;:]*m|\x1b\[\?[0-9;]*[hl]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"
)
_MOVES: Final = re.compile(r"([\r\n\x08]|\x1b\[[0-9]{0,4}[A-GJK])")
_ROWS: Final = 50  # as far back as a cursor can go
_COLUMNS: Final = 500  # beyond them a line counts as wrapped, and is not written over
_WRAPPED: Final = "\ud800"  # marks such a line; no decoded text has half a surrogate pair


def as_shown(output: str) -> str:
    """Other controls stay in it. Clearing the whole screen is one, as it would hide too much."""
    output = _COLOURS.sub("", output).replace("\r\n", "\n")
    if not any(control in output for control in "\r\x08\x1b"):
        return output
    lines, row, column = [""], 0, 0
    for piece in filter(None, _MOVES.split(output)):
        code, number = _command(piece)
        line, steps = lines[row], max(number, 1)
        if code in ("A", "F"):
            row = max(row - steps, len(lines) - _ROWS, 0)
        elif code in ("B", "E"):
            row = min(row + steps, len(lines) - (piece != "\n"))
        elif code in ("C", "D", "G"):
            moved = {"C": column + steps, "D": column - steps, "G": steps - 1}[code]
            column = min(max(moved, 0), _COLUMNS)
        elif code == "K":
            lines[row] = (line[:column], line[column + 1 :].rjust(len(line)), "")[min(number, 2)]
        elif code == "J" and not number:
            lines[row:] = [line[:column]]
        else:
            lines[row] = line[:column].ljust(column) + piece + line[column + len(piece) :]
            column += len(piece)
            if column > _COLUMNS:
                lines[row] += _WRAPPED
                row, code = row + 1, "E"
        column = 0 if code in ("E", "F") else column
        lines += [""] * (row == len(lines))
    return "\n".join(lines).replace(f"{_WRAPPED}\n", "").replace(_WRAPPED, "")


def _command(piece: str) -> tuple[str, int]:
    if not _MOVES.fullmatch(piece):
        return "", 0
    if len(piece) == 1:
        return {"\r": "G", "\n": "E", "\x08": "D"}[piece], 0
    return piece[-1], int(piece[2:-1] or 0)
