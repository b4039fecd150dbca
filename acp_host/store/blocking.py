"""An async object for synchronous callers, on an event loop in a thread of its own."""

import inspect
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial, wraps
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal


@contextmanager
def opened(target: AbstractAsyncContextManager[object]) -> Iterator[Any]:
    with start_blocking_portal() as portal:
        with portal.wrap_async_context_manager(target) as entered:
            yield _Blocking(portal, entered)
        portal.call(portal.stop, True)  # another thread may still be following


class _Blocking:
    def __init__(self, portal: BlockingPortal, target: object) -> None:
        self._portal = portal
        self._target = target

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if inspect.isasyncgenfunction(member):
            return wraps(member)(lambda *args, **named: self._iterate(member(*args, **named)))
        if inspect.iscoroutinefunction(member):
            return wraps(member)(
                lambda *a, **named: self._portal.call(partial(member, *a, **named))
            )
        return member

    def _iterate(self, items: AsyncGenerator[Any]) -> Iterator[Any]:
        async def following() -> Any:
            return await anext(items, self)

        try:
            while (item := self._portal.call(following)) is not self:
                yield item
        finally:
            with suppress(RuntimeError):  # it has been closed, with all that it ran
                self._portal.call(items.aclose)
