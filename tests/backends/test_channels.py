"""A user's own `Channel`, and the ways in which it can fail."""

import asyncio
import json
from uuid import uuid4

import pytest

from acp_host import RpcError, testing
from acp_host.wrapping import AgentBackend

pytestmark = pytest.mark.anyio
KEY = "key-12345678"


class Channel:
    """Answers every request. A prompt that names one of its methods makes that one fail."""

    def __init__(self):
        self.output, self.fault = asyncio.Queue(), None

    def fail_in(self, method):
        if self.fault == method:
            raise ConnectionResetError(f"{method} with {KEY}")

    async def read(self):
        data = await self.output.get()
        self.fail_in("read")
        return data

    def write(self, frame):
        for message in map(json.loads, frame.splitlines()):
            self.fault = message["params"].get("prompt", [{}])[-1].get("text")
            self.fail_in("write")
            result = {"protocolVersion": 1, "sessionId": uuid4().hex, "stopReason": "end_turn"}
            answer = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}) + "\n"
            self.output.put_nowait(b"" if self.fault in ("close", "exit") else answer.encode())

    async def close(self):
        self.fail_in("close")
        return 3, f"exit with {KEY}"


class Agent(AgentBackend):
    async def open_channel(self, peer, redactor):
        redactor.add_key(KEY)
        return Channel()


@pytest.mark.parametrize("fault", ["read", "write", "close", "exit"])
async def test_a_fault_fails_one_turn_with_its_cause_and_no_secret(fault, caplog):
    async with testing.connect(Agent()) as client:
        assert f"{fault} with [hidden]" in (await client.prompt(fault)).error
        assert (await client.prompt("again")).stop_reason == "end_turn"
    assert KEY not in caplog.text


async def test_a_channel_that_never_opens_is_given_up():
    class Stuck(AgentBackend):
        async def open_channel(self, peer, redactor):
            await asyncio.Event().wait()

    async with testing.connect(Stuck(start_timeout=0.05)) as client:
        with pytest.raises(RpcError, match="did not answer initialize"):
            await client.new_session()
