"""What a client can ask of a session's owner. Each can travel as JSON to another process."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Final

from acp_host.codec import Json
from acp_host.conversation.facts import Held

KINDS: Final[dict[str, type[Command]]] = {}


@dataclass(frozen=True)
class Command:
    # No client sends such a command again, so it is retried while the database is away.
    must_arrive: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__] = cls

    def as_json(self, actor: str) -> Json:
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        return {"kind": type(self).__name__, "actor": actor, "fields": given}


def from_json(posted: Json) -> tuple[Command, str]:
    """The command, and who gave it."""
    return KINDS[posted["kind"]](**posted["fields"]), posted["actor"]


@dataclass(frozen=True)
class Prompt(Command):
    prompt: Held
    overtaken: bool = False  # by a cancel that was sent after it
    needs_turn: bool = False  # a steer that is to be turned down if no turn is running


@dataclass(frozen=True)
class Withdraw(Command):
    must_arrive = True
    prompt_ids: list[str]


@dataclass(frozen=True)
class Cancel(Command):
    must_arrive = True
    extra: Json = field(default_factory=dict)  # the request's `_meta` and unknown fields
    turn: int | None = None  # if it is meant for that turn alone


@dataclass(frozen=True)
class Answer(Command):
    must_arrive = True
    ask_id: str
    result: Any


@dataclass(frozen=True)
class Adjust(Command):
    """Record the directories and system prompt with which a client has opened the session."""

    settings: Json


@dataclass(frozen=True)
class Configure(Command):
    values: Json  # by option
    extra: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Retitle(Command):
    title: str | None


@dataclass(frozen=True)
class Forward(Command):
    """A method for the backend. It acts outside the log, so it is never tried twice."""

    method: str
    params: Json
    notification: bool


@dataclass(frozen=True)
class Rewind(Command):
    """Drop a prompt's turn, and all that follows."""

    prompt_id: str


class Prepare(Command):
    """Begin to open the session in a wrapped agent."""


class CatchUp(Command):
    """Take in the turns that a wrapped agent has had outside this host."""


class Close(Command):
    pass


class Archive(Command):
    pass


class Unarchive(Command):
    pass


class Delete(Command):
    pass
