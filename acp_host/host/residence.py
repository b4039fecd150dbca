"""A backend's stay in one session: from entering `Backend.open` to leaving it."""

import asyncio
from typing import Final

from acp_host.host.backend import Backend
from acp_host.host.session import Session
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.tasks import Signal, logger

CLOSE_DEADLINE: Final = 5.0


class Residence:
    """In a task of its own, because a task group must be left by the task that entered it."""

    def __init__(self, backend: Backend, session: Session) -> None:
        self.session = session
        self.ready = False
        self.ended = False
        self._closing = False
        self._error: BaseException | None = None
        self._changed = Signal()
        self._task = asyncio.create_task(self._stay(backend))

    async def opened(self) -> Session:
        await self._changed.until(lambda: self.ready or self.ended or self._closing)
        if not self.ready:
            cut_short = RpcError(INTERNAL_ERROR, "The backend was closed while it was starting")
            raise RpcError.describing(self._error or cut_short)
        return self.session

    async def close(self) -> None:
        self._closing = True
        self._changed.notify()
        if not self.ready:
            self._task.cancel()
        for _ in range(2):
            await asyncio.wait([self._task], timeout=CLOSE_DEADLINE)
            self._task.cancel()
        self.session.end()

    async def _stay(self, backend: Backend) -> None:
        try:
            async with backend.open(self.session) as self.session.resource:
                self.ready = True
                self._changed.notify()
                await self._changed.until(lambda: self._closing)
        except (Exception, SystemExit) as error:
            self._error = error
            if self.ready or RpcError.describing(error) is not error:
                logger.error("The backend failed in session %s", self.session.id, exc_info=error)
        finally:
            self.ended = True
            self._changed.notify()
