"""What the full-text index holds for an entity. Splitting here makes both databases agree."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.audit import status_of
from acp_host.conversation.events import MESSAGE_TYPES, member, objects
from acp_host.conversation.fold import Entity, terminal_text
from acp_host.protocol.to_v1 import without_controls

_MAX_TERM_LENGTH: Final = 40
_REST_OF_WORD: Final = re.compile(r"[^\W_]{0,1000}")
WORD: Final = re.compile(r"[^\W_]+")
_ASCII_WORDS: Final = bytes(c if bytes([c]).isalnum() else ord(" ") for c in range(256)).lower()
_TOOL_REQUEST: Final = ("title", "name", "rawInput", "locations")
_TOOL_RESULT: Final = ("content", "rawOutput")
ONLY_SEARCHED: Final = ("question", "error")  # types of rows that stand for other events
_SEARCHED_FIELDS: Final[dict[str, tuple[str, ...]]] = {
    **dict.fromkeys(ONLY_SEARCHED, ("words",)),
    "tool_call": _TOOL_REQUEST,
    "subagent": ("title", "description"),
}
SEARCHED_TYPES: Final = sorted({*MESSAGE_TYPES, "terminal", *_SEARCHED_FIELDS})
_NOT_PROSE: Final = frozenset({"type", "format", "mimeType", "blob", "_meta"})


@cache
def unspaced() -> re.Pattern[str]:
    """Scripts that put no space between words: Thai to Khmer, kana, Han and Hangul."""
    return re.compile(
        "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
        "\uf900-\ufaff\U00020000-\U0003ffff]+)"
    )


def searchable(entity: Entity) -> str:
    """The text by which an entity is found. A tool's output counts once it has stopped."""
    if entity.type in MESSAGE_TYPES:
        content = entity.update.get("content")
        links = (block.get("resource", block) for block in objects(content))
        return "\n".join(_strings([entity.text, *(member(link, "uri") for link in links)], []))
    if entity.type == "terminal":
        output = without_controls(
            terminal_text(entity.update).replace("\r\n", "\n").replace("\r", "\n")
        )
        return "\n".join(_strings([entity.update.get("command"), output or None], []))
    names = _SEARCHED_FIELDS.get(entity.type, ())
    if entity.type == "tool_call" and status_of(entity) not in ("pending", "in_progress"):
        names += _TOOL_RESULT
    return "\n".join(_strings(map(entity.update.get, names), []))


def question_words(params: Json) -> str:
    """What a question is found by. A diff in it is found through its tool call."""
    subject = asks.subject_tool_call(params) or params.get("subject")
    about = (member(subject, name) for name in (*_TOOL_REQUEST, "command", "cwd"))
    own = map(params.get, ("title", "message", "description", "url"))
    return "\n".join(dict.fromkeys(_strings([*own, *about], [])))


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
            found.update(stretch, map(str.__add__, stretch, stretch[1:], strict=False))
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
