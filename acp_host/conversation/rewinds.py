"""The rules for rewinding. Nothing leaves the log: the conversation passes over a stretch of it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from acp_host.codec import Json
from acp_host.conversation import facts
from acp_host.conversation.audit import status_of
from acp_host.conversation.events import Draft, host_message, objects, typed
from acp_host.conversation.fold import HOST_NOTES, REFUSALS, Entity
from acp_host.conversation.state import State

Rewinds = Sequence[Sequence[int]]  # as in `State.rewinds`

RESTORED_TYPES: Final = ("plan", "note")  # a later turn replaces these, so a rewind puts them back
_CHANGING: Final = ("edit", "delete", "move")
_NAMED_FILES: Final = 50


def refusal(state: State) -> str | None:
    """Why a session cannot be rewound just now, in the word that the adapters use."""
    if state.in_turn or state.held or state.asked:
        return "busy"
    return "backgroundWork" if state.busy else None


def is_rewound(entity: Entity, rewinds: Rewinds) -> bool:
    """One that has had an update since is back, as when a plan's ID is used again."""
    if entity.type == "note" and entity.id.startswith(HOST_NOTES):
        return False
    return any(first <= entity.seq and entity.last_seq < own for first, own in rewinds)


def kept(entities: Iterable[Entity], rewinds: Rewinds) -> list[Entity]:
    return [entity for entity in entities if not (rewinds and is_rewound(entity, rewinds))]


def restoration(then: Entity, existed: bool) -> Draft:
    """What puts a plan or a note back as it was `then`."""
    if existed:
        return Draft(then.update, child=then.child)
    if then.type == "note":
        return Draft(facts.note(noteId=then.id, value=None))
    return Draft({"sessionUpdate": "plan_removed", "planId": then.id}, child=then.child)


def _may_have_run(call: Entity) -> bool:
    is_refused = call.permission in (*REFUSALS, "cancelled")
    return call.type == "tool_call" and (not is_refused or "allowed" in call.audit)


def ran_command(call: Entity) -> bool:
    return _may_have_run(call) and call.update.get("kind") == "execute"


def changed_files(call: Entity) -> Iterator[str]:
    """Those that a tool call changed, or may have before it was cut short."""
    if not _may_have_run(call) or status_of(call) == "failed":
        return
    fields = call.update
    diffs = (item for item in objects(fields.get("content")) if item.get("type") == "diff")
    places = [change for diff in diffs for change in objects(diff.get("changes"))]
    if fields.get("kind") in _CHANGING:
        places += objects(fields.get("locations"))
    yield from filter(None, (typed(p, name, str) for p in places for name in ("oldPath", "path")))


def aftermath(files: Sequence[str], commands: int) -> list[Draft]:
    """Tell the user what the dropped turns have left behind."""
    if not (files or commands):
        return []
    text = "The rewind did not restore any files."
    if commands:
        ran = "a command" if commands == 1 else f"{commands} commands"
        text += f" The dropped turns ran {ran}, whose effects remain."
    if files:
        more = len(files) - _NAMED_FILES
        names = [*files[:_NAMED_FILES], *[f"and {more} more"] * (more > 0)]
        # Indented, so that no editor reads a name as Markdown.
        lines = "\n".join(f"    {' '.join(name.splitlines())}" for name in names)
        text += f" These files were changed:\n\n{lines}"
    return [Draft(host_message(text))]


def in_words(fact: Json, actor: str | None) -> str:
    """For a client that cannot take back what it has shown."""
    turns = "turn" if fact["turns"] == 1 else f"{fact['turns']} turns"
    return (
        f"{actor or 'Someone'} rewound this session. The agent no longer has the last {turns} "
        "above. Reopen the session to see it as it is now."
    )
