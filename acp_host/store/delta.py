"""An update stored as its difference from an earlier one, for output that is re-sent as it grows.

A difference is a list of `[start, length, literal]`: copy that many characters of the earlier
update's JSON, then add the literal. The SQL views apply it with `substr` alone.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Final

from acp_host.codec import Json, dumps_text
from acp_host.store.damage import stored_json

MIN_BYTES: Final = 512
_MAX_DEPTH: Final = 100  # bounds the work of reading any one row
_MIN_COPY: Final = 24


@dataclass
class Version:
    """One stored update, which the next for its entity is compared with."""

    seq: int
    update: Json
    depth: int = 0

    @cached_property
    def members(self) -> dict[str, str]:
        """Each top-level field as `"name":value`."""
        return {name: dumps_text({name: value})[1:-1] for name, value in self.update.items()}

    def difference_from(self, base: Version) -> str | None:
        """The difference, if storing it is worthwhile."""
        if base.depth >= _MAX_DEPTH:
            return None
        starts, offset = {}, 1
        for name, member in base.members.items():
            starts[name], offset = offset, offset + len(member) + 1
        pieces: list[list[int | str]] = []
        copy, literal = [0, 0], ""
        for index, (name, new) in enumerate(self.members.items()):
            old = base.members.get(name, "")
            prefix = _shared(old, new, from_end=False)
            suffix = _shared(old[prefix:], new[prefix:], from_end=True)
            literal += "," if index else "{"
            if prefix:
                pieces.append([*copy, literal])
                copy, literal = [starts[name], prefix], ""
            literal += new[prefix : len(new) - suffix]
            if suffix:
                pieces.append([*copy, literal])
                copy, literal = [starts[name] + len(old) - suffix, suffix], ""
        difference = dumps_text([*pieces, [*copy, literal + "}"]])
        if len(difference) * 2 > sum(map(len, self.members.values())):
            return None
        self.depth = base.depth + 1
        return difference


def apply(base: str, difference: str) -> str:
    return "".join(
        base[start : start + n] + literal for start, n, literal in stored_json(difference)
    )


def _shared(old: str, new: str, *, from_end: bool) -> int:
    """The length of the common start or end, by halving, so that C does the comparing."""
    low, high = 0, min(len(old), len(new))
    while low < high:
        middle = (low + high + 1) // 2
        if from_end:
            same = new.endswith(old[len(old) - middle : len(old) - low], 0, len(new) - low)
        else:
            same = new.startswith(old[low:middle], low)
        low, high = (middle, high) if same else (low, middle - 1)
    return low if low >= _MIN_COPY else 0
