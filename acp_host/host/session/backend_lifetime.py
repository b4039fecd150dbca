"""Keeps the backend open, inside `Backend.open`, while this process owns a session."""

import asyncio
from collections.abc import Awaitable
from typing import Final

from acp_host.host.api.backend import Backend
from acp_host.host.api.containment import contained
from acp_host.host.api.secrets import described
from acp_host.host.api.turn import Session
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.tasks import Signal, Tasks, logger

CLOSE_DEADLINE: Final = 5.0


class BackendLifetime:
    def __init__(self, backend: Backend, tasks: Tasks) -> None:
        self._backend = backend
        self._tasks = tasks
        self._current: _Opening | None = None

    @property
    def is_closed(self) -> bool:
        return self._current is None

    @property
    def has_failed(self) -> bool:
        return self._current is not None and self._current.ended

    @property
    def session(self) -> Session | None:
        """The session, once the backend has opened it."""
        current = self._current
        return current.session if current and current.ready and not current.ended else None

    def open(self, session: Session) -> None:
        self._current = _Opening(self._backend, session)

    def opened(self) -> Awaitable[Session]:
        assert self._current
        return self._current.opened()

    def abandon(self) -> None:
        """Close it without waiting, as it may be stuck."""
        current, self._current = self._current, None
        if current:
            current.session.end()
            self._tasks.spawn(current.close())

    async def close(self) -> None:
        current, self._current = self._current, None
        if current:
            await asyncio.wait([self._tasks.spawn(current.close())])


class _Opening:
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
            raise described(self._error or cut_short)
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
            with contained():
                async with backend.open(self.session) as self.session.resource:
                    self.ready = True
                    self._changed.notify()
                    await self._changed.until(lambda: self._closing)
        except Exception as error:
            self._error = error
            if self.ready or RpcError.describing(error) is not error:
                logger.error("The backend failed in session %s", self.session.id, exc_info=error)
        finally:
            self.ended = True
            self._changed.notify()
