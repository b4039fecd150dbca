"""One run of an agent, for one client: the handshake, and which session each message is for.

A client's sessions share it, as they would without the host, so a login holds for all of them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Final, Protocol

from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.events import member
from acp_host.conversation.fold import is_id
from acp_host.protocol import errors, from_v1, to_v1
from acp_host.protocol.capabilities import Agent, Capabilities, Client
from acp_host.protocol.errors import RpcError
from acp_host.tasks import Tasks
from acp_host.toolkit import Peer
from acp_host.wrapping.link import MISSHAPEN, Link, OpenChannel, Receiver

LOGIN: Final = ("authenticate", "auth/login")  # in v1 and in v2
LOGOUT: Final = ("logout", "auth/logout")

_MAX_EARLY: Final = 10_000
_MAX_NAME: Final = 100
_FOR_REMOTE_CLIENTS: Final = ("_", "auth/status_update", asks.ELICITATION_COMPLETE)


def read_handshake(result: Json, nameless: tuple[str, ...]) -> Capabilities:
    """`nameless` is what to call an agent that does not say."""
    # Many v1 agents repeat whichever version they were asked for, so the shape decides.
    version = 2 if result.get("protocolVersion") == 2 and "info" in result else 1
    name = member(result, "info" if version > 1 else "agentInfo", "name")
    return Capabilities.read(version, result, (name[:_MAX_NAME],) if is_id(name) else nameless)


class Launcher(Protocol):
    def instance_for(self, peer: Peer | None) -> Instance:
        """The run of the agent that takes this client's next request."""

    def start(self, peer: Peer | None, client: Client | None = None) -> Instance:
        """A new run for a client, which `client` introduces in its place."""


