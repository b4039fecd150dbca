"""What every wrapped agent has in common, whether it is a process or an object."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Final
from weakref import WeakSet

import anyio

from acp_host.codec import Json
from acp_host.host.api.relay_session import RelaySession
from acp_host.protocol.capabilities import Capabilities, Client
from acp_host.protocol.errors import RpcError
from acp_host.tasks import Tasks, logger
from acp_host.toolkit import Backend, Peer, Redactor, Session, Turn
from acp_host.wrapping.handshakes import KeptHandshake
from acp_host.wrapping.instance import LOGIN, LOGOUT, Instance
from acp_host.wrapping.link import Channel
from acp_host.wrapping.session import AgentSession

START_TIMEOUT: Final = 600.0  # the first `npx` run downloads the agent
_PATIENCE: Final = 5.0  # seconds for the agent to answer, when an older answer is at hand
_PROVIDERS: Final = ("providers/set", "providers/disable")


class AgentBackend(Backend):
    """Relays an agent that speaks ACP. Override `open_channel` to say how it is reached."""

    identity: object = None  # which agent it is. If set, its answer to `initialize` is kept
    relays = True
    cancel_deadline = 30.0
    quiet = 10.0  # seconds of silence that end the work which a v1 agent began by itself

    def __init__(self, start_timeout: float = START_TIMEOUT) -> None:
        self.start_timeout = start_timeout
        self._current: dict[Peer, Instance] = {}
        self._instances: WeakSet[Instance] = WeakSet()
        self._tasks = Tasks()

    @property
    def nameless(self) -> tuple[str, ...]:
        """What the log may call the agent if it gives no name, best first."""
        return (self.name,)

    async def open_channel(self, peer: Peer | None, redactor: Redactor) -> Channel:
        """Start the agent for a client."""
        raise NotImplementedError(f"{type(self).__name__} has no open_channel method")

    def revision(self, peer: Peer) -> object:
        """All that the agent's answer to `initialize` may depend on, besides the client."""
        return None

    def auth_method(self, peer: Peer, method: Json) -> Json | None:
        """The agent's way to log in as the client should see it, or None if it cannot work."""
        return None if method.get("type") == "terminal" else method

    # The rest is for the host.

    def _kept(self, peer: Peer | None) -> KeptHandshake | None:
        if peer is None or self.identity is None:
            return None
        return KeptHandshake(self.identity, self.revision(peer), peer.client)

    async def _handshake(self, peer: Peer) -> Capabilities:
        kept = self._kept(peer)
        earlier, is_current = kept.read(self.nameless) if kept else (None, False)
        if earlier is None:
            return await self.instance_for(peer).ready()
        if not is_current:
            with suppress(RpcError, TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    return await self.instance_for(peer).ready()
        return earlier

    def start(self, peer: Peer | None, client: Client | None = None) -> Instance:
        def keep(greeting: asyncio.Task[bool]) -> None:
            greeted = not client and not greeting.cancelled() and greeting.result()
            if greeted and (kept := self._kept(peer)):
                kept.write(instance.handshake)

        opening = partial(self.open_channel, peer)
        instance = Instance(self.nameless, opening, peer, self.start_timeout, self._tasks, client)
        instance.greeting.add_done_callback(keep)
        self._instances.add(instance)
        return instance

    def instance_for(self, peer: Peer | None) -> Instance:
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
            offered = await self._handshake(peer)
        except RpcError as error:
            logger.warning("%s", error.message)
            # Enough to list and replay. A prompt gets the error.
            return Capabilities.read(peer.client.version, {}, ())
        methods = [usable for m in offered.auth_methods if (usable := self.auth_method(peer, m))]
        return replace(offered, auth_methods=methods)

    @asynccontextmanager
    async def open(self, session: Session) -> AsyncIterator[AgentSession]:
        assert isinstance(session, RelaySession)
        agent = AgentSession(session, self, self.quiet)
        try:
            await agent.open()
            yield agent
        finally:
            await agent.close()

    async def reply(self, turn: Turn) -> str:
        agent: AgentSession = turn.session.resource
        return await agent.reply(turn)

    async def call(self, target: Session | Peer, method: str, params: Json) -> Any:
        if isinstance(target, Session):
            return await target.resource.call(method, params)
        async with self._running(target) as instance:
            result = await instance.request(method, params)
            self._keep_standing(target, instance, method, params)
            if method in (*LOGOUT, *_PROVIDERS):
                # A run that has been replaced may still serve some of this client's sessions.
                for other in [each for each in self._instances if each.peer is target]:
                    if other is not instance and other.link.alive and other.greeting.done():
                        await other.request(method, params)
            return result

    def _keep_standing(self, peer: Peer, instance: Instance, method: str, params: Json) -> None:
        """Or a restarted agent would send the user's work to its default provider, unnoticed."""
        standing = peer.standing
        if method in (*LOGIN, *LOGOUT, *_PROVIDERS):
            name = f"provider {params.get('providerId')}" if method in _PROVIDERS else "login"
            standing.pop(name, None)
            instance.unset.pop(name, None)
            # A login without a payload may open a browser, so only the user repeats that.
            if method in _PROVIDERS or (method in LOGIN and params.get("_meta")):
                standing[name] = method, params

    async def notified(self, target: Session | Peer, method: str, params: Json) -> None:
        if isinstance(target, Session):
            await target.resource.notify(method, params)
        else:
            async with self._running(target) as instance:
                instance.link.notify(method, params)

    @asynccontextmanager
    async def _running(self, peer: Peer) -> AsyncIterator[Instance]:
        instance = self.instance_for(peer)
        instance.hold()
        instance.pinned = True
        try:
            await instance.ready()
            yield instance
        finally:
            instance.release()
