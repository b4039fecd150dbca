"""A minimal agent on the official Python SDK, which stores nothing."""

import asyncio
import json

import acp
from acp import schema

from benchmarks import workload

MODELS = {
    "agent_message_chunk": schema.AgentMessageChunk,
    "agent_thought_chunk": schema.AgentThoughtChunk,
    "plan": schema.AgentPlanUpdate,
    "tool_call": schema.ToolCallStart,
    "tool_call_update": schema.ToolCallProgress,
}


class Agent:
    def on_connect(self, conn):
        self.conn = conn

    async def initialize(self, **_):
        return schema.InitializeResponse(protocol_version=1)

    async def new_session(self, **_):
        return schema.NewSessionResponse(session_id="session")

    async def prompt(self, prompt, session_id, **_):
        order = json.loads(prompt[0].text)
        if "mix" in order:
            updates = workload.mix(order["mix"], order["tag"])
        else:
            updates = map(workload.text_update, workload.chunks(order["chunks"]))
        for update in updates:
            model = MODELS[update["sessionUpdate"]].model_validate(update)
            await self.conn.session_update(session_id, model)
        return schema.PromptResponse(stop_reason="end_turn")


if __name__ == "__main__":
    asyncio.run(acp.run_agent(Agent()))
