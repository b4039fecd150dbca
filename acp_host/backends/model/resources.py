"""What the model backend holds open for one session: providers, and MCP servers."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Final

from acp_host.backends.model.providers import OLLAMA_WINDOW, Endpoint
from acp_host.toolkit import Redactor, Session

if TYPE_CHECKING:
    from pydantic_ai.models import Model

    from acp_host.backends.model.mcp_servers import McpServer


# One thread, because two that import the same packages can see them half made.
LOADER: Final = ThreadPoolExecutor(1, "acp-host-model")


@dataclass(slots=True)
class Choice:
    """The model for a turn. None is the agent's own."""

    model: Model | None
    window: int | None
    endpoint: Endpoint | None = None
    server_cuts: bool = False  # a request that is too long, and says nothing


class Resources:
    """One session's connections. Each is made when a turn first needs it."""

    def __init__(self, session: Session, stack: AsyncExitStack, env: Mapping[str, str]) -> None:
        self.secrets = Redactor()
        for name, value in [*session.env.items(), *env.items()]:
            if name.endswith("API_KEY"):
                self.secrets.add_key(value.strip())
        self.media_refused_until: dict[str, int] = {}  # a sequence number, by model
        self._session = session
        self._stack = stack
        self._env = env
        self._choices: dict[str, Choice] = {}
        self._servers: list[McpServer] = []

    async def connect(self, name: str, window: int | None) -> Choice:
        if name not in self._choices:
            endpoint = Endpoint.find(name, self._env)
            self.secrets.add_arguments([endpoint.url])
            model, http = await off_loop(endpoint.connect)
            self._stack.push_async_callback(http.aclose)
            served, cuts = await endpoint.served_window(http)
            window = min(window, served) if window and served and cuts else window or served
            self._choices[name] = Choice(
                model, window or (OLLAMA_WINDOW if cuts else None), endpoint, cuts
            )
        return self._choices[name]

    async def mcp_servers(self) -> list[McpServer]:
        if self._session.mcp_servers and not self._servers:
            await off_loop(lambda: import_module(f"{__package__}.mcp_servers"))
            from acp_host.backends.model.mcp_servers import McpServer, close_all

            session = self._session
            self._servers = [McpServer(each, session, self.secrets) for each in session.mcp_servers]
            self._stack.push_async_callback(close_all, self._servers)
        return self._servers


async def off_loop[T](work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(LOADER.submit(work))
