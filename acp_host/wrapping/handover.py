"""A session's history as text, for an agent that does not remember it."""

from dataclasses import dataclass
from itertools import dropwhile
from typing import Final

from acp_host.conversation.fold import Entity, from_summary
from acp_host.conversation.parts import Part
from acp_host.protocol.agent_list import HANDOVER_OPENING
from acp_host.protocol.to_v1 import without_controls
from acp_host.render.cards import card_of

MAX_CHARACTERS: Final = 100_000
_MAX_DETAIL: Final = 2_000  # of one tool's input or output, or one attached file
_SPEAKERS: Final = {"user_message": "User", "agent_message": "Assistant"}
_SHOWN: Final = (*_SPEAKERS, "tool_call", "terminal", "plan")
_OPENING: Final = (
    f"{HANDOVER_OPENING} of this conversation, which you may not remember. "
    "It is context only: its tool calls have already run, and are not to be repeated. "
    "The user's new message follows it.\n\n<history>\n"
)
_CLOSING: Final = "\n</history>\n\n"
_GAP: Final = "(Older messages are left out here.)"


@dataclass(frozen=True, slots=True)
class Handover:
    text: str
    summarized: bool  # it begins at a compaction's summary
    shortened: bool

    @property
    def extent(self) -> str:
        """What the agent is given, in words for the user."""
        what = "the last summary and what followed it" if self.summarized else "the history"
        return what + (f", cut to {MAX_CHARACTERS:,} characters," if self.shortened else "")


def after_turn(history: list[Entity], known_turns: int) -> Handover | None:
    """What followed the turns that the agent knows. The summary and the newest part come first."""
    missed = from_summary(dropwhile(lambda entity: (entity.turn or 0) <= known_turns, history))
    room = MAX_CHARACTERS - len(_OPENING + _GAP + _CLOSING) - 4
    summarized = missed and missed[0].type == "compaction"
    head = [f"Summary of all before this: {missed.pop(0).text}"] if summarized else []
    shortened = bool(head) and len(head[0]) > room // 2
    head = [_cut(summary, room // 2) for summary in head]
    room -= sum(map(len, head))
    newest_first: list[str] = []
    for part in filter(None, map(_describe, reversed(missed))):
        if len(part) + 2 > room:
            newest_first += [_cut(part, room - 2), _GAP] if room > _MAX_DETAIL else [_GAP]
            shortened = True
            break
        newest_first.append(part)
        room -= len(part) + 2
    body = "\n\n".join([*head, *reversed(newest_first)])
    # A tool's output must not be able to end the record and speak as the user.
    body = body.replace("</history>", "[/history]")
    return Handover(_OPENING + body + _CLOSING, bool(head), shortened) if body else None


def _describe(entity: Entity) -> str:
    if entity.type not in _SHOWN:
        return ""
    card = card_of(entity)
    text = "\n".join(filter(None, map(_part, card.parts)))
    if entity.type in _SPEAKERS:
        return text and f"{_SPEAKERS[entity.type]}: {text}"
    heading = f"{card.label} ({card.status})" if card.status else card.label
    return f"{heading}: {_cut(card.title, _MAX_DETAIL)}\n{_cut(text, 2 * _MAX_DETAIL)}".strip()


def _part(part: Part) -> str:
    match part.form:
        case "prose" | "typed":
            return part.text
        case "media":
            return f"[{part.label}]"
        case "step":
            return f"- {part.text} ({part.label})"
    text = _cut(without_controls(part.text), _MAX_DETAIL)
    return f"{part.label}: {text}" if part.label and part.form != "patch" else text


def _cut(text: str, length: int) -> str:
    half = (length - 5) // 2
    return text if len(text) <= length else f"{text[:half]} […] {text[-half:]}"