class Instance:
    # Once `ready`:
    handshake: Json
    offered: Capabilities
    agent: Agent

    def __init__(
        self,
        names: tuple[str, ...],
        open_channel: OpenChannel,
        peer: Peer | None,
        timeout: float,
        tasks: Tasks,
        client: Client | None = None,
    ) -> None:
        self.link = Link(names[0], open_channel, self)
        self.peer = peer
        self.client = client or (peer.client if peer else Client())
        self.timeout = timeout
        self.routes: dict[str, Receiver] = {}  # by the agent's ID of a session or subagent session
        self.visits: dict[str, Receiver] = {}  # by the ID of a URL elicitation
        self.loaded: set[str] = set()  # the sessions that it holds in memory
        self.abandoned: set[str] = set()  # the sessions whose loading was withdrawn
        self.has_served = False  # a session
        self.pinned = False  # by a call outside any session, which it may remember in memory alone
        self.retired = False  # it gets no more sessions
        self.unset: dict[str, RpcError] = {}  # the standing requests that it refused
        self._names = names
        self._users = 0
        self._creating = 0
        self._early: list[tuple[str, Json]] = []
        self._early_calls: list[tuple[str, Json, Any]] = []  # with the client's results
        tasks.spawn(self.link.run())
        self.greeting = tasks.spawn(self._greet())

    @property
    def usable(self) -> bool:
        return self.link.alive and not self.retired

    async def ready(self) -> Capabilities:
        if not await asyncio.shield(self.greeting):
            raise await self.link.ended()
        return self.offered

    def hold(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        self._stop_if_unused()

    def retire(self) -> None:
        self.retired = True
        self._stop_if_unused()

    def _stop_if_unused(self) -> None:
        if not self._users and (self.retired or (self.has_served and not self.pinned)):
            self.link.stop()

    async def request(self, method: str, params: Json) -> Any:
        """Call a method that is about no open session, by the name that the agent has for it."""
        names = next((pair for pair in (LOGIN, LOGOUT) if method in pair), (method, method))
        if method in (*LOGIN, "providers/set"):
            self.link.redactor.add_payload([*map(params.get, ("_meta", "headers", "baseUrl"))])
        return await self.link.request(names[self.agent.version - 1], params)

    async def _greet(self) -> bool:
        """Ask for the client's own version first: then nothing is lost in translation."""
        first = self.client.version
        try:
            try:
                await self._initialize(first)
            except RpcError:
                if not self.link.alive:
                    raise
                await self._initialize(3 - first)
            else:
                if self.agent.version > first:
                    await self._initialize(2)
        except RpcError as error:
            self.link.stop(f"refused to initialize: {error.message}")
        except TimeoutError as error:
            self.link.stop(str(error))
        for name, (method, params) in [*self.peer.standing.items()] if self.peer else ():
            try:
                if self.link.alive:
                    await self.request(method, params)
            except RpcError as error:
                self.unset[name] = error
        return self.link.alive

    async def _initialize(self, version: int) -> None:
        # An agent that only knows v1 may answer a v2 request, and reads the v1 fields.
        params = self.client.as_params(1) | self.client.as_params(version)
        result = await self.link.request("initialize", params, timeout=self.timeout)
        if not isinstance(result, dict) or result.get("protocolVersion") not in (1, 2):
            raise RpcError(errors.UNSUPPORTED_VERSION, "it speaks neither ACP v1 nor v2")
        self.handshake, self.offered = result, read_handshake(result, self._names)
        assert self.offered.agent
        self.agent = self.offered.agent

    @contextmanager
    def creating(self) -> Iterator[None]:
        """Keep what the agent says of a new session before it has said which that is."""
        self._creating += 1
        try:
            yield
        finally:
            self._creating -= 1
            if not self._creating:
                self._early, self._early_calls = [], []

    async def deliver_early(self) -> None:
        early, self._early = self._early, []
        for method, params in early:
            with suppress(*MISSHAPEN):
                if work := self.notified(method, params):
                    await work

    # What the link receives.

    def notified(self, method: str, params: Json) -> Awaitable[None] | None:
        session_id = params.get("sessionId") if type(params) is dict else None
        relay = self.routes.get(session_id)  # type: ignore[arg-type]
        if method == asks.ELICITATION_COMPLETE:
            relay = self.visits.pop(str(member(params, "elicitationId")), relay)
        if relay:
            return relay.notified(method, params)
        if session_id is not None and self._creating:
            if len(self._early) < _MAX_EARLY:
                self._early.append((method, params))
        elif self.peer and method != "session/update":
            caller = self.peer.caller
            allowed = session_id is None and method.startswith(_FOR_REMOTE_CLIENTS)
            if "auth/" in method:  # the agent's account is the operator's
                allowed &= caller.role == "admin"
            if allowed or caller.local:
                self.peer.notify(method, params)
        return None

    def requested(self, method: str, params: Json) -> Callable[[], Awaitable[Any]]:
        if method == asks.ELICITATION and (cause := self.link.pending.get(params.get("requestId"))):
            # The client knows the host's request by the ID of its own.
            params = params | {"requestId": cause.client_request}
            if cause.session_id in self.routes:
                del params["requestId"]
                params["sessionId"] = cause.session_id
        session_id, peer = params.get("sessionId"), self.peer
        if session_id in self.routes:
            if method == asks.ELICITATION and "elicitationId" in params:
                self.visits[str(params["elicitationId"])] = self.routes[session_id]
            return self.routes[session_id].requested(method, params)
        local = peer is not None and peer.caller.local
        # While it opens a session, an agent may already read files, or ask to trust the folder.
        if session_id is not None and not (local and self._creating):
            raise errors.session_not_found(str(session_id))
        if method == asks.ELICITATION:
            offered = params.get("mode") in self.client.features
        else:
            offered = method.startswith("_") or (local and self.client.offers(method))
        if not (peer and peer.initialized and offered):
            raise errors.method_not_found(method)
        return partial(self._ask_early if session_id else peer.request, method, params)

    async def _ask_early(self, method: str, params: Json) -> Any:
        """There is no log to write to yet, so the call is kept for `early_calls`."""
        assert self.peer
        sent = params
        if method == asks.PERMISSION and self.agent.version < self.client.version:
            sent = from_v1.permission(params)
        elif method == asks.PERMISSION and self.agent.version > self.client.version:
            call = to_v1.permission_subject("question", params)
            sent = to_v1.omit(params, "title", "description", "subject") | {"toolCall": call}
        result = await self.peer.request(method, sent)
        if not method.startswith("fs/"):
            self._early_calls.append((method, params, result))
        return result

    def early_calls(self, session_id: str) -> list[tuple[str, Json]]:
        """Each method that the client answered before a session was made, and what to log of it."""
        return [
            (method, {"params": to_v1.omit(params, "sessionId"), "result": result})
            for method, params, result in self._early_calls
            if params["sessionId"] == session_id
        ]

    async def lost(self, error: RpcError) -> None:
        for relay in set(self.routes.values()):
            await relay.lost(error)
