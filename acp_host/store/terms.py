"""What the full-text index holds for an entity. Splitting here makes both databases agree."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any, Final

from acp_host.conversation.events import FINAL_STATUSES, MESSAGE_TYPES
from acp_host.conversation.fold import Entity, terminal_text
from acp_host.protocol.to_v1 import without_controls

_MAX_TERM_LENGTH: Final = 40
_REST_OF_WORD: Final = re.compile(r"[^\W_]{0,1000}")
WORD: Final = re.compile(r"[^\W_]+")
_ASCII_WORDS: Final = bytes(c if bytes([c]).isalnum() else ord(" ") for c in range(256)).lower()
_TOOL_REQUEST: Final = ("title", "name", "rawInput", "locations")
_TOOL_RESULT: Final = ("content", "rawOutput")
_NOT_PROSE: Final = frozenset({"type", "format", "mimeType", "blob", "_meta"})


@cache
def unspaced() -> re.Pattern[str]:
    """Scripts that put no space between words: Thai to Khmer, kana, Han and Hangul."""
    return re.compile(
        "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
        "\uf900-\ufaff\U00020000-\U0003ffff]+)"
    )


def searchable(entity: Entity) -> str:
    """The text by which an entity is found. A tool's output counts once it is final."""
    if entity.type in MESSAGE_TYPES:
        return entity.text
    if entity.type == "terminal":
        output = without_controls(terminal_text(entity.update))
        return "\n".join(_strings([entity.update.get("command"), output or None], []))
    if entity.type != "tool_call":
        return ""
    names = _TOOL_REQUEST + _TOOL_RESULT if entity.status in FINAL_STATUSES else _TOOL_REQUEST
    return "\n".join(_strings(map(entity.update.get, names), []))


def normalized(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def slice_end(text: str, at_least: int) -> int:
    """Where to cut a long text, so that no word is cut."""
    rest = _REST_OF_WORD.match(text, min(at_least, len(text)))
    assert rest
    return rest.end()


def terms(text: str) -> list[str]:
    """The distinct words of a text; in unspaced scripts, its characters and their pairs."""
    if text.isascii():
        found = set(text.encode().translate(_ASCII_WORDS).decode().split())
    else:
        parts = unspaced().split(" ".join(set(normalized(text).split())))
        found = set(WORD.findall(" ".join(parts[::2])))
        for stretch in WORD.findall(" ".join(parts[1::2])):
            found.update(stretch, map(str.__add__, stretch, stretch[1:]))
    if max(map(len, found), default=0) > _MAX_TERM_LENGTH:
        found = {word[:_MAX_TERM_LENGTH] for word in found}
    return list(found)


def _strings(values: Iterable[Any], found: list[str]) -> list[str]:
    for value in values:
        if type(value) is str:
            found.append(value)
        elif type(value) is list:
            _strings(value, found)
        elif type(value) is dict and value.get("type") not in ("image", "audio"):
            _strings([item for name, item in value.items() if name not in _NOT_PROSE], found)
    return found
