"""Which of a session's tool calls and compactions have ended, and how the rest are ended."""

from collections.abc import Iterable

from acp_host.codec import Json
from acp_host.conversation.events import FINAL_STATUSES, Draft
from acp_host.conversation.fold import Key, regresses


class Statuses(dict[Key, str]):
    """As the fold has them, so that a client's live view and its replay agree."""

    def note(self, key: Key, update: Json) -> None:
        known = self.get(key)
        status = update.get("status") or known or "pending"
        if not regresses(known, status):
            self[key] = str(status)

    def admit(self, key: Key, update: Json) -> None:
        """Take out of an update a status that the fold would ignore."""
        if "status" in update and regresses(self.get(key), update["status"]):
            del update["status"]

    def unfinished(self) -> list[Key]:
        return [key for key, status in self.items() if status not in FINAL_STATUSES]

    def endings(self, keys: Iterable[Key], status: str) -> list[Draft]:
        """The final update of each item that will never go on, unless it has ended."""
        going = (key for key in dict.fromkeys(keys) if self.get(key) not in FINAL_STATUSES)
        return [Draft(_ending(key, status), child=key[0]) for key in going]


def _ending(key: Key, status: str) -> Json:
    _, entity_type, entity_id = key
    fields: Json
    if entity_type == "terminal":
        fields = {"terminalId": entity_id, "exitStatus": {}}
    elif entity_type == "subagent":
        reason = "error" if status == "failed" else status
        fields = {"sessionId": entity_id, "state": {"state": "idle", "stopReason": reason}}
    else:
        id_field = "toolCallId" if entity_type == "tool_call" else "compactionId"
        fields = {id_field: entity_id, "status": status}
    return {"sessionUpdate": f"{entity_type}_update", **fields}
