"""Graphs on a fake model. "call TOOL" makes it call that; otherwise it lists what it was given."""

import asyncio
import json
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph.types import interrupt

USAGE = {"input_tokens": 20, "output_tokens": 7, "total_tokens": 27}


class Fake(BaseChatModel):
    _llm_type = "fake"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, *_, **__):
        raise AssertionError("it must stream")

    def _stream(self, messages, *_, **__):
        calls = {call["id"] for m in messages for call in getattr(m, "tool_calls", ())}
        assert calls == {m.tool_call_id for m in messages if m.type == "tool"}
        chunks = [AIMessageChunk([{"type": "reasoning", "reasoning": "Hm."}])]
        if messages[-1].text.startswith("call "):
            for index, name in enumerate(messages[-1].text.split()[1:]):
                call = {"name": name, "args": '{"n": 1}', "id": f"{name}{len(messages)}"}
                chunks.append(AIMessageChunk("", tool_call_chunks=[call | {"index": index}]))
        else:
            heard = json.dumps([m.text[:40] for m in messages if m.type in ("human", "tool")])
            chunks += [
                AIMessageChunk([{"type": "text", "text": t}]) for t in (heard[:3], heard[3:])
            ]
        chunks.append(
            AIMessageChunk("", usage_metadata=USAGE, response_metadata={"model_name": "m"})
        )
        yield from (ChatGenerationChunk(message=chunk) for chunk in chunks)


def ran(name):
    with Path("runs").open("a") as runs:
        print(name, file=runs)
    return f"ran {name}"


@tool
def guarded(n: int) -> str:
    """Asked about by the middleware."""
    return ran("guarded")


@tool
def asking(n: int) -> str:
    """Asks by itself."""
    return ran("asking") if interrupt("Really?") else "refused"


@tool
def named(n: int) -> str:
    """Wants a text."""
    return interrupt("Your name?", response_schema=str)


@tool
async def hang(n: int) -> str:
    """Never ends."""
    ran("hang")
    await asyncio.Event().wait()


@tool
def nested(n: int) -> str:
    """Calls another graph, from a thread."""
    return create_agent(Fake()).invoke({"messages": ["inner"]})["messages"][-1].text


approvals = HumanInTheLoopMiddleware({"guarded": True})
agent = create_agent(Fake(), [guarded, asking, named, hang, nested], middleware=[approvals])
