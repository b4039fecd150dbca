"""Which of a session's tool calls and compactions have ended, and how the rest are ended."""

from collections.abc import Iterable

from acp_host.codec import Json
from acp_host.conversation.events import FINAL_STATUSES, Draft
from acp_host.conversation.fold import Key, as_refused, regresses


class Statuses(dict[Key, str]):
    """As the fold has them, so that a client's live view and its replay agree."""

    def __init__(self) -> None:
        super().__init__()
        self.refused: set[Key] = set()
        self._this_turn: dict[Key, None] = {}  # those that have had an update since one ended
        self._reuses: dict[Key, int] = {}  # the number of the latest call that has a backend's ID

    def note(self, key: Key, update: Json) -> None:
        known = self.get(key)
        status = update.get("status") or known or "pending"
        self._this_turn[key] = None
        if not regresses(known, status):
            self[key] = str(status)

    def end_turn(self) -> None:
        """What it leaves unfinished is no later turn's to call failed or cancelled."""
        self._this_turn = {}

    def logged(self, key: Key) -> Key:
        """The latest call that a backend has given an ID. The second is logged as `ID~2`."""
        number = self._reuses.get(key, 1)
        while _numbered(key, number + 1) in self:
            number = self._reuses[key] = number + 1
        return _numbered(key, number)

    def admit(self, given: Key, update: Json, announced: bool) -> Json:
        """A backend's update of a call, as it is logged. `announced` is for v1's `tool_call`."""
        key, status = self.logged(given), update.get("status")
        if (known := self.get(key)) and self._is_another(key, update, announced):
            key, known = _numbered(given, self._reuses.get(given, 1) + 1), None
        update["toolCallId"] = key[2]
        if key in self.refused:
            update = as_refused(update)
            status = update.get("status")
        if "status" in update and regresses(known, status):  # the fold would ignore it
            del update["status"]
        return update

    def _is_another(self, key: Key, update: Json, announced: bool) -> bool:
        status = update.get("status")
        if announced and key not in self._this_turn:
            return True
        begins = status in ("pending", "in_progress") and bool(update.get("title"))
        return self[key] in FINAL_STATUSES and (begins or (announced and status != self[key]))

    def unfinished(self) -> list[Key]:
        return [key for key in self._this_turn if self[key] not in FINAL_STATUSES]

    def endings(self, keys: Iterable[Key], status: str) -> list[Draft]:
        """The final update of each item that will never go on, unless it has ended."""
        going = (key for key in dict.fromkeys(keys) if self.get(key) not in FINAL_STATUSES)
        return [Draft(_ending(key, status), child=key[0]) for key in going]


def _numbered(key: Key, number: int) -> Key:
    return (key[0], key[1], f"{key[2]}~{number}") if number > 1 else key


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
