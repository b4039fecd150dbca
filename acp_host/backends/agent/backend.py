"""What every wrapped agent has in common, whether it is a process or an object."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import anyio

from acp_host.backends.agent.instance import Handshake, Instance
from acp_host.backends.agent.link import Channel
from acp_host.backends.agent.session import AgentSession
from acp_host.backends.redaction import Redactor
from acp_host.codec import Json
from acp_host.host.backend import Backend
from acp_host.host.peer import Peer
from acp_host.host.turn import Session, Turn
from acp_host.protocol.capabilities import Capabilities
from acp_host.protocol.errors import RpcError
from acp_host.tasks import Tasks, logger


class AgentBackend(Backend):
    # All that is promised while the agent has never been heard from.
    capabilities = Capabilities(
        content=frozenset(), system_prompt=frozenset(), additional_directories=False
    )

    def __init__(self, start_timeout: float) -> None:
        self.start_timeout = start_timeout
        self._current: dict[Peer, Instance] = {}
        self._logins: WeakSet[Instance] = WeakSet()
        self._tasks = Tasks()

    async def open_channel(self, peer: Peer | None, redactor: Redactor) -> Channel:
        """Start the agent for a client."""
        raise NotImplementedError

    async def handshake(self, peer: Peer) -> Handshake:
        """The agent's answer to this client's `initialize`."""
        return await self.instance_for(peer).ready()

    def start(self, peer: Peer | None) -> Instance:
        opening = partial(self.open_channel, peer)
        return Instance(self.name, opening, peer, self.start_timeout, self._tasks)

    def instance_for(self, peer: Peer | None) -> Instance:
        """The run of the agent that takes this client's next request."""
        if peer is None or peer.closed.is_set():
            instance = self.start(peer)
            instance.retired = True
            return instance
        earlier = self._current.get(peer)
        if earlier and earlier.usable and earlier.client == peer.client:
            return earlier
        if earlier:
            earlier.retire()
        else:
            self._tasks.spawn(self._retire_after(peer))
        self._current[peer] = self.start(peer)
        return self._current[peer]

    async def _retire_after(self, peer: Peer) -> None:
        await peer.closed.wait()
        self._current.pop(peer).retire()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await self._tasks.join(timeout=5)  # every client has gone, so each run is ending
                await self._tasks.close()

    async def initialize(self, peer: Peer) -> Capabilities:
        try:
            offered = (await self.handshake(peer)).capabilities
        except RpcError as error:
            logger.warning("%s", error.message)
            return self.capabilities  # enough to list and replay; a prompt gets the error
        methods = [usable for m in offered.auth_methods if (usable := self.auth_method(peer, m))]
        # A v1 client takes stdio servers for granted, and must still be able to open its sessions.
        mcp = offered.mcp | {"stdio"} if peer.client.version == 1 else offered.mcp
        return replace(offered, auth_methods=methods, mcp=mcp)

    def auth_method(self, peer: Peer, method: Json) -> Json | None:
        """The agent's way to log in as the client should see it, or None if it cannot work."""
        return method if method.get("type") == "agent" else None

    @asynccontextmanager
    async def open(self, session: Session) -> AsyncIterator[AgentSession]:
        agent = AgentSession(session, self.instance_for)
        try:
            await agent.connect()
            yield agent
        finally:
            await agent.disconnect()

    async def reply(self, turn: Turn) -> str:
        agent: AgentSession = turn.session.resource
        return await agent.reply(turn)

    async def configure(self, session: Session, config_id: str, value: str | bool) -> None:
        await session.resource.configure(config_id, value)

    async def login(self, peer: Peer, method_id: str) -> Json | None:
        async with self._running(peer) as instance:
            method = "authenticate" if instance.handshake.version == 1 else "auth/login"
            result: Json | None = await instance.link.request(method, {"methodId": method_id})
            instance.logged_in = True  # it may know that in memory alone, so it is kept running
            self._logins.add(instance)
            return result

    async def logout(self, peer: Peer) -> Json | None:
        async with self._running(peer) as instance:
            method = "logout" if instance.handshake.version == 1 else "auth/logout"
            result: Json | None = await instance.link.request(method, {})
            # A run that has been replaced may still serve some of this client's sessions.
            for other in [each for each in self._logins if each.peer is peer]:
                if other is not instance and other.link.alive:
                    await other.link.request(method, {})
            return result

    async def auth_status(self, peer: Peer) -> Json:
        status: Json = await self.call(peer, "auth/status", {})
        return status

    async def call(self, target: Session | Peer, method: str, params: Json) -> Any:
        if isinstance(target, Session):
            return await target.resource.call(method, params, notification=False)
        async with self._running(target) as instance:
            return await instance.link.request(method, params)

    async def notified(self, target: Session | Peer, method: str, params: Json) -> None:
        if isinstance(target, Session):
            await target.resource.call(method, params, notification=True)
        else:
            async with self._running(target) as instance:
                instance.link.notify(method, params)

    @asynccontextmanager
    async def _running(self, peer: Peer) -> AsyncIterator[Instance]:
        instance = self.instance_for(peer)
        instance.hold()
        try:
            await instance.ready()
            yield instance
        finally:
            instance.release()
