"""The background host: serves editors' relays on a unix socket, until it has been idle for long.

It listens on a socket of its own, and its address (see `relay`) is a link to that. So a host that
is out of date can leave the address to a new one, finish its work, and still be told to stop.
"""

import asyncio
import faulthandler
import logging
import os
import pickle
import shutil
import socket
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Final

import anyio

from acp_host.codec import dumps
from acp_host.store.errors import StoreError
from acp_host.tasks import Tasks, first_of
from acp_host.transports import relay, stdio
from acp_host.transports.background_launch import Plan
from acp_host.transports.background_sources import Sources

if TYPE_CHECKING:
    from acp_host.host.host import Host

_START_DEADLINE: Final = 120.0
_EXIT_DEADLINE: Final = 5.0
_PARTING: Final = 2.0
_ACCEPT_RETRY_DELAY: Final = 1.0
_SOCKET_CHECK_INTERVAL: Final = 0.25
_MAX_LOG_BYTES: Final = 8 * 1024 * 1024
_LOG_CHECK_INTERVAL: Final = 30.0

logger = logging.getLogger("acp_host.background")


def main() -> None:
    """Standard input is a socket to the first editor's relay, and standard output is the log."""
    started_ns = time.time_ns()
    faulthandler.enable()
    faulthandler.dump_traceback_later(_START_DEADLINE, exit=True)
    logging.basicConfig(format="%(asctime)s [%(process)d] %(name)s %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    incoming, log = stdio.take_stdio()
    os.close(log)
    first = socket.socket(fileno=incoming)
    plan, address = pickle.loads(relay.receive_frame(first))
    try:
        stdio.run(_Server(plan.make_host(), plan, Path(address), started_ns).run(first))
    except (Exception, SystemExit) as error:
        explained = isinstance(error, StoreError) or hasattr(error, "exit_code")
        logger.error("Failed: %s", error, exc_info=not explained)
        reason = str(error) if explained else f"{error!r}. See {plan.log}"
        answer = bytes([getattr(error, "exit_code", 1)]) + reason.encode(errors="replace")
        with suppress(OSError):  # it is closed if the host did start
            first.sendall(relay.frame(relay.FAILURE + answer))
    # A backend's threads must not keep the process for ever.
    deadline = threading.Timer(_EXIT_DEADLINE, os._exit, [1])
    deadline.daemon = True
    deadline.start()


class _Server:
    def __init__(self, host: Host, plan: Plan, address: Path, started_ns: int) -> None:
        self._host = host
        self._plan = plan
        self._address = address
        self._started_ns = started_ns
        self._path = address.with_name(f"{os.urandom(8).hex()}{relay.SOCKET_SUFFIX}")
        self._clients = Tasks()
        self._arrivals = 0
        self._editors = 0
        self._outdated = False

    async def run(self, first: socket.socket) -> None:
        host, plan = self._host, self._plan
        host.info |= {"kind": "background", "socket": str(self._path), "log": str(plan.log)}
        async with host:
            stdio.stop_on_signals(host)
            database = host.store.database.name
            self._sources = Sources(self._started_ns, plan.package, plan.files, database)
            try:
                listener = self._listen()
                faulthandler.cancel_dump_traceback_later()
                logger.info("Started with the backend %s on %s", host.backend.name, database)
                self._editors += 1  # even with no idle time, wait for the first one
                self._clients.spawn(self._serve(first, is_first=True))
                async with anyio.create_task_group() as chores:
                    chores.start_soon(self._stay_reachable, listener)
                    chores.start_soon(self._limit_log)
                    await self._wait_until_unwanted()
                    why = "asked" if host.stopping else "there is nothing to do"
                    host.stopping = True  # at once, or an editor could be welcomed and then dropped
                    chores.cancel_scope.cancel()
            finally:
                self._unpublish()
                self._path.unlink(missing_ok=True)
            logger.info("Stopping, as %s", why)
            await host.stop()
            await self._clients.join(_PARTING)
            await self._clients.close()

    def _listen(self) -> socket.socket:
        relay.socket_folder()  # which makes it, or checks that it is private
        listener = socket.create_server(str(self._path), family=socket.AF_UNIX)
        self._path.chmod(0o600)
        if not self._outdated:
            link = self._path.with_suffix(".link")
            link.symlink_to(self._path.name)
            link.replace(self._address)
        return listener

    async def _stay_reachable(self, listener: socket.socket) -> None:
        """Logging out empties the runtime folder, and then nobody could stop this host."""
        while True:
            with listener:
                await first_of(self._accept(listener), self._until_socket_is_gone())
            while not self._path.exists():
                try:
                    listener = self._listen()
                except OSError:
                    await anyio.sleep(_ACCEPT_RETRY_DELAY)

    async def _until_socket_is_gone(self) -> None:
        while self._path.exists():
            await anyio.sleep(_SOCKET_CHECK_INTERVAL)

    def _unpublish(self) -> None:
        with suppress(OSError):
            if self._address.readlink().name == self._path.name:
                self._address.unlink()

    async def _wait_until_unwanted(self) -> None:
        host = self._host
        while not host.stopping:
            await host.changed.until(lambda: (host.idle and not self._editors) or host.stopping)
            if not host.stopping:
                host.store.rest()
            with anyio.move_on_after(0 if self._outdated else self._plan.idle):
                self._arrivals = 0
                await host.changed.until(lambda: self._arrivals or self._outdated or host.stopping)
            if not self._arrivals:
                return

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            await anyio.wait_readable(listener)
            try:
                self._clients.spawn(self._serve(listener.accept()[0]))
            except BlockingIOError, ConnectionError:
                pass
            except OSError as error:  # out of descriptors, which running work must survive
                logger.warning("Could not accept a connection: %s", error)
                await anyio.sleep(_ACCEPT_RETRY_DELAY)

    async def _serve(self, link: socket.socket, is_first: bool = False) -> None:
        with link, suppress(ConnectionError):
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, relay.BUFFER_SIZE)
            frames, sink = _frames(link), stdio.Sink(link.fileno())
            try:
                greeting = await anext(frames)
            finally:
                self._editors -= is_first
                self._host.changed.notify()
            if greeting == relay.DESCRIBE:
                about = {"clients": self._editors, "database": self._host.store.database.name}
                await sink.send(relay.frame(relay.WELCOME + dumps(about)))
            elif greeting == relay.STOP:
                os.dup(link.fileno())  # never closed, so the asker sees when the process has ended
                self._host.stopping = True
                self._host.changed.notify()
                await sink.send(relay.frame(relay.WELCOME))
            elif not self._host.stopping and (is_first or self._is_current()):
                self._arrivals += 1
                self._editors += 1
                try:
                    if await self._wake():
                        await self._serve_editor(greeting.removeprefix(relay.ATTACH), frames, sink)
                finally:
                    self._editors -= 1
                    self._host.changed.notify()

    def _is_current(self) -> bool:
        if not self._outdated and (file := self._sources.changed()):
            self._step_aside(f"{file} has changed")
        return not self._outdated

    async def _wake(self) -> bool:
        """Returns whether the database that is there now can be used."""
        try:
            if self._host.store.database.is_resting:
                await self._host.cluster.rejoin()
        except StoreError as error:
            self._step_aside(str(error))
            return False
        return True

    def _step_aside(self, why: str) -> None:
        logger.info("%s, so editors that start now get a new host", why)
        self._outdated = True
        self._unpublish()
        self._host.changed.notify()

    async def _serve_editor(
        self, variables: bytes, frames: AsyncIterator[bytes], sink: stdio.Sink
    ) -> None:
        from acp_host.host.api.caller import Caller

        pairs = (variable.partition("=") for variable in os.fsdecode(variables).split("\0"))
        caller = Caller.this_user({name: value for name, _, value in pairs if name})

        async def notice_departure() -> None:
            with suppress(ConnectionError):
                await anext(frames)
            group.cancel_scope.cancel()

        async def incoming() -> AsyncIterator[bytes]:
            while data := await anext(frames):
                yield data
            # The host now waits to answer what is open, but only while someone is listening.
            group.start_soon(notice_departure)

        await sink.send(relay.frame(relay.WELCOME + os.fsencode(self._plan.log)))
        async with anyio.create_task_group() as group:
            with suppress(ConnectionError):
                await self._host.serve(incoming(), sink.send, caller)
            group.cancel_scope.cancel()
        with anyio.move_on_after(_PARTING):
            await sink.send(relay.FAREWELL)

    async def _limit_log(self) -> None:
        log = self._plan.log
        while True:
            with suppress(OSError):
                if log.stat().st_size > _MAX_LOG_BYTES:
                    # In place, because other hosts and their agents have it open too.
                    await asyncio.to_thread(shutil.copy, log, f"{log}.1")
                    os.truncate(log, 0)
            await anyio.sleep(_LOG_CHECK_INTERVAL)


async def _frames(link: socket.socket) -> AsyncIterator[bytes]:
    """What a relay sends. Raises ConnectionError once it has gone."""
    header, pending = relay.HEADER_SIZE, bytearray()
    async for data in stdio.read_chunks(link.fileno()):
        pending += data
        while len(pending) >= (end := header + int.from_bytes(pending[:header])):
            yield bytes(pending[header:end])
            del pending[:end]
    raise ConnectionResetError
