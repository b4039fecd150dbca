"""The rules for prompts that wait. Each held prompt is later inserted, steered or dropped.

A steer is held like any prompt until the running turn takes it, so it is never lost.
"""

from collections.abc import Iterable
from enum import Enum, auto
from hashlib import sha256
from typing import Final

from acp_host.codec import Json, dumps
from acp_host.conversation import facts
from acp_host.conversation.commands import Prompt
from acp_host.conversation.events import Draft, Event, host_message, text_of
from acp_host.conversation.fold import HOST_NOTES
from acp_host.conversation.phases import Phase
from acp_host.conversation.state import State

MAX_HELD: Final = 100
MAX_HELD_BYTES: Final = 128 * 1024 * 1024
CANNOT_STEER: Final = "This agent cannot be steered, so your message runs after this turn."


class Fate(Enum):
    """What becomes of the oldest held prompt when no turn is running."""

    RUN = auto()
    EXPIRE = auto()
    HAND_OVER = auto()  # the session, to the process that the prompt came through


def refusal(state: State, prompt: facts.Held) -> str | None:
    """Why the queue has no room for a prompt, if it has none."""
    if len(state.held) >= MAX_HELD:
        return f"This session already holds {MAX_HELD} prompts"
    waiting = sum(each["size"] for each in state.held.values())
    if waiting and waiting + len(dumps(prompt)) > MAX_HELD_BYTES:
        return f"A session holds at most {MAX_HELD_BYTES} bytes of prompts"
    return None


def held_with_key(state: State, key: str) -> str | None:
    return next((prompt_id for prompt_id, held in state.held.items() if held["key"] == key), None)


def in_order(state: State) -> list[tuple[str, Json]]:
    """As they will run: steers that their turn never took come first."""
    return sorted(state.held.items(), key=lambda item: not item[1]["steer"])


def listing(state: State, user: str) -> list[Json]:
    """The queue, as a client is shown it."""
    return [
        {"promptId": prompt_id, "own": held["actor"] == user}
        | {name: held[name] for name in ("actor", "text", "steer")}
        for prompt_id, held in in_order(state)
    ]


def steering(prompt: facts.Held, actor: str | None) -> list[Draft]:
    """What makes a held prompt a user message of the running turn."""
    prompt_id, key = prompt["promptId"], prompt.get("key")
    message = {"sessionUpdate": "user_message", "messageId": prompt_id, "content": prompt["prompt"]}
    noted = [Draft(facts.note(noteId=steer_note(key), value=prompt_id))] if key else []
    return [Draft(facts.steered(promptId=prompt_id), actor), Draft(message, actor), *noted]


def steer_note(key: str) -> str:
    """The name of the note by which a retry finds the steer with its idempotency key."""
    return f"{HOST_NOTES}steer/{sha256(dumps(key)).hexdigest()}"


def holding(
    state: State, phase: Phase, command: Prompt, actor: str, host_id: str | None
) -> list[Draft]:
    """What keeps a new prompt from running at once. `host_id` is None if this host runs no more."""
    prompt = command.prompt
    held = Draft(facts.held(**prompt), actor)
    if command.overtaken:
        return [held, Draft(facts.dropped(promptId=prompt["promptId"], reason="cancelled"), actor)]
    return [] if phase is Phase.IDLE and not state.held and prompt["host"] == host_id else [held]


def drops(state: State, prompt_ids: Iterable[str], reason: str, actor: str | None) -> list[Draft]:
    """A prompt that has begun, or was dropped already, stays as it is."""
    held = (prompt_id for prompt_id in dict.fromkeys(prompt_ids) if prompt_id in state.held)
    return [Draft(facts.dropped(promptId=each, reason=reason), actor) for each in held]


def fate(
    state: State, held: Event, host_id: str, *, imported: bool, awaited: bool, stale: bool
) -> Fate:
    """A prompt is `awaited` while the process that it came through is running."""
    # An imported prompt has run, or may yet run, where it came from.
    if imported or (stale and not awaited):
        return Fate.EXPIRE
    # Handing over would end the background work, which only a change of backend is worth.
    backend = state.settings.get("backend")
    stays = state.status.get("background") and held.update.get("backend", backend) == backend
    # Only the sender's process has its client's backend, environment and MCP servers.
    return Fate.HAND_OVER if awaited and held.update["host"] != host_id and not stays else Fate.RUN


def abandonment(state: State, seconds: float, held: Iterable[facts.Held]) -> list[Draft]:
    """What tells a user who comes back why the work stopped, and what else was dropped."""
    why = f"No client was attached for {seconds:g} seconds (see `--unattended`)"
    why = "Nobody answered in time" if state.only_waits else why
    dropped = (_quoted("was not run", each) for each in held if each["promptId"] in state.held)
    return [Draft(host_message(f"{why}, so this was cancelled.")), *dropped]


def expiry(state: State, prompt: facts.Held) -> list[Draft]:
    told = _quoted("waited too long, and was not run", prompt)
    return [*drops(state, [prompt["promptId"]], "expired", None), told]


def _quoted(what_happened: str, prompt: facts.Held) -> Draft:
    return Draft(host_message(f"This prompt {what_happened}:\n\n{text_of(prompt['prompt'])}"))
