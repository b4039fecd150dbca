"""A pydantic-ai agent on a scripted model. Its tools leave a line in `runs` each time they run.

The prompt is JSON: a list of responses, each a list of [tool, argument]. "done" follows them.
"""

import asyncio
import json
import os
import signal
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.messages import ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from acp_host.backends.model import ModelBackend


def _record(line):
    with open("runs", "a") as file:
        print(line, file=file)


async def _until(name):
    while not Path(name).exists():
        await asyncio.sleep(0.02)


async def _respond(messages, info):
    parts = [part for message in messages for part in message.parts]
    prompts = [part.content for part in parts if isinstance(part, UserPromptPart)]
    results = [str(part.content) for part in parts if isinstance(part, ToolReturnPart)]
    script, done = json.loads(prompts[0]), len(results)
    if script == "crash":
        _record("crash")
        os.kill(os.getpid(), signal.SIGKILL)
    if script == "talk":
        yield "the rest" if "cut off" in prompts[-1] else "the start, "
        await _until("." if "cut off" in prompts[-1] else "never")
        return
    for calls in script:
        if done <= 0:
            yield {
                index: DeltaToolCall(tool, json.dumps({"name": name}), tool_call_id=f"id-{name}")
                for index, (tool, name) in enumerate(calls)
            }
            return
        done -= len(calls)
    yield f"done: {json.dumps(results)}"


agent = Agent(FunctionModel(stream_function=_respond), name="worker")


@agent.tool_plain
async def quick(name: str) -> str:
    _record(name)
    await asyncio.sleep(0.05)
    return f"ran {name}"


@agent.tool_plain
async def guarded(name: str) -> str:
    return await quick(name)


@agent.tool_plain
async def slow(name: str) -> str:
    """Ends once there is a file named for the start of `name`."""
    _record(name)
    await _until(name.partition("/")[0])
    return f"ran {name}"


backend = ModelBackend(agent, trusted_tools=["quick", "slow"])
