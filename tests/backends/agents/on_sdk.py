"""One agent on the official Python SDK's v1 API. `on_sdk_v2.py` is the same in v2."""

import asyncio
import uuid

import acp
from acp import schema


def model_option(current):
    choices = [{"value": value, "name": value} for value in ("small", "large")]
    return {"name": "Model", "type": "select", "currentValue": current, "options": choices}


OPTIONS = [
    {"optionId": "yes", "name": "Yes", "kind": "allow_once"},
    {"optionId": "no", "name": "No", "kind": "reject_once"},
]
STEPS = [{"content": "Edit", "priority": "high", "status": "completed"}]


class Agent(acp.Agent):
    model = "small"

    def on_connect(self, conn):
        self.client = conn

    async def initialize(self, protocol_version, **_):
        return acp.InitializeResponse(protocol_version=protocol_version)

    async def new_session(self, cwd, **_):
        return acp.NewSessionResponse(session_id=uuid.uuid4().hex, config_options=self.options())

    async def set_config_option(self, config_id, session_id, value, **_):
        self.model = value
        return schema.SetSessionConfigOptionResponse(config_options=self.options())

    def options(self):
        return [{"id": "model", **model_option(self.model)}]

    async def cancel(self, session_id, **_):
        self.cancelled.set()

    async def prompt(self, session_id, prompt, **_):
        async def send(kind, /, **fields):
            await self.client.session_update(session_id, {"sessionUpdate": kind, **fields})

        async def say(text, kind="agent_message_chunk"):
            await send(kind, content={"type": "text", "text": text})

        self.cancelled = asyncio.Event()
        if prompt[-1].text == "wait":
            await say("waiting")
            await self.cancelled.wait()
            await say(", stopped")
            return acp.PromptResponse(stop_reason="cancelled")
        if prompt[-1].text != "work":
            heard = "".join(block.text for block in prompt)
            await say(f"{self.model} heard: {heard}")
            return acp.PromptResponse(stop_reason="end_turn")
        await say("Hmm", "agent_thought_chunk")
        await send("tool_call", toolCallId="call-1", title="Edit a.txt", kind="edit")
        answer = await self.client.request_permission(
            session_id=session_id, tool_call={"toolCallId": "call-1"}, options=OPTIONS
        )
        diff = {"type": "diff", "path": "/a.txt", "oldText": "old\n", "newText": "new\n"}
        await send("tool_call_update", toolCallId="call-1", status="completed", content=[diff])
        await send("plan", entries=STEPS)
        for text in ("You said ", answer.outcome.option_id):
            await say(text)
        return acp.PromptResponse(stop_reason="end_turn")


if __name__ == "__main__":
    asyncio.run(acp.run_agent(Agent()))
