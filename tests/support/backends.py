"""The scripted backend. A prompt's first block is a JSON list of steps, `[name, *arguments]`.

Each step is a method of `Steps`. Any other prompt is answered with "heard: " and its text.
"""

import asyncio
import builtins
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import anyio

from acp_host import Backend, RpcError


def _select(id, *values):
    return {
        "configId": id,
        "name": id.title(),
        "category": id,
        "type": "select",
        "currentValue": values[0],
        "options": [{"value": value, "name": value.title()} for value in values],
    }


def _append_line(path, line):
    with open(path, "a") as file:
        print(line, file=file)


class Steps:
    """Steps that learn something say it as JSON, for the test to read."""

    def __init__(self, turn):
        self.turn = turn

    async def run(self, steps):
        for name, *arguments in steps:
            if name == "stop":
                return arguments[0]
            await getattr(self, name)(*arguments)
        return None

    async def say(self, text):
        await self.turn.say(text)

    async def think(self, text):
        await self.turn.think(text)

    async def emit(self, update):
        await self.turn.emit(update)

    async def flush(self):
        await self.turn.flush()

    async def count(self, start, stop, width=0):
        """One chunk for each number, padded to `width`: "0 ", "1 " and so on."""
        for number in range(start, stop):
            await self.turn.say(f"{number:{width}} ")

    async def count_until(self, gate):
        """Count from 0, a few chunks to each commit, until the gate opens."""
        number = 0
        while not Path(gate).exists():
            await self.count(number, number := number + 5)
            await self.turn.flush()

    async def repeat(self, times, *steps):
        for _ in range(times):
            await self.run(steps)

    async def plan(self, *titles):
        await self.turn.plan(
            [{"content": title, "priority": "medium", "status": "pending"} for title in titles]
        )

    async def tool(self, title, *steps):
        """A tool call that is open while `steps` run."""
        async with self.turn.tool_call(title, kind="execute", raw_input={"run": title}) as call:
            await self.run(steps)
            output = {"type": "content", "content": {"type": "text", "text": f"{title} done"}}
            await call.update(content=[output])

    async def guarded(self, title):
        """A tool call that asks, and whose block ends in the ordinary way whatever the answer."""
        async with self.turn.tool_call(title, kind="edit") as call:
            await self.turn.approve(f"{title}?", tool_call=call)

    async def usage(self, report):
        self.turn.usage = report

    async def approve(self, title):
        await self._report(await self.turn.approve(title))

    async def permission(self, title, options, tool_call=None):
        await self._report(await self.turn.request_permission(title, options, tool_call=tool_call))

    async def run_command(self, command):
        """Asks as agents do: the question only names the call."""
        options = [
            {"optionId": kind, "name": kind.title(), "kind": kind}
            for kind in ("allow_always", "allow_once", "reject_once")
        ]
        given = {"kind": "execute", "status": "pending", "raw_input": {"command": command}}
        async with self.turn.tool_call("Run", name="Bash", **given) as call:
            await self._report(await self.turn.request_permission("Run?", options, tool_call=call))

    async def elicit(self, message, schema):
        await self._report(await self.turn.elicit(message, schema))

    async def request(self, method, params):
        try:
            await self._report(await self.turn.request(method, params))
        except RpcError as error:
            await self._report({"error": error.code})

    async def report(self, attribute):
        """An attribute of the turn, such as "config", "cwd" or "blocks"."""
        await self._report(getattr(self.turn, attribute))

    async def measure(self):
        await self._report(len(self.turn.blocks[-1]["text"]))

    async def history(self):
        await self._report([[entity.type, entity.text] for entity in await self.turn.history()])

    async def steerable(self):
        self.turn.steerable = True

    async def steers(self):
        """Answer those that have come."""
        for steer in await self.turn.steers():
            await self.turn.say(f"steered: {steer.text}")

    async def steered(self):
        """Wait for one, and answer it."""
        await self.turn.wait_for_steer()
        await self.steers()

    async def remember(self, name, value):
        await self.turn.remember(name, value)

    async def recall(self, name):
        await self._report(await self.turn.recall(name))

    async def pid(self):
        await self._report(os.getpid())

    async def record(self, path, line):
        """A side effect that outlives the process."""
        _append_line(path, line)

    async def wait(self, gate):
        """See `Gate`."""
        Path(gate).with_suffix(".reached").touch()
        while not Path(gate).exists():
            await asyncio.sleep(0.005)

    async def wait_ignoring_cancel(self, gate):
        while not Path(gate).exists():
            with contextlib.suppress(asyncio.CancelledError):
                await self.wait(gate)

    async def hang(self):
        await asyncio.Event().wait()

    async def finally_(self, steps, cleanup):
        try:
            await self.run(steps)
        finally:
            await self.run(cleanup)

    async def fail(self, message, code=None):
        raise RpcError(code, message) if code else RuntimeError(message)

    async def escape(self, name, how="directly"):
        """Raise a built-in exception, such as SystemExit."""

        async def child():
            raise getattr(builtins, name)("escaped")

        if how == "in a group":
            async with anyio.create_task_group() as group:
                group.start_soon(child)
        await (child() if how == "directly" else asyncio.gather(child()))

    async def exit_in_a_callback(self):
        asyncio.get_running_loop().call_soon(sys.exit, 3)
        await self.turn.flush()

    async def noise(self):
        print("noise from print", flush=True)
        os.write(1, b"noise from descriptor 1\n")
        subprocess.run(["sh", "-c", "echo noise from a child; cat"], check=True)

    async def _report(self, value):
        await self.turn.say(json.dumps(value, default=str))


class Scripted(Backend):
    name = "scripted"

    def __init__(self):
        self.config_options = [
            _select("mode", "ask", "code"),
            _select("model", "small", "large"),
            {"configId": "verbose", "name": "Verbose", "type": "boolean", "currentValue": False},
        ]
        hint = {"type": "text", "hint": "what to review"}
        self.commands = [
            {"type": "command", "name": "review", "description": "Review", "input": hint}
        ]

    @contextlib.asynccontextmanager
    async def open(self, session):
        """Writes "open" and "close" to the file that SCRIPTED_LIFECYCLE names, if any."""
        path = os.environ.get("SCRIPTED_LIFECYCLE", os.devnull)
        _append_line(path, "open")
        try:
            yield
        finally:
            _append_line(path, "close")

    async def reply(self, turn):
        script = turn.blocks[0].get("text", "")
        steps = json.loads(script) if script.startswith("[[") else [["say", f"heard: {turn.text}"]]
        return await Steps(turn).run(steps)


scripted = Scripted()
