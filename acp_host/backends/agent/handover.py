"""A session's history as text, for an agent that does not remember it."""

from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, Final

from acp_host.codec import Json, dumps_text
from acp_host.conversation.events import objects
from acp_host.conversation.fold import Entity, terminal_text
from acp_host.host.client.listing import HANDOVER_OPENING
from acp_host.protocol.to_v1 import exit_words, without_controls

MAX_CHARACTERS: Final = 100_000
_MAX_DETAIL: Final = 2_000  # of one tool's input or output, or one attached file
_SPEAKERS: Final = {"user_message": "User", "agent_message": "Assistant"}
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
    own = (entity for entity in history if not entity.child)
    missed = list(dropwhile(lambda entity: (entity.turn or 0) <= known_turns, own))
    room = MAX_CHARACTERS - len(_OPENING + _GAP + _CLOSING) - 4
    head: list[str] = []
    for index in reversed(range(len(missed))):
        entity = missed[index]
        if entity.type == "compaction" and entity.status == "completed" and entity.text:
            head, missed = [f"Summary of all before this: {entity.text}"], missed[index + 1 :]
            break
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
    update = entity.update
    if entity.type in _SPEAKERS:
        text = "".join(map(_block, objects(update.get("content"))))
        return text and f"{_SPEAKERS[entity.type]}: {text}"
    if entity.type == "tool_call":
        shown = "\n".join(map(_tool_content, objects(update.get("content")))).strip()
        lines = [f"Tool call ({entity.status}): {update.get('title') or update.get('name') or ''}"]
        details = {"Input": update.get("rawInput"), "Output": shown or update.get("rawOutput")}
        return "\n".join(lines + [f"{name}: {_detail(v)}" for name, v in details.items() if v])
    if entity.type == "terminal":
        output, ending = without_controls(terminal_text(update)), exit_words(update)
        heading = f"Terminal ({ending})" if ending else "Terminal"
        return f"{heading}: {update.get('command') or ''}\n{_detail(output)}"
    if entity.type == "plan" and isinstance(plan := update.get("plan"), dict):
        steps = (f"- {e.get('content')} ({e.get('status')})" for e in objects(plan.get("entries")))
        text = str(plan.get("content") or "\n".join(steps))
        return text and f"Plan:\n{text}"
    return ""


def _block(block: Json) -> str:
    if block.get("type") == "text":
        return str(block.get("text"))
    resource = block["resource"] if isinstance(block.get("resource"), dict) else block
    uri = str(resource.get("uri") or "")
    name = f"{block.get('type')} {'' if uri.startswith('data:') else uri}".strip()
    return f"\n[{name}]\n" + (f"{_detail(resource['text'])}\n" if resource.get("text") else "")


def _tool_content(item: Json) -> str:
    if isinstance(item.get("patch"), dict):
        return str(item["patch"].get("text"))
    changes = (f"{c.get('operation')} {c.get('path')}" for c in objects(item.get("changes")))
    return "\n".join([*changes, *map(_block, objects([item.get("content")]))])


def _detail(value: Any) -> str:
    return _cut(value if isinstance(value, str) else dumps_text(value), _MAX_DETAIL)


def _cut(text: str, length: int) -> str:
    half = (length - 5) // 2
    return text if len(text) <= length else f"{text[:half]} […] {text[-half:]}"
