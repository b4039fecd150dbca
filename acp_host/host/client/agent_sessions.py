"""The sessions that a wrapped agent has of its own, as it lists them."""

import asyncio
from functools import partial
from hashlib import sha256
from typing import Final

from acp_host.codec import Json, dumps
from acp_host.host.api.backend import Backend
from acp_host.host.api.peer import Peer
from acp_host.protocol.agent_list import every_page
from acp_host.protocol.errors import RpcError
from acp_host.tasks import Tasks, logger

_PATIENCE: Final = 5.0  # seconds that a client's list waits for the agent's


def alias(agent: str, agent_id: str) -> str:
    """The log's ID for an agent's session whose own ID names another session there."""
    return "sess_" + sha256(f"{agent}\0{agent_id}".encode()).hexdigest()[:20]


class AgentSessions:
    """One client's view of that list."""

    def __init__(self, backend: Backend, peer: Peer) -> None:
        self._request = partial(backend.call, peer, "session/list")
        self.importing: dict[str, Json] = {}  # so that no session needs a list of its own
        self._tasks = Tasks()
        self._fetches: dict[bytes, asyncio.Task[dict[str, Json]]] = {}  # by their params
        self._served: dict[bytes, dict[str, Json]] = {}  # the last, for its later pages

    async def fetch(self, params: Json) -> dict[str, Json]:
        return await every_page(self._request, params)

    async def promptly(self, params: Json, first_page: bool) -> dict[str, Json]:
        """None at all if the agent fails or is slow. Its late answer serves the next request."""
        key = dumps(params)
        if not first_page and key in self._served:
            return self._served[key]
        if key not in self._fetches:
            self._fetches[key] = self._tasks.spawn(self._or_none(params))
        task, rows = self._fetches[key], {}
        await asyncio.wait([task], timeout=_PATIENCE)
        if task.done():
            self._fetches.pop(key, None)
            rows = task.result()
        self._served = {key: rows}
        return rows

    async def close(self) -> None:
        await self._tasks.close()

    async def _or_none(self, params: Json) -> dict[str, Json]:
        try:
            return await self.fetch(params)
        except RpcError as error:
            logger.warning("The agent's own sessions are not listed: %s", error.message)
            return {}
