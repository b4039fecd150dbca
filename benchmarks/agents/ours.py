"""A backend for acp-host."""

import json
import os
import random
from base64 import b64encode

from benchmarks import workload


async def reply(turn):
    match json.loads(turn.text):
        case {"chunks": count}:
            for text in workload.chunks(count):
                await turn.say(text)
        case {"mix": steps, "tag": tag}:
            for update in workload.mix(steps, tag):
                await turn.emit(update)
        case {"paced": _} as order:
            async for text in workload.paced(**order):
                await turn.say(text)
        case {"singly": count}:
            for text in workload.chunks(count):
                await turn.say(text)
                await turn.flush()
        case {"images": count, "in_tool": in_tool}:
            for _ in range(count):
                data = b64encode(os.urandom(2_250_000)).decode()
                image = {"type": "image", "mimeType": "image/png", "data": data}
                if in_tool:
                    async with turn.tool_call("Screenshot") as call:
                        await call.update(content=[{"type": "content", "content": image}])
                else:
                    await turn.emit({"sessionUpdate": "agent_message_chunk", "content": image})
                    turn.end_message()
        case {"outputs": count}:
            for number in range(count):
                output = "".join(random.choices(workload.WORDS, k=7000))
                await turn.emit(workload.tool_output(f"read-{number}", output, "completed"))
        case {"growing": count}:
            words, output = workload.chunks(count * 7), ""
            for _ in range(count):
                output += "".join(next(words) for _ in range(7)) + "\n"
                await turn.emit(workload.tool_output("build", output, "in_progress"))
                await turn.flush()
            await turn.emit(workload.tool_output("build", output, "completed"))
