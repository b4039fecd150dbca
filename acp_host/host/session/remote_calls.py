"""Calls to this process's clients, made for a backend that runs in another process."""

import asyncio
from contextlib import ExitStack, suppress
from typing import Any, Final

import anyio

from acp_host.codec import Json
from acp_host.host.session import client_calls
from acp_host.host.session.shared import SharedSession, Subscriber
from acp_host.protocol.errors import CANCELLED, RpcError
from acp_host.store import coordination
from acp_host.store.errors import StoreError

_RETRY_DELAY: Final = 0.25


class RemoteCalls:
    def __init__(self, shared: SharedSession) -> None:
        self._shared = shared
        self._taken: set[int] = set()
        self._running: dict[int, asyncio.Task[Any]] = {}
        self._terminals: dict[str, Subscriber] = {}

    def update(self, wanted: dict[int, Json]) -> None:
        """Start the calls that are new in the inbox, and withdraw those that have left it."""
        for call_id in self._running.keys() - wanted.keys():
            self._running[call_id].cancel()
        for call_id, asked in wanted.items():
            if call_id not in self._taken:
                self._taken.add(call_id)
                (use := ExitStack()).enter_context(self._shared.in_use())
                self._shared.tasks.spawn(self._run(call_id, asked, use))

    async def _run(self, call_id: int, asked: Json, use: ExitStack) -> None:
        call = self._running[call_id] = asyncio.create_task(self._call(asked))
        try:
            await asyncio.wait([call])
            withdrawn = {"error": RpcError(CANCELLED, "The request was withdrawn").as_json()}
            await self._reply(call_id, withdrawn if call.cancelled() else call.result())
        finally:
            self._running.pop(call_id).cancel()
            use.close()

    async def _call(self, asked: Json) -> Json:
        method, params = asked["method"], asked["params"]
        terminal_id = client_calls.terminal_of(method, params)
        if terminal_id is None:
            attachment = client_calls.client_offering(self._shared, method)
        else:
            attachment = self._terminals.get(terminal_id)
        try:
            result = await client_calls.call_client(attachment, method, params)
        except RpcError as error:
            return {"error": error.as_json()}
        if attachment and method == "terminal/create" and isinstance(result, dict):
            self._terminals[str(result.get("terminalId"))] = attachment
        elif method == "terminal/release":
            self._terminals.pop(terminal_id or "", None)
        return {"result": {"result": result}}

    async def _reply(self, call_id: int, reply: Json) -> None:
        store, key = self._shared.store, self._shared.key
        while True:  # the client has acted, so the owner must learn of it even after an outage
            with suppress(StoreError):
                return await store.writing(
                    lambda conn: coordination.reply(store.database, conn, key, call_id, reply)
                )
            await anyio.sleep(_RETRY_DELAY)
