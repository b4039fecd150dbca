"""The client's MCP servers, as tools for the model."""

import asyncio
import logging
import re
import socket
import subprocess
import sys
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from typing import Any, Final, TextIO, cast
from urllib.parse import urlsplit

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import DEFAULT_INHERITED_ENV_VARS, stdio_client
from mcp.client.streamable_http import streamable_http_client
from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed

from acp_host.backends.model.content import Item, identifier, simplest, to_model
from acp_host.toolkit import (
    Json,
    Redactor,
    RpcError,
    Session,
    Turn,
    dumps_text,
    is_loopback,
    member,
    objects,
    omit,
    supervised,
    typed,
    without_controls,
)

_START_SECONDS: Final = 60
# What a server needs to work on this machine and network. Keys are not among it.
_INHERITED: Final = re.compile(
    r"(?i:(https?|all|no)_proxy)|NODE_EXTRA_CA_CERTS|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|TMPDIR|TE?MP|LANG|LC_\w+|TZ|XDG_\w+_(HOME|DIR)"
)
_CHOICES: Final = ("anyOf", "oneOf", "allOf")
_STDERR_READ: Final = 65_536
_STDERR_SHOWN: Final = 1000

# The library logs whatever a server sends that it cannot parse, credentials and all.
for _name in ("mcp.client", "mcp.shared"):
    if not logging.getLogger(_name).level:
        logging.getLogger(_name).setLevel(logging.CRITICAL)


async def close_all(servers: Iterable[McpServer]) -> None:
    await asyncio.gather(*(server.close() for server in servers))


