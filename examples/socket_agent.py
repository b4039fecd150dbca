"""Wraps an agent that speaks ACP on a unix socket: python socket_agent.py SOCKET"""

import asyncio
import sys

from acp_host import Host
from acp_host.toolkit import Peer, Redactor
from acp_host.wrapping import AgentBackend, Channel


class Socket:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def read(self) -> bytes:
        return await self.reader.read(16_384)

    def write(self, frame: bytes) -> None:
        self.writer.write(frame)

    async def close(self) -> tuple[int | None, str]:
        self.writer.close()
        return None, ""


class SocketAgent(AgentBackend):
    async def open_channel(self, peer: Peer | None, redactor: Redactor) -> Channel:
        return Socket(*await asyncio.open_unix_connection(sys.argv[1]))


if __name__ == "__main__":
    Host(SocketAgent(), db="sessions.db").run_stdio()
