"""The note that ties a session in the log to a wrapped agent's own session."""

from typing import Any, Final, NamedTuple

from acp_host.codec import Json
from acp_host.conversation import facts
from acp_host.conversation.fold import is_id

# Format 0001 has one note of this name, for whichever agent had the session last.
NOTE_PREFIX: Final = "acp_host/agent"


class AgentNote(NamedTuple):
    session: str  # a fork has a copy of the note, but the agent's session stays with this one
    agent: str
    id: str  # the agent's ID for the session
    turns: int  # how many of the log's turns the agent has in its context
    rewinds: int = 0  # how many of the log's rewinds it has followed

    @classmethod
    def read(cls, value: Any) -> AgentNote | None:
        fields = value if isinstance(value, dict) else {}
        session, agent, agent_id, turns, rewinds = map(fields.get, cls._fields)
        if isinstance(agent, list) and len(agent) == 2:  # format 0001: the program, and its name
            agent = agent[0] if agent[1] == "None" else agent[1]
        if is_id(session) and is_id(agent) and is_id(agent_id) and type(turns) is int:
            return cls(session, agent, agent_id, turns, rewinds if type(rewinds) is int else 0)
        return None

    def as_fact(self) -> Json:
        return facts.note(noteId=note_name(self.agent), value=self._asdict())


def note_name(agent: str) -> str:
    return f"{NOTE_PREFIX}/{agent}"
