"""One embedded `Host` with the scripted backend, in a process that many clients can join."""

import asyncio
import contextlib
import json
import os
import socket
import sys
import tempfile

from tests.support import forking
from tests.support.wires import SocketWire


class SharedHost:
    def __init__(self, connect, db, env=None, **host_options):
        self._connect = connect
        self._path = os.path.join(tempfile.mkdtemp(dir=os.environ["XDG_RUNTIME_DIR"]), "socket")
        with socket.create_server(self._path, family=socket.AF_UNIX) as listener:
            arguments = json.dumps([listener.fileno(), db, host_options])
            self.process = forking.start(
                [sys.executable, "-m", __name__, arguments],
                env={**os.environ, **(env or {})},
                pass_fds=[listener.fileno()],
            )

    def join(self, version=2, capabilities=None):
        """A new client. Its `close` drops only its own connection."""
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(self._path)
        return self._connect(SocketWire(connection), version, capabilities)

    def kill(self):
        self.process.kill()
        self.process.wait()


def _wrapped(quiet=10, **arguments):
    from acp_host.backends.agent import WrappedAgent

    agent = WrappedAgent(**arguments)
    agent.quiet = quiet
    return agent


async def _serve(descriptor, db, host_options):
    from acp_host import Host
    from tests.support.backends import scripted

    backend = _wrapped(**host_options.pop("agent")) if "agent" in host_options else scripted

    async def serve_one(reader, writer):
        async def incoming():
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(1 << 18):
                    yield data

        async def send(data):
            writer.write(data)
            await writer.drain()

        with contextlib.closing(writer):
            await host.serve(incoming(), send)

    async with Host(backend, db, **host_options) as host:
        server = await asyncio.start_unix_server(serve_one, sock=socket.socket(fileno=descriptor))
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(*json.loads(sys.argv[1])))
