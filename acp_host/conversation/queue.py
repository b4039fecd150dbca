"""The rules for prompts that wait. Each held prompt is later either inserted or dropped."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Final

from acp_host.codec import dumps
from acp_host.conversation import facts
from acp_host.conversation.commands import Prompt
from acp_host.conversation.events import Draft, Event, host_message, text_of
from acp_host.conversation.phases import Phase
from acp_host.conversation.state import State

MAX_HELD: Final = 100
MAX_HELD_BYTES: Final = 128 * 1024 * 1024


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


def holding(state: State, phase: Phase, command: Prompt, actor: str, host_id: str) -> list[Draft]:
    """What keeps a new prompt from running at once in this host. Nothing, if it may."""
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


def expiry(state: State, prompt: facts.Held) -> list[Draft]:
    text = f"This prompt waited too long, and was not run:\n\n{text_of(prompt['prompt'])}"
    return [*drops(state, [prompt["promptId"]], "expired", None), Draft(host_message(text))]
