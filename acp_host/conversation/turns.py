"""What is logged as prompts wait, turns begin and end, and work is cut short. No I/O.

Each function takes a session's state and returns updates. The host only writes them down.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from acp_host.codec import Json
from acp_host.conversation import facts
from acp_host.conversation.events import FINAL_STATUSES, fork_point
from acp_host.conversation.fold import Key
from acp_host.conversation.state import State
from acp_host.conversation.titles import title_of


def insertion(state: State, prompt: Json) -> tuple[list[Json], list[Json]]:
    """What begins a prompt's turn: the part that is its sender's doing, and then the host's."""
    prompt_id, blocks = prompt["promptId"], prompt["prompt"]
    fact = facts.inserted(promptId=prompt_id)
    if prompt.get("key"):
        fact["key"] = prompt["key"]
    message = {"sessionUpdate": "user_message", "messageId": prompt_id, "content": blocks}
    hosts = [fork_point(prompt_id)]
    if "title" not in state.info and (title := title_of(blocks)):
        hosts.append({"sessionUpdate": "session_info_update", "title": title})
    return [fact, message], hosts


def drops(state: State, prompt_ids: Iterable[str], reason: str) -> list[Json]:
    """A prompt that has begun, or was dropped already, stays as it is."""
    held = (prompt_id for prompt_id in prompt_ids if prompt_id in state.held)
    return [facts.dropped(promptId=each, reason=reason) for each in held]


def state_report(state: State, running: bool, background: Any, ending: Json) -> Json | None:
    """The `state_update` that is due, if any. `ending` says how a turn has just ended."""
    working = "requires_action" if state.asked else "running"
    update = {"sessionUpdate": "state_update", "state": working if running else "idle", **ending}
    if background is not None:
        update["background"] = background
    changed = any(state.status.get(name) != update.get(name) for name in ("state", "background"))
    return update if ending or changed else None


def final_update(key: Key, statuses: Mapping[Key, str], status: str) -> Json | None:
    """What ends an item that will never go on, unless it has ended."""
    _, entity_type, entity_id = key
    fields: Json
    if entity_type == "terminal":
        fields = {"terminalId": entity_id, "exitStatus": {}}
    elif entity_type == "subagent":
        reason = "error" if status == "failed" else status
        fields = {"sessionId": entity_id, "state": {"state": "idle", "stopReason": reason}}
    elif statuses.get(key) in FINAL_STATUSES:
        return None
    else:
        id_field = "toolCallId" if entity_type == "tool_call" else "compactionId"
        fields = {id_field: entity_id, "status": status}
    return {"sessionUpdate": f"{entity_type}_update", **fields}
