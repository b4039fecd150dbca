"""The scripted backend, with steps that look at its process or hold it up."""

import json
import os
import time
from pathlib import Path

from tests.support.backends import Scripted, Steps

SPEC = f"{__name__}:backend"


class ProcessSteps(Steps):
    async def variable(self, name):
        """Its value for the editor that opened the session, and for the process."""
        await self._report([self.turn.session.env.get(name), os.environ.get(name)])

    async def block(self, gate):
        """Like `wait`, but the event loop stands still."""
        Path(gate).with_suffix(".reached").touch()
        while not Path(gate).exists():
            time.sleep(0.005)


class WithProcessSteps(Scripted):
    async def reply(self, turn):
        script = turn.blocks[0].get("text", "")
        if script.startswith("[["):
            return await ProcessSteps(turn).run(json.loads(script))
        return await super().reply(turn)

    async def call(self, target, method, params):
        """Any extension method runs steps outside a turn, and returns the process's ID."""
        if "steps" not in params:
            return await super().call(target, method, params)
        await ProcessSteps(target).run(params["steps"])
        return {"pid": os.getpid()}


backend = WithProcessSteps()
