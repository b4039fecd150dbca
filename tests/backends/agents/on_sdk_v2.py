"""The agent of `on_sdk.py`, on the official Python SDK's v2 API."""

import asyncio
import itertools
import uuid

from acp.experimental import v2

from tests.backends.agents.on_sdk import OPTIONS, STEPS, model_option


class Agent:
    def __init__(self):
        self.model, self.numbers = "small", itertools.count(1)

    def on_connect(self, conn):
        self.client = conn

    async def initialize(self, protocol_version, info, **_):
        own = {"name": "python-v2", "version": "1"}
        return v2.schema.InitializeResponse(
            protocol_version=2, info=own, capabilities={"session": {}}
        )

    async def new_session(self, cwd, **_):
        return {"sessionId": uuid.uuid4().hex, **self.options()}

    async def set_config_option(self, config_id, session_id, value, **_):
        self.model = value
        return self.options()

    def options(self):
        return {"configOptions": [{"configId": "model", **model_option(self.model)}]}

    async def cancel_session(self, session_id, **_):
        self.cancelled.set()

    async def prompt(self, session_id, prompt, **_):
        self.cancelled, number = asyncio.Event(), next(self.numbers)
        self.task = asyncio.create_task(self.turn(session_id, prompt, number))
        return {"messageId": f"user-{number}"}

    async def turn(self, session_id, prompt, number):
        async def send(kind, /, **fields):
            await self.client.session_update(session_id, {"sessionUpdate": kind, **fields})

        async def say(text, kind="agent_message_chunk"):
            await send(kind, messageId=f"reply-{number}", content={"type": "text", "text": text})

        await send("user_message", messageId=f"user-{number}", content=prompt)
        await send("state_update", state="running")
        if prompt[-1].text == "wait":
            await say("waiting")
            await self.cancelled.wait()
            await say(", stopped")
        elif prompt[-1].text != "work":
            await say(f"{self.model} heard: {''.join(block.text for block in prompt)}")
        else:
            call = {"toolCallId": "call-1"}
            await say("Hmm", "agent_thought_chunk")
            await send("tool_call_update", **call, title="Edit a.txt", kind="edit")
            subject = {"type": "tool_call", "toolCall": call}
            answer = await self.client.request_permission(
                session_id, "Edit?", OPTIONS, None, subject
            )
            await send("tool_call_update", **call, status="completed")
            await send("plan_update", plan={"type": "items", "planId": "main", "entries": STEPS})
            await say("You said ")
            await say(answer.outcome.option_id)
        reason = "cancelled" if self.cancelled.is_set() else "end_turn"
        await send("state_update", state="idle", stopReason=reason)


if __name__ == "__main__":
    asyncio.run(v2.run_agent(Agent()))
