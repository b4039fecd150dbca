"""Real hosts, each in a thread of the test's process, which can crash at any commit."""

import asyncio
import contextlib
import queue
import threading

from acp_host import Host
from acp_host.host.api.caller import Caller
from acp_host.store.errors import StoreError
from tests.support.waiting import PATIENCE, eventually


class MemoryWire:
    """A connection to a `Node`. While it is stalled, the host's writes block."""

    def __init__(self, node):
        self.node = node
        self.stalled = False
        self.cut = False
        self._to_host = asyncio.Queue()
        self._to_client = queue.SimpleQueue()
        self._stirred = asyncio.Event()

    def send(self, frame):
        self.node.soon(self._to_host.put_nowait, frame + b"\n")

    def end_input(self):
        self.node.soon(self._to_host.put_nowait, b"")

    def receive(self):
        return self._to_client.get()

    def stall(self, stalled):
        self.stalled = stalled
        self.node.soon(self._stirred.set)

    def close(self):
        self.cut = True
        self._to_client.put(None)
        self.stall(False)
        self.node.soon(self._to_host.put_nowait, None)

    async def serve(self, host, name):
        try:
            with contextlib.suppress(ConnectionError):
                if not host.stopping:
                    await host.serve(
                        self._incoming(), self._write, Caller(name, "admin", local=True)
                    )
        finally:
            self.close()

    async def _incoming(self):
        while data := await self._to_host.get():
            yield data
        if data is None:
            raise ConnectionResetError

    async def _write(self, frames):
        while self.stalled:
            self._stirred.clear()
            await self._stirred.wait()
        if self.cut:
            raise ConnectionResetError
        for line in frames.splitlines():
            self._to_client.put(line)


class Node:
    """One life of a host. After a crash it commits nothing, sends nothing and holds no lock."""

    def __init__(self, db, make_backend):
        self.host = Host(make_backend(self), db)
        # So that a few frames put a stalled client behind, and a host soon gives up on it.
        self.host.outbox_bytes, self.host.parting = 2000, 0.3
        self.crashed = False
        self.doomed = False  # it has been stopped, or is set to crash
        self._fuse = None
        self._wires = []
        self._serving = []
        self._power = threading.RLock()  # held for a whole transaction
        self._stop = asyncio.Event()
        self._loop = None
        self.thread = threading.Thread(target=lambda: asyncio.run(self._live()), daemon=True)
        self.thread.start()
        eventually(lambda: self._loop, "a host to start")

    @property
    def up(self):
        return not self._stop.is_set() and not self.crashed

    def soon(self, function, *arguments):
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(function, *arguments)

    def connect(self, name):
        wire = MemoryWire(self)
        with self._power:
            self._wires.append(wire)
            if self.crashed:
                wire.close()
        self.soon(lambda: self._serving.append(asyncio.create_task(wire.serve(self.host, name))))
        return wire

    def stop(self):
        """Begin a clean stop, and do not wait for it."""
        self.doomed = True
        self.soon(self._stop.set)

    def crash_after(self, steps):
        """Each transaction is two steps: just before its commit, and just after."""
        self.doomed, self._fuse = True, steps

    def crash(self):
        with self._power:
            self.crashed = True
            for wire in self._wires:
                wire.close()
            self.host.store.database.drop_locks()
        self.stop()  # only to free its threads

    def finish(self):
        """Bring about the end that it is set for, and wait for it."""
        if self._fuse is not None:
            self.crash()
        self.stop()
        self.thread.join(PATIENCE)
        assert not self.thread.is_alive(), "a host never stopped"
        working = [live.id for live in self.host.sessions.values() if live.runner]
        assert self.crashed or not working, f"a clean stop left {working} running"

    async def _live(self):
        async with self.host:
            self._rig(self.host.store.database)
            self._loop = asyncio.get_running_loop()
            await self._stop.wait()
        for wire in self._wires:
            wire.close()

    def _rig(self, database):
        write, hold_lock = database.write, database.hold_lock

        @contextlib.contextmanager
        def mortal_write(**how):
            with self._power:
                self._require_life()
                with write(**how) as conn:
                    yield conn
                    self._burn()
                self._burn()

        def mortal_hold_lock(host_id):
            with self._power:
                self._require_life()
                return hold_lock(host_id)

        database.write, database.hold_lock = mortal_write, mortal_hold_lock
        database.death_grace = min(database.death_grace, 0.1)

    def _burn(self):
        if self._fuse is not None:
            self._fuse -= 1
            if self._fuse <= 0:
                self.crash()
        self._require_life()

    def _require_life(self):
        if self.crashed:
            raise StoreError("This host has crashed")
