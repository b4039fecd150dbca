"""Taking up a turn whose host has stopped or died."""

from hashlib import sha256
from time import time
from typing import NamedTuple

from acp_host.codec import Json, dumps
from acp_host.conversation import resuming
from acp_host.conversation.fold import Key
from acp_host.conversation.resuming import Verdict
from acp_host.conversation.state import State
from acp_host.host.api.backend import Backend
from acp_host.host.cluster.node import Node
from acp_host.protocol import from_v1
from acp_host.store import history
from acp_host.store.append import Tip
from acp_host.store.database import Connection
from acp_host.store.log import event_at


class Resumption(NamedTuple):
    prompt: list[Json]
    actor: str | None
    before: int  # the last event before the turn
    unstarted: list[Key]  # the calls that certainly have not run
    ended: list[Key]
    alive_at: int


def digest(backend: Backend) -> str | None:
    """None unless it resumes. A subclass with a `reply` of its own needs its own hook too."""
    nearest = next(c for c in type(backend).__mro__ if vars(c).keys() & {"reply", "resume"})
    if nearest is Backend or "resume" not in vars(nearest):
        return None
    return sha256(dumps([backend.name, backend.resume_key])).hexdigest()[:16]


def verdict(node: Node, state: State, beat: int | None) -> Verdict:
    """`beat` is the last of the host that had the turn."""
    age = abs(time() - max(beat or 0, state.at) / 1000)
    is_stale = age > (node.wait if state.only_waits else node.unattended)
    options = from_v1.config_options([*node.backend.config_options])
    return resuming.verdict(state, node.resumes, options, is_stale)


async def plan(node: Node, tip: Tip, leftovers: list[Key], beat: int | None) -> Resumption | None:
    state = tip.state
    # An imported turn has gone on, or may yet, where it came from.
    if verdict(node, state, beat) is not Verdict.RESUME or state.resumable["seq"] <= tip.imported:
        return None

    def read(conn: Connection) -> Resumption:
        seq, statuses = state.resumable["seq"], history.statuses(conn, tip.key)
        message, going = event_at(conn, tip.key, seq + 1), [*leftovers, *state.background]
        pending = [key for key in leftovers if statuses.get(key, "") == "pending"]
        unstarted = [key for key in pending if key not in state.background]
        ended = [key for key in dict.fromkeys(going) if key not in unstarted]
        prompt, alive_at = message.update["content"], beat or state.at
        return Resumption(prompt, message.actor, seq - 1, unstarted, ended, alive_at)

    return await node.store.reading(read)
