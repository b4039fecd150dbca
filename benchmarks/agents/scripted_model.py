"""A pydantic-ai agent whose model streams at no cost, under pydantic-acp or under acp-host."""

import json
import sys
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

if __name__ == "__main__":
    host, storage = sys.argv[1:]
    if host == "pydantic-acp":
        from pydantic_acp import AdapterConfig, FileSessionStore, run_acp

        run_acp(agent, config=AdapterConfig(session_store=FileSessionStore(Path(storage))))
    else:
        from acp_host import Host
        from acp_host.backends.model import ModelBackend

        Host(ModelBackend(agent), db=storage).run_stdio()