class McpServer:
    """Started at the first turn, kept for the session, and started again if it has died."""

    def __init__(self, config: Json, session: Session, secrets: Redactor) -> None:
        self.name = str(config.get("name"))
        self._config = config
        self._session = session
        self._secrets = secrets
        pairs = objects(config.get("headers" if "url" in config else "env"))
        self._settings = {str(pair.get("name")): str(pair.get("value")) for pair in pairs}
        secrets.add_credentials(self._settings.items())
        secrets.add_arguments([str(config.get("url", ""))])
        self._stderr = b""
        self._pipe: socket.socket | None = None
        self._client: Client | None = None
        self._task: asyncio.Task[None] | None = None
        self._told = False

    async def tools(self, turn: Turn) -> list[Tool[Any]]:
        """Its tools as they are now. If it cannot be reached: none, and the user is told."""
        while True:
            was_running = self._client is not None
            try:
                async with asyncio.timeout(_START_SECONDS):
                    listed = await _list_tools(self._client or await self._start())
            except Exception as error:
                await self.close()
                if was_running:
                    continue
                if not self._told:
                    self._told = True
                    await turn.tell(
                        f"The MCP server {self.name} did not start, so its tools are missing. "
                        f"Check its settings. {self._describe(error)}"
                    )
                return []
            self._told = False
            return list(map(self._tool, listed))

    async def _start(self) -> Client:
        await self.close()
        started: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        # In a task of its own, because a connection must be left by the task that entered it.
        self._task = asyncio.create_task(self._stay_connected(started))
        self._client = await started
        return self._client

    async def close(self) -> None:
        self._client = None
        if task := self._task:
            if not task.cancelling():  # a second cancel would cut short the ending of its process
                task.cancel()
            await asyncio.wait([task])
            self._task = None

    async def _stay_connected(self, started: asyncio.Future[Client]) -> None:
        try:
            async with AsyncExitStack() as stack:
                client = await stack.enter_async_context(Client(self._transport(stack), cache=None))
                started.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            if not started.done():
                started.set_exception(error)
        finally:
            self._client = None

    def _transport(self, stack: AsyncExitStack) -> Any:
        if self._config.get("type") == "sse":
            return sse_client(self._config["url"], self._settings)
        if url := self._config.get("url"):
            http = httpx2.AsyncClient(
                headers=self._settings,
                timeout=httpx2.Timeout(30, read=None),
                trust_env=not is_loopback(urlsplit(url).hostname),
            )
            stack.push_async_callback(http.aclose)
            return streamable_http_client(url, http_client=http, max_sse_event_size=None)
        env = self._session.env
        inherited = {
            n: v
            for n, v in env.items()
            if n in DEFAULT_INHERITED_ENV_VARS or _INHERITED.fullmatch(n)
        }
        argv = [self._config["command"], *(self._config.get("args") or ())]
        stderr: object = subprocess.DEVNULL
        if sys.platform != "win32":
            # Its stderr doubles as its lifeline, which breaks however the host ends.
            self._pipe, stderr = map(stack.enter_context, socket.socketpair())
            self._pipe.setblocking(False)
            self._stderr, loop = b"", asyncio.get_running_loop()
            loop.add_reader(self._pipe, self._read_stderr)
            stack.callback(loop.remove_reader, self._pipe)
            stack.callback(self._read_stderr)
            argv = supervised(argv[0], argv, lifeline=2)
        process = StdioServerParameters(
            command=argv[0], args=argv[1:], env=inherited | self._settings, cwd=self._session.cwd
        )
        return stdio_client(process, errlog=cast(TextIO, stderr))

    def _read_stderr(self) -> None:
        with suppress(OSError):  # there is nothing to read, or it is closed
            if self._pipe:
                self._stderr = (self._stderr + self._pipe.recv(_STDERR_READ))[-_STDERR_READ:]

    def _tool(self, tool: types.Tool) -> Tool[Any]:
        async def call(**arguments: Any) -> str | list[Item]:
            return await self._call(tool.name, arguments)

        hints = tool.annotations or types.ToolAnnotations()
        display = {
            "title": f"{self.name}: {tool.title or tool.name}",
            "kind": "read" if hints.read_only_hint else "other",
        }
        name = identifier(f"{self.name}__{tool.name}")
        return Tool.from_schema(
            call, name, tool.description, _as_object(tool.input_schema), metadata={"acp": display}
        )

    async def _call(self, name: str, arguments: Json) -> str | list[Item]:
        try:
            if self._client is None:
                raise ConnectionError("It has stopped")
            result = await self._client.call_tool(name, arguments)
        except Exception as error:
            raise ToolFailed(
                f"The MCP server {self.name} failed. {self._describe(error)}"
            ) from None
        blocks = [block.model_dump(mode="json", by_alias=True) for block in result.content]
        items = to_model(blocks)
        if not items and result.structured_content is not None:
            items = [dumps_text(result.structured_content)]
        # Before the model sees it, so that the model cannot repeat a credential either.
        items = [self._secrets.clean(item) if isinstance(item, str) else item for item in items]
        if result.is_error:
            raise ToolFailed("\n".join(i for i in items if isinstance(i, str)) or "The tool failed")
        return simplest(items) or "(no output)"

    def _describe(self, error: Exception) -> str:
        self._read_stderr()
        redactor = Redactor()  # nothing acts on this text, so every setting can be hidden
        redactor.add_servers([self._config])
        stderr = redactor.clean(without_controls(self._stderr.decode(errors="replace"))).strip()
        cause = redactor.clean(RpcError.describing(error).message)
        if isinstance(error, TimeoutError):
            cause = f"It did not answer in {_START_SECONDS} seconds."
        return f"{cause}\n\n{stderr[-_STDERR_SHOWN:]}".strip()


async def _list_tools(client: Client) -> list[types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    page = await client.list_tools()
    tools, cursors = list(page.tools), set[str | None]([None])
    while page.next_cursor not in cursors:  # an empty one is a cursor too
        cursors.add(page.next_cursor)
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _as_object(schema: Json) -> Json:
    """Providers refuse a choice at the top. This takes any branch, and the server checks."""
    choices = {name: schema[name] for name in _CHOICES if name in schema}
    if not choices:
        return schema
    properties = dict(typed(schema, "properties", dict) or {})
    for branch in (each for branches in choices.values() for each in objects(branches)):
        branch = (
            member(schema, *str(branch.get("$ref")).split("/")[1:]) if "$ref" in branch else branch
        )
        for name, given in (typed(branch, "properties", dict) or {}).items():
            earlier = properties.get(name, given)
            properties[name] = given if earlier == given else {"anyOf": [earlier, given]}
    rule = f"{schema.get('description', '')} The arguments must also fit: {dumps_text(choices)}"
    return omit(schema, *_CHOICES) | {
        "type": "object",
        "properties": properties,
        "description": rule.strip(),
    }
