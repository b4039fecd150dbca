"""Adopting all of a wrapped agent's sessions, as a client that opens each in turn."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final, Literal, NamedTuple

from acp_host._version import __version__
from acp_host.codec import Json
from acp_host.conversation import commands
from acp_host.host.client import adoption
from acp_host.host.client.agent_sessions import alias
from acp_host.host.client.connection import Connection
from acp_host.host.host import Host
from acp_host.host.session import belonging
from acp_host.protocol.agent_list import active_at
from acp_host.protocol.errors import METHOD_NOT_FOUND, RpcError
from acp_host.protocol.jsonrpc import Request
from acp_host.protocol.requests import NewSession
from acp_host.store import agents
from acp_host.store.errors import UnknownSessionError

# In v1 an agent gives whole diffs, which clients of both versions can show.
_INTRODUCTION: Final = {
    "protocolVersion": 1,
    "clientInfo": {"name": "acp-host import", "version": __version__},
    "clientCapabilities": {
        "session": {"configOptions": {"boolean": {}}},
        "_meta": {"terminal_output": True},
    },
}

Result = Literal[
    "adopted", "extended", "unchanged", "left deleted", "left in use", "left handed over", "failed"
]


class Outcome(NamedTuple):
    result: Result
    reason: str = ""  # for a failure


class Importer:
    def __init__(self, host: Host, connection: Connection) -> None:
        self._connection = connection
        self._changed = host.changed

    async def rows(self) -> list[Json]:
        """Oldest first: some agents count opening as activity, and so keep their order."""
        agent = self._connection.capabilities.agent
        if agent and agent.names and not (agent.can("list") and agent.can("load")):
            why = "cannot both list and replay its sessions, so there is nothing to import"
            raise RpcError(METHOD_NOT_FOUND, f"The agent {agent.names[0]} {why}")
        listed = self._connection.agent_sessions
        listed.importing = await listed.fetch({})
        return sorted(listed.importing.values(), key=active_at)

    async def take(self, row: Json) -> Outcome:
        names, agent_id = self._connection.peer.backend_names, row["sessionId"]
        known, taken = await self._connection.store.reading(
            lambda c: (agents.session_ids(c, names, [agent_id]), agents.in_use(c, [agent_id]))
        )
        session_id = known.get(agent_id) or (alias(names[0], agent_id) if taken else agent_id)
        try:
            if known:
                return Outcome(await self._extend(session_id, row))
            request = NewSession.read({"cwd": row["cwd"]}, lenient=True)
            async with adoption.session(self._connection, session_id, request, agent_id):
                return Outcome("adopted")
        except UnknownSessionError:
            return Outcome("left deleted")
        except RpcError as error:
            return Outcome("failed", error.message)
        finally:
            await self._changed.until(lambda: session_id not in self._connection.sessions)

    async def _extend(self, session_id: str, row: Json) -> Result:
        peer = self._connection.peer
        async with self._connection.sessions.open(session_id, peer.caller) as hosted:
            before = hosted.state.turns
            if before and 0 < active_at(row) <= hosted.state.updated_at:
                return "unchanged"
            if not await belonging.belongs(hosted, peer.backend_names):
                return "left handed over"
            if hosted.is_open or await hosted.is_open_elsewhere():
                return "left in use"
            with adoption.stand_in(self._connection, hosted) as attachment:
                await attachment.submit(commands.CatchUp(), wait=False)
            return "extended" if hosted.state.turns > before else "unchanged"


@asynccontextmanager
async def importer(host: Host) -> AsyncIterator[Importer]:
    async def ignore(frames: bytes, session_id: str | None) -> None:
        pass

    async with host, host.connect(ignore) as connection:
        await connection.receive(Request(1, "initialize", _INTRODUCTION))
        yield Importer(host, connection)
