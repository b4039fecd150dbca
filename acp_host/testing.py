"""An in-memory client, for testing a backend with pytest."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from acp_host.codec import Json, dumps
from acp_host.conversation import asks
from acp_host.conversation.events import Event, text_block
from acp_host.conversation.fold import Entity, fold
from acp_host.host.api.backend import Backend
from acp_host.host.api.turn import Reply
from acp_host.host.client.connection import Connection
from acp_host.host.host import Host
from acp_host.protocol import jsonrpc
from acp_host.protocol.errors import RpcError
from acp_host.store.database import Location
from acp_host.store.sessions import load_tip
from acp_host.tasks import Signal


@dataclass(frozen=True, slots=True)
class Answer:
    """What a client saw of one turn."""

    stop_reason: str
    error: str | None
    updates: list[Json]

    @property
    def entities(self) -> list[Entity]:
        numbered = enumerate(self.updates, 1)
        return fold(Event(seq, 0, None, None, None, u, dumps(u)) for seq, u in numbered)

    @property
    def text(self) -> str:
        return "".join(e.text for e in self.entities if e.type == "agent_message")

    @property
    def tool_calls(self) -> list[Json]:
        return [entity.update for entity in self.entities if entity.type == "tool_call"]


class Client:
    """A v2 client. It records the questions that it is asked, and answers as its fields say."""

    session_id: str
    _connection: Connection

    def __init__(self, cwd: str) -> None:
        self.cwd = cwd
        self.updates: list[Json] = []
        self.questions: list[Json] = []
        # Whether to allow; or a function from the request to that, an option's ID, or None.
        self.allow: bool | Callable[[Json], bool | str | None] = False
        self.form: Mapping[str, Any] | None = None  # the answer to a form; None declines
        self._ids = count(1)
        self._responses: dict[jsonrpc.RequestId, jsonrpc.Response] = {}
        self._decoder = jsonrpc.LineDecoder()
        self._changed = Signal()
        self._failure: BaseException | None = None

    async def request(self, method: str, **params: Any) -> Any:
        """Call any method, and return its result or raise `RpcError`."""
        request_id = next(self._ids)
        await self._connection.receive(
            jsonrpc.parse(jsonrpc.request_frame(request_id, method, params))
        )
        await self._until(lambda: request_id in self._responses)
        response = self._responses.pop(request_id)
        if response.error:
            raise response.error
        return response.result

    async def new_session(self, **params: Any) -> str:
        result = await self.request("session/new", cwd=self.cwd, **params)
        self.session_id = str(result["sessionId"])
        return self.session_id

    async def resume(self, session_id: str) -> Answer:
        """Open a stored session in its own directory, and return its replay."""
        start, self.session_id = len(self.updates), session_id
        tip = await self._connection.store.reading(lambda conn: load_tip(conn, session_id))
        self.cwd, replay = tip.state.cwd, {"type": "start"}
        await self.request("session/resume", sessionId=session_id, cwd=self.cwd, replayFrom=replay)
        return Answer("", None, self.updates[start:])

    async def prompt(self, *content: str | Json, steer: bool = False) -> Answer:
        """Send text or content blocks, and wait for the end of the turn that takes them."""
        if not hasattr(self, "session_id"):
            await self.new_session()
        blocks = [text_block(item) if isinstance(item, str) else item for item in content]
        seen = len(self.updates)
        result = await self.request(
            "session/prompt",
            sessionId=self.session_id,
            prompt=blocks,
            delivery="steer" if steer else "queue",
        )
        start = await self.wait_for(lambda u: u.get("messageId") == result["messageId"], seen)
        end = await self.wait_for(lambda u: u.get("state") == "idle", start)
        idle = self.updates[end]
        error = RpcError.from_json(idle["error"]).message if "error" in idle else None
        return Answer(idle["stopReason"], error, self.updates[start : end + 1])

    async def wait_for(self, matches: Callable[[Json], object], start: int = 0) -> int:
        """The index in `updates` of the first match from `start` on, once there is one."""
        for index in count(start):
            await self._until(lambda: len(self.updates) > index)  # noqa: B023
            if matches(self.updates[index]):
                break
        return index

    async def configure(self, config_id: str, value: str | bool) -> None:
        if not hasattr(self, "session_id"):
            await self.new_session()
        typed = {"type": "boolean" if isinstance(value, bool) else "id", "value": value}
        await self.request(
            "session/set_config_option", sessionId=self.session_id, configId=config_id, **typed
        )

    async def cancel(self) -> None:
        await self._connection.receive(
            jsonrpc.Notification("session/cancel", {"sessionId": self.session_id})
        )

    async def _until(self, ready: Callable[[], bool]) -> None:
        await self._changed.until(lambda: self._failure is not None or ready())
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    async def _receive(self, frames: bytes, session_id: str | None) -> None:
        for message in self._decoder.feed(frames):
            if isinstance(message, jsonrpc.Response):
                self._responses[message.id] = message
            elif isinstance(message, jsonrpc.Request):
                self.questions.append(message.params)
                try:
                    answer = self._answer(message)
                except BaseException as error:  # `pytest.fail` raises no Exception
                    # Raised here, it would drop the connection and leave the test waiting.
                    self._failure, answer = error, asks.no_answer(message.method)
                await self._connection.receive(jsonrpc.Response(message.id, answer, None))
            elif isinstance(message, jsonrpc.Notification) and message.method == "session/update":
                self.updates.append(message.params["update"])
        self._changed.notify()
        await asyncio.sleep(0)

    def _answer(self, request: jsonrpc.Request) -> Json:
        if request.method != asks.PERMISSION:
            declined = self.form is None
            return (
                {"action": "decline"}
                if declined
                else {"action": "accept", "content": dict(self.form or {})}
            )
        choice = self.allow(request.params) if callable(self.allow) else self.allow
        if isinstance(choice, bool):
            wanted = "allow_once" if choice else "reject_once"
            offered = request.params["options"]
            choice = next((o["optionId"] for o in offered if o["kind"] == wanted), None)
        if choice is None:
            return asks.no_answer(asks.PERMISSION)
        return {"outcome": {"outcome": "selected", "optionId": choice}}


@asynccontextmanager
async def connect(
    backend: Backend | Reply | Host, *, db: Location | None = None, cwd: Location | None = None
) -> AsyncIterator[Client]:
    """A client of a running host, or of a new host for this backend.

    The database and the working directory are temporary unless they are given.
    """
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        if isinstance(backend, Host):
            host = backend
        else:
            host = await stack.enter_async_context(Host(backend, db or folder / "sessions.db"))
        client = Client(str(Path(cwd or folder).absolute()))
        client._connection = await stack.enter_async_context(host.connect(client._receive))
        info = {"name": "acp_host.testing", "version": "1"}
        forms: Json = {"elicitation": {"form": {}}}
        await client.request("initialize", protocolVersion=2, info=info, capabilities=forms)
        yield client
