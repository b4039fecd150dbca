"""What produces an agent's output."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any

from acp_host.codec import Json
from acp_host.host.api import endings
from acp_host.host.api.peer import Peer
from acp_host.host.api.turn import Reply, Session, Turn
from acp_host.host.api.validation import awaitable
from acp_host.protocol.capabilities import Capabilities
from acp_host.protocol.errors import method_not_found


class Backend:
    """An agent that needs more than a function. Override `reply`, and whichever hooks you need.

    A hook that raises `RpcError` chooses the error that the client gets.
    """

    capabilities: Capabilities = Capabilities()
    config_options: Sequence[Json] = ()  # each with its default as `currentValue`
    commands: Sequence[Json] = ()
    cancel_deadline: float = 2.0  # seconds that a cancelled `reply` has to stop
    # For wrapped agents: `call` gets all that the host does not serve, and `open` a `RelaySession`.
    relays: bool = False
    is_served: bool = False  # set by `App`: its users may be on other machines
    resume_key: str = ""  # a turn is resumed only by a backend with the same name and this too

    @property
    def name(self) -> str:
        """Recorded with each session. A client lists the sessions that have had this name."""
        return type(self).__name__

    async def reply(self, turn: Turn) -> str | None:
        """Answer one prompt. Return a stop reason, or None for "end_turn"."""
        raise NotImplementedError(f"{type(self).__name__} has no reply method")

    async def resume(self, turn: Turn) -> str | None:
        """Go on with a turn whose host has stopped or died. Without this hook, the turn fails.

        `turn.session.history()` has what it did. Calls that were running have been ended.
        """
        raise endings.CRASHED

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        """Entered when the host starts, and left when it stops."""
        return nullcontext()

    def open(self, session: Session) -> AbstractAsyncContextManager[Any]:
        """Entered when a session is made or next has work, and left when it is freed.

        What it yields becomes `session.resource`. Lists and replays never open a session.
        """
        return nullcontext()

    async def configure(self, session: Session, config_id: str, value: str | bool) -> None:
        """A client is setting a config option to a valid value. Raise to refuse it."""

    async def initialize(self, peer: Peer) -> Capabilities:
        """A client has connected."""
        return self.capabilities

    async def login(self, peer: Peer, method_id: str) -> Json | None:
        """A client chose one of `Capabilities.auth_methods`."""
        return None

    async def logout(self, peer: Peer) -> Json | None:
        return None

    async def auth_status(self, peer: Peer) -> Json:
        return {"state": "unknown"}

    async def call(self, target: Session | Peer, method: str, params: Json) -> Any:
        """A `_`-prefixed method, or the cancelling of one tool call, terminal or subagent.

        The target is the session if `params` names one. A notification's result is ignored.
        """
        raise method_not_found(method)

    async def notified(self, target: Session | Peer, method: str, params: Json) -> None:
        """The same as a notification, for a backend that must tell the two apart."""
        await self.call(target, method, params)


class FunctionBackend(Backend):
    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    @property
    def name(self) -> str:
        name = getattr(self._reply, "__name__", type(self._reply).__name__)
        code = getattr(self._reply, "__code__", None)
        # Most are called that, so the file's name tells them apart.
        return Path(code.co_filename).stem if code and name == "reply" else name

    async def reply(self, turn: Turn) -> str | None:
        return await awaitable(self._reply(turn))
