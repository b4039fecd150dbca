"""What every agent sends. It imports nothing of ours, so the rivals' environments can use it."""

import asyncio
import random
import time
from itertools import cycle, islice
from string import ascii_lowercase

PERIOD = 10_007

_random = random.Random(1)
WORDS = ["".join(_random.choices(ascii_lowercase, k=6)) + " " for _ in range(4096)]
# Text repeats its common words, much as Zipf's law says.
_TEXT = _random.choices(WORDS, [1 / rank for rank in range(1, len(WORDS) + 1)], k=PERIOD)


def chunks(count):
    """Seven-byte pieces of text."""
    return islice(cycle(_TEXT), count)


async def paced(paced, interval, within=0):
    """That many chunks, each the time at which it was due. They begin `within` some seconds."""
    start = time.monotonic() + random.uniform(0, within)
    for number in range(paced):
        await asyncio.sleep((due := start + number * interval) - time.monotonic())
        yield f"@{int(due * 1e9)}@"  # not the present, which would hide a stalled event loop


def text_update(text, kind="agent_message_chunk"):
    return {"sessionUpdate": kind, "content": {"type": "text", "text": text}}


def tool_output(call_id, text, status):
    content = [{"type": "content", "content": {"type": "text", "text": text}}]
    update = {"sessionUpdate": "tool_call_update", "toolCallId": call_id}
    return update | {"status": status, "content": content}


def mix(steps, tag):
    """A coding agent's turn, in v1's shapes: 20 updates a step, 4 of them not text."""
    words = chunks(steps * 200)
    for step in range(steps):
        call_id, path = f"{tag}-{step}", f"/project/module_{step}.py"
        yield from (text_update(word, "agent_thought_chunk") for word in islice(words, 6))
        yield {
            "sessionUpdate": "plan",
            "entries": [
                {"content": f"Step {step + n}", "priority": "medium", "status": status}
                for n, status in enumerate(["completed", "in_progress", "pending"])
            ],
        }
        yield {
            "sessionUpdate": "tool_call",
            "toolCallId": call_id,
            "title": f"Read {path}",
            "kind": "read",
            "status": "pending",
            "locations": [{"path": path}],
            "rawInput": {"path": path},
        }
        yield {"sessionUpdate": "tool_call_update", "toolCallId": call_id, "status": "in_progress"}
        yield tool_output(call_id, "".join(islice(words, 40)), "completed")
        yield from map(text_update, islice(words, 10))
