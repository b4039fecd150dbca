"""`SdkAgent`: an agent class written on the official Python SDK, run in the host's process."""

import asyncio
import os
from annotationlib import Format
from collections.abc import Callable
from inspect import signature
from typing import Any, Final

from acp_host.toolkit import Json, Peer, Redactor, dumps_text, loads
from acp_host.wrapping import START_TIMEOUT, AgentBackend, Channel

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
        self.readable, self.writable = asyncio.Event(), asyncio.Event()

    async def send(self, message: Json) -> None:
        if self.closed:
            raise ConnectionError("The host has closed the connection")
        self.to_host += dumps_text(message).encode() + b"\n"
        self.readable.set()
        if len(self.to_host) >= _BUFFER_SIZE:
            self.writable.clear()
            await self.writable.wait()

    async def receive(self) -> Json | None:
        return await self.to_agent.get()

    async def close(self) -> None:
        self.closed = True
        self.readable.set()
        self.writable.set()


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
        if not transport.closed:
            await transport.readable.wait()
        transport.readable.clear()
        data = bytes(transport.to_host)
        transport.to_host.clear()
        transport.writable.set()
        return data

    def write(self, frame: bytes) -> None:
        for line in frame.splitlines():
            self._transport.to_agent.put_nowait(loads(line))

    async def close(self) -> tuple[int | None, str]:
        # Not awaited to its end: an agent that ignores cancellation would never let it finish.
        await asyncio.wait([asyncio.create_task(self._connection.close())], timeout=_CLOSE_DEADLINE)
        return None, ""
