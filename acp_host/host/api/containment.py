"""Keeps what a backend raises, `sys.exit` included, from ending more than its own work."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final

_inside: Final = ContextVar("contained", default=False)


@contextmanager
def contained() -> Iterator[None]:
    """Only an `Exception` or this task's cancellation leaves the block, or a task started in it."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    if not isinstance(factory := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(factory))
    was_inside = _inside.get()
    _inside.set(True)
    try:
        yield
    except BaseException as error:
        is_cancelled = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
        if isinstance(error, Exception) or is_cancelled:
            raise
        raise RuntimeError(repr(error)) from error
    finally:
        _inside.set(was_inside)


class _TaskFactory:
    """asyncio stops its loop when any task raises SystemExit, whoever waits for that task."""

    def __init__(self, earlier: Any) -> None:
        self._make = earlier or (lambda loop, work, **more: asyncio.Task(work, loop=loop, **more))

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, **more: Any) -> Any:
        if not _inside.get():
            return self._make(loop, work, **more)
        task = self._make(loop, _without_exit(work), **more)
        task.add_done_callback(lambda _: work.close())  # it may be cancelled before it begins
        return task


async def _without_exit(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except (SystemExit, KeyboardInterrupt, GeneratorExit) as error:
        raise RuntimeError(repr(error)) from error
