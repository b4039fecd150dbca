"""The log's IDs for an agent's messages, tool calls, terminals, compactions and subagents.

An ID is kept as it is unless the log already has it for something else. That happens when an
agent counts from one again after a restart or in every turn, or gives two calls one ID.
"""

from typing import Final

from acp_host.codec import Json
from acp_host.conversation.events import objects

UNIQUE_ID: Final = 16  # characters; a shorter one may come from a counter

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
        self.sessions = self._logged["session"]

    def logged(self, kind: str, given: str) -> str:
        known = self._logged[kind]
        if given not in known:
            chosen = given
            # A reopened session goes on reporting its subagents, by the IDs that they had.
            is_same = kind == "session" and len(given) >= UNIQUE_ID
            while chosen in self._taken and not is_same:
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
            self._logged["message"].clear()

    def call_this_turn(self, given: str) -> str | None:
        return self._logged["tool_call"][given] if given in self._calls_this_turn else None

    def known(self, kind: str, given: str) -> str | None:
        return self._logged[kind].get(given)

    def renew(self, kind: str, given: str) -> str:
        """The agent is using an ID for something new."""
        if earlier := self._logged[kind].pop(given, None):
            self._taken.add(earlier)
        return self.logged(kind, given)

    def to_log(self, item: Json) -> Json:
        """Rewrite, in place, the IDs in one of the agent's updates or requests."""
        for field in item.keys() & _KINDS:
            if (given := item[field]) and isinstance(given, str):
                if field == "terminalId" and self._version == 1:  # most are the client's own
                    item[field] = self.known("terminal", given) or given
                else:
                    item[field] = self.logged(_KINDS[field], given)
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
