"""Patches in Git's format, from the two texts of a file."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Final

# Holds the texts of a v1 diff, which v2 has no field for.
V1_DIFF_META: Final = "acp_host/texts"

_CONTEXT: Final = 3
# Of pairs of lines. The first takes a bit of memory each; the second, a 64th of a step each.
_COMPARED_EXACTLY: Final = 2**29
_COMPARED_AT_ALL: Final = 2**32
_UNUSUAL: Final = re.compile(rb'[^ -~]|["\\]')
_ESCAPES: Final = dict(zip(b'\a\b\t\n\v\f\r"\\', 'abtnvfr"\\', strict=True))
_HUNK: Final = re.compile(r"@@ -\d+(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")


def git_patch(path: str, old: str | None, new: str) -> str:
    name = _quoted(path)
    ended = name + "\t" * (" " in name)  # as Git marks where such a name ends
    header = f"diff --git {name} {name}\n--- {'/dev/null' if old is None else ended}\n+++ {ended}\n"
    return header + "".join(_hunks(_lines(old), _lines(new)))


def counts(patch: str) -> tuple[int, int]:
    """The lines that a patch adds, and those that it removes."""
    added = removed = left = 0
    for line in patch.split("\n"):
        if hunk := line.startswith("@@") and _HUNK.match(line):
            left = sum(int(number or 1) for number in hunk.groups())
        elif left > 0 or not line.startswith(("--- ", "+++ ")):
            added, removed = added + line.startswith("+"), removed + line.startswith("-")
            left -= {"+": 1, "-": 1, "\\": 0}.get(line[:1], 2)
    return added, removed


def _quoted(path: str) -> str:
    def escaped(found: re.Match[bytes]) -> bytes:
        return f"\\{_ESCAPES.get(found[0][0]) or f'{found[0][0]:03o}'}".encode()

    spelled = _UNUSUAL.sub(escaped, path.encode(errors="replace")).decode()
    return path if spelled == path else f'"{spelled}"'


def _lines(text: str | None) -> list[str]:
    *lines, last = (text or "").split("\n")
    ending = [f"{last}\n\\ No newline at end of file\n"] if last else []
    return [f"{line}\n" for line in lines] + ending


def _kept(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The places, in both, of a longest run of lines that stay in order."""
    from rapidfuzz.distance import Indel, Levenshtein

    # A line that only one side has cannot stay. Without those, most edits leave little to compare.
    ids = {line: number for number, line in enumerate(set(old).intersection(new))}
    places = [[at for at, line in enumerate(side) if line in ids] for side in (old, new)]
    a, b = ([ids[side[at]] for at in some] for side, some in zip((old, new), places, strict=True))
    start = _shared(a, b)
    end = _shared(a[start:][::-1], b[start:][::-1])
    band = _COMPARED_AT_ALL // max(len(a), len(b), 1)
    if (len(a) - start - end) * (len(b) - start - end) <= _COMPARED_EXACTLY:
        blocks = [tuple(block) for block in Indel.editops(a, b).as_matching_blocks()]
    elif (distance := Levenshtein.distance(a, b, score_cutoff=band, score_hint=64)) <= band:
        edits = Levenshtein.editops(a, b, score_hint=distance)
        blocks = [tuple(block) for block in edits.as_matching_blocks()]
    else:
        blocks = [(0, 0, start), (len(a) - end, len(b) - end, end)]
    return [(places[0][i + n], places[1][j + n]) for i, j, size in blocks for n in range(size)]


def _shared(a: list[int], b: list[int]) -> int:
    differing = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    marks = [(-1, -1), *(_kept(old, new) if old and new else ()), (len(old), len(new))]
    groups: list[list[tuple[int, int, int, int]]] = []
    for (i, j), (next_i, next_j) in pairwise(marks):
        if next_i - i > 1 or next_j - j > 1:
            if not groups or i + 1 - groups[-1][-1][1] > 2 * _CONTEXT:
                groups.append([])
            groups[-1].append((i + 1, next_i, j + 1, next_j))
    for group in groups:
        lead, trail = min(group[0][0], _CONTEXT), min(len(old) - group[-1][1], _CONTEXT)
        spans = ((group[0][side] - lead, group[-1][side + 1] + trail) for side in (0, 2))
        yield "@@ -{} +{} @@\n".format(*(f"{at + (end > at)},{end - at}" for at, end in spans))
        done = group[0][0] - lead
        for old_start, old_end, new_start, new_end in group:
            yield from (" " + line for line in old[done:old_start])
            yield from ("-" + line for line in old[old_start:old_end])
            yield from ("+" + line for line in new[new_start:new_end])
            done = old_end
        yield from (" " + line for line in old[done : done + trail])
