"""`SdkAgent`: an agent class written on the official Python SDK, run in the host's process."""

import asyncio
import os
from annotationlib import Format
from collections.abc import Callable
from inspect import signature
from typing import Any, Final

from acp_host.codec import Json, dumps, loads
from acp_host.tasks import Signal
from acp_host.toolkit import Peer, Redactor
from acp_host.wrapping.backend import START_TIMEOUT, AgentBackend
from acp_host.wrapping.link import Channel

_BUFFER_SIZE: Final = 64 * 1024
_CLOSE_DEADLINE: Final = 2.0


class SdkAgent(AgentBackend):
    """`make_agent` is a v1 or v2 agent class, or a function that returns a new agent.

    Each client gets an agent of its own, as it would get a process of its own.
    """

    def __init__(
        self, make_agent: Callable[[], object], *, start_timeout: float = START_TIMEOUT
    ) -> None:
        if not callable(make_agent):
            raise TypeError("Give SdkAgent the agent's class, or a function that makes an agent")
        super().__init__(start_timeout)
        self._make_agent = make_agent

    @property
    def name(self) -> str:
        maker = getattr(self._make_agent, "func", self._make_agent)  # of a `partial`
        return getattr(maker, "__name__", type(maker).__name__)

    async def open_channel(self, peer: Peer | None, redactor: Redactor) -> Channel:
        redactor.add_environment(os.environ)
        return _InProcess(self._make_agent())


def _is_v2(agent: Any) -> bool:
    inherited = any(base.__module__.startswith("acp.experimental.v2") for base in type(agent).mro())
    # As text, because an annotation may name something that is imported only for type checkers.
    return (
        inherited
        or "info" in signature(agent.initialize, annotation_format=Format.STRING).parameters
    )


class _Transport:
    """The SDK's end. Messages pass as JSON text, so neither side can change the other's."""

    def __init__(self) -> None:
        self.to_agent: asyncio.Queue[Json | None] = asyncio.Queue()
        self.to_host = bytearray()
        self.closed = False
        self.changed = Signal()

    async def send(self, message: Json) -> None:
        if self.closed:
            raise ConnectionError("The host has closed the connection")
        self.to_host += dumps(message) + b"\n"
        self.changed.notify()
        await self.changed.until(lambda: len(self.to_host) < _BUFFER_SIZE or self.closed)

    async def receive(self) -> Json | None:
        return await self.to_agent.get()

    async def close(self) -> None:
        self.closed = True
        self.changed.notify()


class _InProcess:
    def __init__(self, agent: Any) -> None:
        self._transport = _Transport()
        self._connection: Any
        if _is_v2(agent):
            from acp.experimental import v2

            self._connection = v2.AgentSideConnection(agent, self._transport)
        else:
            from acp.agent.connection import AgentSideConnection

            self._connection = AgentSideConnection(
                lambda _: agent, self._transport, use_unstable_protocol=True
            )

    async def read(self) -> bytes:
        transport = self._transport
        await transport.changed.until(lambda: transport.to_host or transport.closed)
        data = bytes(transport.to_host)
        transport.to_host.clear()
        transport.changed.notify()
        return data

    def write(self, frame: bytes) -> None:
        for line in frame.splitlines():
            self._transport.to_agent.put_nowait(loads(line))

    async def close(self) -> tuple[int | None, str]:
        # Not awaited to its end: an agent that ignores cancellation would never let it finish.
        await asyncio.wait([asyncio.create_task(self._connection.close())], timeout=_CLOSE_DEADLINE)
        return None, ""
