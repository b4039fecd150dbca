"""Whether a turn goes on in another host, once its own has stopped or died."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Final

from acp_host.codec import Json
from acp_host.conversation.config import accepts
from acp_host.conversation.state import State

MAX_CRASHES: Final = 3  # as the turn itself may be what kills its hosts
MAX_RESUMES: Final = 50


class Verdict(Enum):
    RESUME = auto()
    LEAVE = auto()  # for a host with the right backend
    END = auto()


def verdict(state: State, by: str | None, options: Iterable[Json], is_stale: bool) -> Verdict:
    """`by` and `options` are of the backend that could take the turn."""
    turn = state.resumable
    if not turn or is_stale or turn["resumed"] >= MAX_RESUMES:
        return Verdict.END
    if turn["resumed"] - turn["suspended"] >= MAX_CRASHES:
        return Verdict.END
    chosen = state.config
    fits = all(accepts(o, chosen[o["configId"]]) for o in options if o["configId"] in chosen)
    return Verdict.RESUME if fits and turn["by"] == by else Verdict.LEAVE
