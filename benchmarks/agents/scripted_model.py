"""A pydantic-ai agent whose model streams at no cost, under pydantic-acp, acp-host or alone."""

import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

import pydantic_ai
from pydantic_ai.models.function import FunctionModel

from benchmarks import workload


async def stream(messages, info):
    content = messages[-1].parts[-1].content
    for text in workload.chunks(json.loads("".join(content))["chunks"]):
        yield text


pydantic_ai.BANNER_ENABLED = False  # its banner also asks pydantic.dev for news
agent = pydantic_ai.Agent(FunctionModel(stream_function=stream))


async def rate_alone(chunks):
    async def discard(context, events):
        async for _ in events:
            pass

    start = time.perf_counter()
    result = await agent.run(json.dumps({"chunks": chunks}), event_stream_handler=discard)
    assert len(result.output) == chunks * 7
    return chunks / (time.perf_counter() - start)


if __name__ == "__main__":
    host, argument = sys.argv[1:]
    if host == "alone":
        print(statistics.median(asyncio.run(rate_alone(int(argument))) for _ in range(5)))
    elif host == "pydantic-acp":
        from pydantic_acp import AdapterConfig, FileSessionStore, run_acp

        run_acp(agent, config=AdapterConfig(session_store=FileSessionStore(Path(argument))))
    else:
        from acp_host import Host
        from acp_host.backends.model import ModelBackend

        Host(ModelBackend(agent), db=argument).run_stdio()
