"""A backend for acp-host."""

import asyncio
import json
import random
import time

from benchmarks import workload


async def reply(turn):
    match json.loads(turn.text):
        case {"chunks": count}:
            for text in workload.chunks(count):
                await turn.say(text)
        case {"mix": steps, "tag": tag}:
            for update in workload.mix(steps, tag):
                await turn.emit(update)
        case {"paced": count, "interval": interval}:
            start = time.monotonic() + random.uniform(0, interval)
            for number in range(count):
                await asyncio.sleep(start + number * interval - time.monotonic())
                await turn.say(f"@{time.monotonic_ns()}@")
        case {"singly": count}:
            for text in workload.chunks(count):
                await turn.say(text)
                await turn.flush()
        case {"growing": count}:
            words, output = workload.chunks(count * 7), ""
            for _ in range(count):
                output += "".join(next(words) for _ in range(7)) + "\n"
                await turn.emit(workload.tool_output("build", output, "in_progress"))
                await turn.flush()
            await turn.emit(workload.tool_output("build", output, "completed"))
