"""An agent on the official Python SDK that uses no host, and keeps its sessions in a `Store`."""

import asyncio

import acp
from acp import schema

from acp_host import Store, UnknownSessionError


class Shouter(acp.Agent):
    def __init__(self, store):
        self.store = store

    def on_connect(self, conn):
        self.client = conn

    async def initialize(self, protocol_version, client_capabilities=None, **kwargs):
        self.capabilities = client_capabilities
        offered = {"list": {}, "resume": {}, "delete": {}}
        return acp.InitializeResponse(
            protocol_version=1,
            agent_capabilities={"loadSession": True, "sessionCapabilities": offered},
        )

    async def new_session(self, cwd, **kwargs):
        return acp.NewSessionResponse(session_id=await self.store.create(cwd))

    async def prompt(self, session_id, prompt, **kwargs):
        await self.store.append(session_id, *(schema.UserMessageChunk(content=b) for b in prompt))
        said = (await self.store.chat_messages(session_id))[-1]["content"]
        update = schema.AgentMessageChunk(content=schema.TextContentBlock(text=str(said).upper()))
        await self.store.append(session_id, update)  # on disk first, and then sent
        await self.client.session_update(session_id, update)
        await self.store.append(session_id, {"sessionUpdate": "state_update", "state": "idle"})
        return acp.PromptResponse(stop_reason="end_turn")

    async def list_sessions(self, cwd=None, cursor=None, **kwargs):
        page = await self.store.list(cwd=cwd, cursor=cursor)
        rows = [
            schema.SessionInfo(
                session_id=s.session_id,
                cwd=s.cwd,
                title=s.title,
                updated_at=s.updated_at.isoformat(),
            )
            for s in page.sessions
        ]
        return schema.ListSessionsResponse(sessions=rows, next_cursor=page.next_cursor)

    async def load_session(self, cwd, session_id, **kwargs):
        await self.resume_session(session_id, cwd)
        async for update in self.store.replay(session_id, capabilities=self.capabilities):
            await self.client.session_update(session_id, update)
        return acp.LoadSessionResponse()

    async def resume_session(self, session_id, cwd, **kwargs):
        try:
            await self.store.append(session_id)  # which adds nothing, but checks the ID
        except UnknownSessionError:
            raise acp.RequestError.resource_not_found(session_id) from None
        return schema.ResumeSessionResponse()

    async def delete_session(self, session_id, **kwargs):
        await self.store.delete(session_id)
        return schema.DeleteSessionResponse()


async def main():
    async with Store("sessions.db") as store:
        await acp.run_agent(Shouter(store))


if __name__ == "__main__":
    asyncio.run(main())
