"""An agent written on the official Python SDK. Only its last line knows of the host."""

from uuid import uuid4

import acp
from acp.schema import AgentMessageChunk, TextContentBlock

from acp_host import Host
from acp_host.backends.agent import SdkAgent


class Shouter(acp.Agent):
    def on_connect(self, conn):
        self.client = conn

    async def initialize(self, protocol_version, **kwargs):
        return acp.InitializeResponse(protocol_version=1)

    async def new_session(self, cwd, **kwargs):
        return acp.NewSessionResponse(session_id=uuid4().hex)

    async def prompt(self, session_id, prompt, **kwargs):
        shout = TextContentBlock(text=getattr(prompt[-1], "text", "").upper())
        await self.client.session_update(session_id, AgentMessageChunk(content=shout))
        return acp.PromptResponse(stop_reason="end_turn")


if __name__ == "__main__":
    Host(SdkAgent(Shouter), db="sessions.db").run_stdio()
