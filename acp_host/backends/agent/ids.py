"""The log's IDs for an agent's messages, tool calls, terminals, compactions and subagents.

An ID is kept as it is unless the log already has it for something else. That happens when an
agent counts from one again after a restart, or in every turn.
"""

from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation.events import objects

_KINDS: Final = {
    "messageId": "message",
    "senderMessageId": "message",
    "recipientMessageId": "message",
    "toolCallId": "tool_call",
    "terminalId": "terminal",
    "compactionId": "compaction",
    "sessionId": "session",
    "senderSessionId": "session",
    "recipientSessionId": "session",
}
# The fields whose objects refer to other things. Raw input and output are the agent's own.
_HOLDERS: Final = ("content", "background", "state", "subject", "toolCall")


class Ids:
    def __init__(self, taken: set[str], version: int) -> None:
        self._taken = taken
        self._version = version
        self._logged: dict[str, dict[str, str]] = {kind: {} for kind in _KINDS.values()}
        self._next_suffix: dict[str, int] = {}
        self._this_turn: set[str] = set()
        self._calls_this_turn: set[str] = set()
        self.messages = self._logged["message"]
        self.sessions = self._logged["session"]

    def logged(self, kind: str, given: str) -> str:
        known = self._logged[kind]
        if given not in known:
            chosen = given
            while chosen in self._taken:
                number = self._next_suffix[given] = self._next_suffix.get(given, 1) + 1
                chosen = f"{given}~{number}"
            known[given] = chosen
            self._this_turn.add(chosen)
            if kind == "tool_call":
                self._calls_this_turn.add(given)
        return known[given]

    def begin_turn(self) -> None:
        self._taken |= self._this_turn
        self._this_turn, self._calls_this_turn = set(), set()
        if self._version == 1:  # v1 cannot go back to a message of an earlier turn
            self.messages.clear()

    def announce_call(self, given: Any) -> None:
        """A v1 agent begins a tool call: a new one, even if an earlier turn had its ID."""
        if given not in self._calls_this_turn:
            self._logged["tool_call"].pop(given, None)

    def to_log(self, item: Json) -> Json:
        """Rewrite, in place, the IDs in one of the agent's updates or requests."""
        for field in item.keys() & _KINDS:
            clients_own = field == "terminalId" and self._version == 1
            if item[field] and isinstance(item[field], str) and not clients_own:
                item[field] = self.logged(_KINDS[field], item[field])
        for field in item.keys() & _HOLDERS:
            for inner in objects(item[field] if isinstance(item[field], list) else [item[field]]):
                self.to_log(inner)
        return item

    def to_agent(self, params: Json) -> Json:
        """A client's params, with the IDs that the agent knows."""
        result = dict(params)
        for field in params.keys() & _KINDS:
            known = self._logged[_KINDS[field]].items()
            result[field] = next((own for own, id_ in known if id_ == params[field]), params[field])
        return result
