"""Serving one client on this process's standard input and output."""

import asyncio
import os
import signal
import stat
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, Final

import anyio
import anyio.to_thread

from acp_host.tasks import logger

if TYPE_CHECKING:
    from acp_host.host.host import Host

_READ_SIZE: Final = 256 * 1024
_PIPE_SIZE: Final = 1024 * 1024

_reserved: Final = ContextVar("stdio_reserved", default=False)


class ReservedError(RuntimeError):
    """A backend's module began to serve while a command was importing it."""


@cache
def take_stdio() -> tuple[int, int]:
    """Move the protocol to private descriptors, out of reach of `print` and of child processes."""
    incoming, outgoing = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout.flush()  # what was printed earlier and is still buffered goes to stderr too
    sys.stdout = sys.stderr
    return incoming, outgoing


@contextmanager
def reserved() -> Iterator[None]:
    """Refuse `run_stdio` meanwhile: it would take the command's input and never return."""
    token = _reserved.set(True)
    try:
        yield
    finally:
        _reserved.reset(token)


def run_stdio(host: Host) -> None:
    if _reserved.get():
        raise ReservedError(
            "The backend's module calls run_stdio() when it is imported. "
            'Put that call under `if __name__ == "__main__":`'
        )
    run(_serve(host, *take_stdio()))


def run(main: Coroutine[Any, Any, None]) -> None:
    """Like `asyncio.run`, but a backend can neither end the process nor keep it alive."""
    loop = asyncio.new_event_loop()
    serving = loop.create_task(main)
    try:
        while not serving.done():
            try:
                loop.run_until_complete(serving)
            except SystemExit:
                if serving.done():
                    raise
                logger.exception("A callback called sys.exit(), and the host goes on")
        serving.result()
    finally:
        if left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=1))
        loop.close()


def stop_on_signals(
    host: Host, on_sigterm: Callable[[], Coroutine[Any, Any, None]] | None = None
) -> None:
    loop = asyncio.get_running_loop()
    # Windows has no such handlers, and only the main thread may set them.
    with suppress(NotImplementedError, RuntimeError, ValueError):
        loop.add_signal_handler(signal.SIGINT, lambda: host.tasks.spawn(host.stop()))
        loop.add_signal_handler(
            signal.SIGTERM, lambda: host.tasks.spawn((on_sigterm or host.stop)())
        )


async def _serve(host: Host, incoming: int, outgoing: int) -> None:
    async with host:
        stop_on_signals(host)
        await host.serve(read_chunks(incoming), Sink(outgoing).send)
        await host.changed.until(lambda: host.idle or host.stopping)


def _is_pollable(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return sys.platform != "win32" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))


async def read_chunks(fd: int) -> AsyncIterator[bytes]:
    pollable = _is_pollable(fd)
    with suppress(ConnectionError):
        while True:
            if pollable:
                await anyio.wait_readable(fd)
                try:
                    data = os.read(fd, _READ_SIZE)
                except BlockingIOError:
                    continue
            else:
                data = await _read_in_thread(fd)
            if not data:
                return
            yield data


async def _read_in_thread(fd: int) -> bytes:
    """For a terminal, a file or Windows. The thread is a daemon, so that it cannot delay exit."""
    loop = asyncio.get_running_loop()
    done: asyncio.Queue[bytes] = asyncio.Queue()

    def read() -> None:
        data = b""
        with suppress(OSError):
            data = os.read(fd, _READ_SIZE)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.put_nowait, data)

    threading.Thread(target=read, daemon=True).start()
    return await done.get()


class Sink:
    """Writes to a descriptor without ever blocking the event loop."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        # Non-blocking mode is shared with every duplicate, and stderr must stay blocking.
        self._pollable = _is_pollable(fd) and not os.path.sameopenfile(fd, 2)
        if self._pollable:
            os.set_blocking(fd, False)
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):  # a larger pipe means fewer wake-ups
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if not self._pollable:
                written = await anyio.to_thread.run_sync(
                    os.write, self._fd, rest, abandon_on_cancel=True
                )
            else:
                try:
                    written = os.write(self._fd, rest)
                except BlockingIOError:
                    written = 0
                    await anyio.wait_writable(self._fd)
            rest = rest[written:]
