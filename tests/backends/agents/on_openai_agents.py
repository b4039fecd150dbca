"""The same as on_langgraph.py, on the OpenAI Agents SDK's scripted model."""

import asyncio
import json
from pathlib import Path

from agents import Agent, Usage, function_tool, set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseReasoningItem

set_tracing_disabled(True)


def respond(call):
    items = call.input
    calls, results = ({i["call_id"] for i in items if k in i} for k in ("arguments", "output"))
    assert calls == results
    heard = [
        i.get("output") or i["content"] for i in items if i.get("role") == "user" or "output" in i
    ]
    summary = [{"type": "summary_text", "text": "Hm."}]
    output = [ResponseReasoningItem(id=f"r{len(items)}", type="reasoning", summary=summary)]
    if heard[-1].startswith("call "):
        output.append(function_call(heard[-1][5:], {"n": 1}, call_id=f"id{len(items)}"))
    else:
        text = json.dumps([each[:40] for each in heard])
        output.append(assistant_message(text, item_id=f"m{len(items)}"))
    return ModelStep(output, Usage(requests=1, input_tokens=20, output_tokens=7, total_tokens=27))


def ran(name):
    with Path("runs").open("a") as runs:
        print(name, file=runs)
    return f"ran {name}"


@function_tool(needs_approval=True)
def guarded(n: int) -> str:
    return ran("guarded")


@function_tool
async def hang(n: int) -> str:
    ran("hang")
    await asyncio.Event().wait()


agent = Agent(
    "helper", model=ScriptedModel([ModelStep.respond(respond)] * 200), tools=[guarded, hang]
)
