"""One run of an agent, for one client: the handshake, and which session each message is for.

A client's sessions share it, as they would without the host, so a login holds for all of them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from acp_host.backends.agent.link import Link, OpenChannel
from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.host.peer import Peer
from acp_host.protocol import errors
from acp_host.protocol.capabilities import Capabilities, Client, advertises
from acp_host.protocol.errors import RpcError
from acp_host.tasks import Tasks

if TYPE_CHECKING:
    from acp_host.backends.agent.relay import Relay

# The host makes its own fork points, and takes no skill blocks in prompts.
_NOT_OFFERED: Final = ("cursors", "skills")
_MAX_EARLY: Final = 10_000
_SESSIONLESS: Final = ("_", "auth/status_update", "elicitation/complete")


@dataclass(frozen=True, slots=True)
class Handshake:
    """An agent's answer to `initialize`."""

    result: Json

    @property
    def version(self) -> int:
        # Many v1 agents repeat whichever version they were asked for, so the shape decides.
        return 2 if self.result.get("protocolVersion") == 2 and "info" in self.result else 1

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities.read(self.version, self.result)

    def can(self, action: str) -> bool:
        """Whether it can "load", "resume" or "close" a session."""
        if self.version > 1:
            return action != "load"
        path = ("loadSession",) if action == "load" else ("sessionCapabilities", action)
        return advertises(self.result, "agentCapabilities", *path)


class Instance:
    handshake: Handshake  # once `ready`

    def __init__(
        self, name: str, open_channel: OpenChannel, peer: Peer | None, timeout: float, tasks: Tasks
    ) -> None:
        self.link = Link(name, open_channel, self)
        self.peer = peer
        self.client = peer.client if peer else Client()
        self.timeout = timeout
        self.routes: dict[str, Relay] = {}  # by the agent's ID of a session or subagent session
        self.loaded: set[str] = set()  # the sessions that it holds in memory
        self.logged_in = False
        self.spare = True  # it has yet to open a session
        self.retired = False  # it gets no more sessions
        self._users = 0
        self._creating = 0
        self._early: list[tuple[str, Json]] = []
        tasks.spawn(self.link.run())
        self.greeting = tasks.spawn(self._greet())

    @property
    def usable(self) -> bool:
        return self.link.alive and not self.retired

    async def ready(self) -> Handshake:
        if not await asyncio.shield(self.greeting):
            raise await self.link.ended()
        return self.handshake

    def hold(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        self._stop_if_unused()

    def retire(self) -> None:
        self.retired = True
        self._stop_if_unused()

    def _stop_if_unused(self) -> None:
        if not self._users and (self.retired or not (self.spare or self.logged_in)):
            self.link.stop()

    async def _greet(self) -> bool:
        """Ask for the client's own version first: then nothing is lost in translation."""
        first = self.client.version
        try:
            try:
                self.handshake = await self._initialize(first)
            except RpcError:
                if not self.link.alive:
                    raise
                self.handshake = await self._initialize(3 - first)
            else:
                if self.handshake.version > first:
                    self.handshake = await self._initialize(2)
        except RpcError as error:
            self.link.stop(f"refused to initialize: {error.message}")
        return self.link.alive

    async def _initialize(self, version: int) -> Handshake:
        # An agent that only knows v1 may answer a v2 request, and reads the v1 fields.
        params = self.client.as_params(1, _NOT_OFFERED)
        params |= self.client.as_params(version, _NOT_OFFERED)
        result = await self.link.request("initialize", params, timeout=self.timeout)
        if not isinstance(result, dict) or result.get("protocolVersion") not in (1, 2):
            raise RpcError(errors.UNSUPPORTED_VERSION, "it speaks neither ACP v1 nor v2")
        return Handshake(result)

    @contextmanager
    def creating(self) -> Iterator[None]:
        """Keep what the agent says of a new session before it has said which that is."""
        self._creating += 1
        try:
            yield
        finally:
            self._creating -= 1
            if not self._creating:
                self._early = []

    async def deliver_early(self) -> None:
        early, self._early = self._early, []
        for method, params in early:
            if work := self.notified(method, params):
                await work

    # What the link receives.

    def notified(self, method: str, params: Json) -> Awaitable[None] | None:
        session_id = params.get("sessionId")
        if relay := self.routes.get(session_id):  # type: ignore[arg-type]
            return relay.notified(method, params)
        if session_id is None:
            # A client is told nothing before the answer to its own `initialize`.
            greeted = self.peer and self.peer.initialized
            if self.peer and greeted and method.startswith(_SESSIONLESS):
                self.peer.notify(method, params)
        elif self._creating and len(self._early) < _MAX_EARLY:
            self._early.append((method, params))
        return None

    def requested(self, method: str, params: Json) -> Callable[[], Awaitable[Any]]:
        if method == asks.ELICITATION and (cause := self.link.pending.get(params.get("requestId"))):
            # The client knows the host's request by the ID of its own.
            params = params | {"requestId": cause.client_request}
            if cause.session_id in self.routes:
                del params["requestId"]
                params["sessionId"] = cause.session_id
        if (session_id := params.get("sessionId")) is not None:
            if session_id not in self.routes:
                raise errors.session_not_found(str(session_id))
            return self.routes[session_id].requested(method, params)
        offered = method == asks.ELICITATION and params.get("mode") in self.client.features
        if not (self.peer and self.peer.initialized and (offered or method.startswith("_"))):
            raise errors.method_not_found(method)
        return partial(self.peer.request, method, params)

    async def lost(self, error: RpcError) -> None:
        for relay in set(self.routes.values()):
            await relay.lost(error)
