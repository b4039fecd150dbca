"""Calls to this process's clients, made for a backend that runs in another process."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

import anyio

from acp_host.codec import Json
from acp_host.host.session import client_calls
from acp_host.protocol.errors import CANCELLED, RpcError
from acp_host.store import coordination
from acp_host.store.errors import StoreError

if TYPE_CHECKING:
    from acp_host.host.client.attachment import Attachment
    from acp_host.host.session.hosted import LiveSession

_RETRY_DELAY: Final = 0.25


class Errands:
    def __init__(self, live: "LiveSession") -> None:
        self._live = live
        self._taken: set[int] = set()
        self._running: dict[int, asyncio.Task[Any]] = {}
        self._terminals: dict[str, Attachment] = {}

    def update(self, wanted: dict[int, Json]) -> None:
        """Start the calls that are new in the inbox, and withdraw those that have left it."""
        for errand_id in self._running.keys() - wanted.keys():
            self._running[errand_id].cancel()
        for errand_id, errand in wanted.items():
            if errand_id not in self._taken:
                self._taken.add(errand_id)
                self._live.users += 1
                self._live.host.tasks.spawn(self._run(errand_id, errand))

    async def _run(self, errand_id: int, errand: Json) -> None:
        call = self._running[errand_id] = asyncio.create_task(self._call(errand))
        try:
            await asyncio.wait([call])
            withdrawn = {"error": RpcError(CANCELLED, "The request was withdrawn").as_json()}
            await self._reply(errand_id, withdrawn if call.cancelled() else call.result())
        finally:
            self._running.pop(errand_id).cancel()
            self._live.users -= 1
            self._live.host.release(self._live)

    async def _call(self, errand: Json) -> Json:
        method, params = errand["method"], errand["params"]
        terminal_id = client_calls.terminal_of(method, params)
        if terminal_id is None:
            attachment = client_calls.client_offering(self._live, method)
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

    async def _reply(self, errand_id: int, reply: Json) -> None:
        store, key = self._live.host.store, self._live.key
        while True:  # the client has acted, so the owner must learn of it even after an outage
            with suppress(StoreError):
                return await store.writing(
                    lambda conn: coordination.reply(store.database, conn, key, errand_id, reply)
                )
            await anyio.sleep(_RETRY_DELAY)
