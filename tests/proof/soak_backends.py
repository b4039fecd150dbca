"""Backends that also report, on SIGUSR1, what only their own process can count."""

import asyncio
import contextlib
import gc
import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

from acp_host.backends.agent import WrappedAgent
from tests.support.backends import Scripted


def report_path(pid):
    return Path.home() / f"{pid}.report"


def _report():
    gc.collect()
    types = Counter(type(each).__qualname__ for each in gc.get_objects())
    draft = report_path("draft-of-" + str(os.getpid()))
    draft.write_text(json.dumps({"tasks": len(asyncio.all_tasks()), "types": types}))
    draft.replace(report_path(os.getpid()))


class Reporting:
    @contextlib.asynccontextmanager
    async def lifespan(self):
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, _report)
        async with super().lifespan():
            yield


class ReportingScripted(Reporting, Scripted):
    pass


class ReportingWrapped(Reporting, WrappedAgent):
    def __init__(self):
        super().__init__([sys.executable, "-IS", Path(__file__).with_name("soak_agent.py")])
