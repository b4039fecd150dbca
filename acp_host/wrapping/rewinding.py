"""Rewinding an agent's own session, in a run of the agent that does nothing else.

The adapters rewind only for a JetBrains AIR client, and say other things to one. So the run that
serves the editor is never introduced as one.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation.events import member
from acp_host.conversation.fold import NOT_HISTORY, Entity
from acp_host.host.api.relay_session import RelaySession
from acp_host.protocol import errors
from acp_host.protocol.capabilities import Client, advertises, air_capabilities, air_meta
from acp_host.protocol.errors import RpcError
from acp_host.protocol.held_back import AIR_REWIND, UPDATES
from acp_host.protocol.requests import ADAPTERS_REWIND
from acp_host.wrapping.instance import Instance
from acp_host.wrapping.replayed import Replay


class _Rewinder(Client):
    def as_params(self, version: int) -> Json:
        offered = {"session": {"cursors": {}, "rewind": {}}, "_meta": air_meta([AIR_REWIND])}
        name = "clientCapabilities" if version == 1 else "capabilities"
        return super().as_params(version) | {name: offered}


CLIENT: Final = _Rewinder(version=1)


class _Reader:
    """Takes in a replay, and the cursors that stand before its prompts."""

    def __init__(self) -> None:
        self.replay = Replay()
        self.cursors: dict[object, str] = {}  # by the ID of the prompt

    def notified(self, method: str, params: Json) -> None:
        update = params["update"] if method == "session/update" else {}
        if advertises(update, "capabilities", "rewind"):
            if member(update, "anchor", "position") == "before":
                self.cursors[update["anchor"].get("messageId")] = update["cursorId"]
        elif update and update["sessionUpdate"] not in (*UPDATES, *NOT_HISTORY):
            self.replay.add(params, of_subagent=False)

    def requested(self, method: str, params: Json) -> Callable[[], Awaitable[Any]]:
        raise errors.method_not_found(method)

    async def lost(self, error: RpcError) -> None:
        pass


async def cut(
    helper: Instance,
    session: RelaySession,
    agent_id: str,
    kept: list[Entity],
    dropped: list[Entity],
) -> bool:
    """Returns whether the agent's session now has none of what was dropped."""
    link, named = helper.link, {"sessionId": agent_id}
    helper.routes[agent_id] = reader = _Reader()
    try:
        await helper.ready()
        if not helper.agent.can("load"):
            return False
        is_v1 = helper.agent.version == 1
        params = session.extra | named | {"cwd": session.cwd, "mcpServers": []}
        params |= {} if is_v1 else {"replayFrom": {"type": "start"}}
        await link.request(
            "session/load" if is_v1 else "session/resume", params, timeout=helper.timeout
        )
        first = reader.replay.first_of(dropped, kept)
        if first == len(reader.replay.turns):  # it never got them, or was rewound before a crash
            return True
        cursor = first is not None and reader.cursors.get(reader.replay.turns[first].prompt_id)
        if not cursor:
            return False
        is_air = AIR_REWIND in air_capabilities(helper.handshake.get("_meta"))
        with suppress(RpcError):
            method, params = (
                ADAPTERS_REWIND if is_air else "session/rewind",
                named | {"cursorId": cursor},
            )
            return (
                member(await link.request(method, params, timeout=helper.timeout), "rewound")
                is not False
            )
        return False
    except TimeoutError:
        return False
    finally:
        helper.retire()
        await link.ended()  # so that it has saved the session before another run loads it
