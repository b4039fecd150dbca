"""A backend for acp-host."""

import json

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
        case {"growing": count}:
            words, output = workload.chunks(count * 7), ""
            for _ in range(count):
                output += "".join(next(words) for _ in range(7)) + "\n"
                await turn.emit(workload.tool_output("build", output, "in_progress"))
                await turn.flush()
            await turn.emit(workload.tool_output("build", output, "completed"))
