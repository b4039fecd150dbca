"""The events with which the host itself ends things, and speaks to the user."""

from collections.abc import Iterable
from typing import Final

from acp_host.codec import Json
from acp_host.conversation.events import FINAL_STATUSES, NOTICE_META, text_block
from acp_host.conversation.fold import Key
from acp_host.protocol import to_v1
from acp_host.protocol.errors import RpcError
from acp_host.store.journal import Journal

STOP_REASONS: Final = (*to_v1.STOP_REASONS, "error")


def failure(error: RpcError) -> Json:
    return {"stopReason": "error", "error": error.as_json()}


def finish(journal: Journal, keys: Iterable[Key], status: str) -> None:
    """Give work that will never go on its final update."""
    for key in keys:
        child, entity_type, entity_id = key
        update: Json
        if entity_type == "terminal":
            update = {"terminalId": entity_id, "exitStatus": {}}
        elif entity_type == "subagent":
            reason = "error" if status == "failed" else status
            update = {"sessionId": entity_id, "state": {"state": "idle", "stopReason": reason}}
        elif journal.statuses.get(key) in FINAL_STATUSES:
            continue
        else:
            id_field = "toolCallId" if entity_type == "tool_call" else "compactionId"
            update = {id_field: entity_id, "status": status}
        journal.add({"sessionUpdate": f"{entity_type}_update", **update}, child=child)


def tell(journal: Journal, text: str) -> None:
    """A message, not a notice: every client shows it, and a replay has it too."""
    content = [text_block(f"{text}\n\n")]
    journal.add(
        {"sessionUpdate": "agent_message", "content": content, "_meta": {NOTICE_META: True}}
    )
