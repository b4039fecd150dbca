"""The fields of the host's own events. Writers are checked against these, and so is an import."""

from collections.abc import Callable
from typing import Any, Final, NotRequired, TypedDict

from acp_host.codec import Json
from acp_host.conversation.events import Fact

FIELDS: Final[dict[str, Any]] = {}  # each kind's type


class Created(TypedDict):
    cwd: str
    owner: NotRequired[str | None]
    forkedFrom: NotRequired[str | None]


class Settings(TypedDict, total=False):
    """Each replaces the session's setting of that name."""

    additionalDirectories: list[str] | None
    systemPrompt: Json | None
    backend: str | None
    declared: str | None  # a digest of the backend's options and commands
    chosen: Json  # the values of options, those that are not offered just now included
    configs: Json  # the same for each earlier backend
    setup: Json  # the rest of a wrapped agent's answer to opening the session


class Held(TypedDict):
    promptId: str
    prompt: list[Json]
    host: str  # the sender's
    key: NotRequired[str | None]  # for retries
    meta: NotRequired[Json]
    extra: NotRequired[Json]  # the request's unknown fields
    backend: NotRequired[str]  # the sender's, if there was background work
    steer: NotRequired[bool]  # the running turn may take it


class Dropped(TypedDict):
    promptId: str
    reason: str  # cancelled, withdrawn, expired or forked


class Inserted(TypedDict):
    promptId: str
    key: NotRequired[str | None]
    resumableBy: NotRequired[str]  # a digest of the kind of backend that could go on with it


class Steered(TypedDict):
    """The running turn has taken a held prompt, whose user message follows."""

    promptId: str


class Rewound(TypedDict):
    """The conversation no longer has what lies between `seq` and this event."""

    cursorId: str
    seq: int  # where the first dropped turn began
    turns: int  # how many it drops


class Asked(TypedDict):
    askId: str
    method: str
    params: Json


class Answered(TypedDict):
    askId: str
    result: Any


class Notified(TypedDict):
    """The operator's hook is being told that a question waits."""

    askId: str


class Note(TypedDict):
    """A backend's private state."""

    noteId: str
    value: Any


class Child(TypedDict):
    """An update of a subagent's session."""

    sessionId: str
    update: Json


class Adopted(TypedDict):
    """Follows the turns that were taken from an agent's replay."""

    agent: str
    turns: int
    activeAt: NotRequired[int]  # as the agent's list has it


class Relayed(TypedDict):
    """A message between a client and a wrapped agent that is no update."""

    to: str  # "agent" or "client"
    method: str
    params: NotRequired[Any]
    result: NotRequired[Any]
    error: NotRequired[Any]


class Moved(TypedDict):
    cwd: str


class Reopened(TypedDict):
    """The backend has the session open again, so its running totals may begin anew."""

    fresh: bool  # they certainly do


class Interrupted(TypedDict):
    """The updates up to the next state are the host's, for work whose outcome nobody reported."""

    aliveAt: NotRequired[int]  # the last heartbeat of the host that was doing it


class Redacted(TypedDict):
    """Text was removed from earlier events. Nothing here may help to guess it."""

    events: list[list[int]]  # the first and the last sequence number of each stretch


def _writer[**P](kind: str, fields: Callable[P, object]) -> Callable[P, Json]:
    def write(*_: P.args, **given: P.kwargs) -> Json:
        return {"sessionUpdate": kind, **given}

    FIELDS[kind] = fields
    return write


created = _writer(Fact.CREATED, Created)
settings = _writer(Fact.SETTINGS, Settings)
held = _writer(Fact.HELD, Held)
dropped = _writer(Fact.DROPPED, Dropped)
inserted = _writer(Fact.INSERTED, Inserted)
steered = _writer(Fact.STEERED, Steered)
rewound = _writer(Fact.REWOUND, Rewound)
asked = _writer(Fact.ASKED, Asked)
answered = _writer(Fact.ANSWERED, Answered)
notified = _writer(Fact.NOTIFIED, Notified)
note = _writer(Fact.NOTE, Note)
adopted = _writer(Fact.ADOPTED, Adopted)
relayed = _writer(Fact.RELAYED, Relayed)
moved = _writer(Fact.MOVED, Moved)
reopened = _writer(Fact.REOPENED, Reopened)
interrupted = _writer(Fact.INTERRUPTED, Interrupted)
redacted = _writer(Fact.REDACTED, Redacted)
FIELDS[Fact.CHILD] = Child  # which `events.wrap` writes
