"""What the handlers of a client's requests know of its connection."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from acp_host.host.api.peer import Peer
from acp_host.host.client.agent_sessions import AgentSessions
from acp_host.host.client.attachment import Attachment
from acp_host.host.client.call import Call
from acp_host.host.cluster.node import Node
from acp_host.host.session.hosted import HostedSession
from acp_host.host.session.registry import Registry
from acp_host.protocol import errors
from acp_host.protocol.capabilities import Agent, Capabilities
from acp_host.protocol.dialect import Dialect
from acp_host.protocol.dialect_v1 import V1Dialect
from acp_host.protocol.jsonrpc import Notification, Request
from acp_host.store import agents
from acp_host.store.errors import UnknownSessionError


class ClientState(ABC):
    def __init__(self, node: Node, sessions: Registry, peer: Peer) -> None:
        self.host_id = node.id
        self.backend = node.backend
        self.policy = node.policy
        self.store = node.store
        self.sessions = sessions
        self.peer = peer
        self.version = 0  # until `initialize` succeeds
        self.capabilities = Capabilities()  # as offered to this client
        self.backend_agent: Agent | None = None  # whole, where `capabilities` has less of it
        self.attachments: dict[str, Attachment] = {}  # by session, once it has been answered
        self.forking = asyncio.Lock()  # so that one client's forks leave room for another's
        self.agent_sessions = AgentSessions(node.backend, peer)

    @property
    def lenient(self) -> bool:
        """Whether a wrapped agent, and not the host, judges what this client sends."""
        return self.backend.relays and self.peer.caller.local

    async def is_taken(self, session_id: str) -> bool:
        """Whether the log has a session of this ID, or once had."""
        return bool(await self.store.reading(lambda conn: agents.in_use(conn, [session_id])))

    async def can_see(self, session_id: str) -> bool:
        with suppress(UnknownSessionError):
            if session_id not in self.attachments:
                async with self.sessions.open(session_id, self.peer.caller):
                    pass
            return True
        return False

    def dialect_for(self, session_id: str) -> Dialect:
        dialect, agent = V1Dialect if self.version == 1 else Dialect, self.backend_agent
        return dialect(session_id, self.peer.client, agent.version if agent else None)

    def attached(self, session_id: str) -> Attachment:
        if (attachment := self.attachments.get(session_id)) is None:
            raise errors.not_opened(session_id)
        return attachment

    def attach(self, hosted: HostedSession) -> Attachment:
        dialect, listed = self.dialect_for(hosted.id), self.agent_sessions.importing
        return Attachment(hosted, self.peer, dialect, self.attachments, listed)

    @abstractmethod
    def open(self, message: Request | Notification) -> Call:
        """Begin a call, which counts as in progress until it is answered."""

    @abstractmethod
    def apart(self, call: Call, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        """Finish a call without holding up the session's later messages."""
