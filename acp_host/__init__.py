"""A durable, multi-client session layer for agents that speak the Agent Client Protocol."""

from acp_host._version import __version__

# Names load on first use, so that the relay and `--help` start without SQLAlchemy or `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from acp_host.conversation.events import Event
    from acp_host.conversation.fold import Entity
    from acp_host.guard import Limits
    from acp_host.host.api.backend import Backend
    from acp_host.host.api.caller import Caller
    from acp_host.host.api.output import ToolCall
    from acp_host.host.api.peer import Peer
    from acp_host.host.api.turn import Session, Steer, Turn
    from acp_host.host.host import Host
    from acp_host.host.policy.policy import Policy
    from acp_host.host.policy.rules import PermissionRequest
    from acp_host.protocol.capabilities import Capabilities
    from acp_host.protocol.errors import RpcError
    from acp_host.store.errors import ConflictError, StoreError, UnknownSessionError
    from acp_host.store.feed import FeedItem
    from acp_host.store.queries.search import Hit
    from acp_host.store.sessions import SessionInfo, SessionPage
    from acp_host.store.store import Store
    from acp_host.transports.asgi import App

__all__ = [
    "App",
    "Backend",
    "Caller",
    "Capabilities",
    "ConflictError",
    "Entity",
    "Event",
    "FeedItem",
    "Hit",
    "Host",
    "Limits",
    "Peer",
    "PermissionRequest",
    "Policy",
    "RpcError",
    "Session",
    "SessionInfo",
    "SessionPage",
    "Steer",
    "Store",
    "StoreError",
    "ToolCall",
    "Turn",
    "UnknownSessionError",
    "__version__",
]

_HOMES = {
    "conversation.events": ["Event"],
    "conversation.fold": ["Entity"],
    "host.api.backend": ["Backend"],
    "host.api.caller": ["Caller"],
    "host.api.output": ["ToolCall"],
    "host.api.peer": ["Peer"],
    "host.api.turn": ["Session", "Steer", "Turn"],
    "host.host": ["Host"],
    "host.policy.policy": ["Policy"],
    "host.policy.rules": ["PermissionRequest"],
    "protocol.capabilities": ["Capabilities"],
    "protocol.errors": ["RpcError"],
    "store.errors": ["ConflictError", "StoreError", "UnknownSessionError"],
    "store.feed": ["FeedItem"],
    "store.queries.search": ["Hit"],
    "store.sessions": ["SessionInfo", "SessionPage"],
    "store.store": ["Store"],
    "transports.asgi": ["App"],
    "guard": ["Limits"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"acp_host.{module}"), name)
        raise AttributeError(f"module 'acp_host' has no attribute {name!r}")
