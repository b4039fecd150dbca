"""Telling the operator's hook of what no client is there to see. Only a session's owner does."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Final
from urllib.parse import urlencode

from acp_host.codec import Json, dumps
from acp_host.conversation.events import member
from acp_host.conversation.state import State
from acp_host.host.api import hooks
from acp_host.locations import viewer_address
from acp_host.store.queries import questions
from acp_host.store.store import Store
from acp_host.tasks import Tasks, logger

Notify = str | Callable[[Json], object]

_AT_ONCE: Final = 4
_MAX_WAITING: Final = 1000
_SUMMARY: Final = 300


class Notifier:
    def __init__(self, store: Store, hook: Notify | None, after: float, link: str | None) -> None:
        """`link` is the address of the web pages."""
        self.hook = partial(_run_command, hook) if isinstance(hook, str) else hook
        self.after = after
        self.link = link
        self.tasks = Tasks()
        self._store = store
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def question(self, session_id: str, key: int, state: State, ask_id: str) -> None:
        async def send() -> None:
            read = partial(questions.in_session, session_id=session_id, key=key, state=state)
            asked = next(each for each in await self._store.reading(read) if each.id == ask_id)
            about = asked.as_json()
            text = f"Waiting for an answer: {about['command'] or about['title']}"
            await self._send("question", session_id, state, text, question=about)

        self._spawn(send())

    def turn_ended(self, session_id: str, state: State, ending: Json) -> None:
        reason, error = ending.get("stopReason"), member(ending, "error", "message")
        how = "Finished" if reason == "end_turn" else f"Ended ({reason})"
        text = f"{how}: {state.title or session_id}"
        more = {"turn": state.turns, "stop_reason": reason, "error": error}
        self._spawn(self._send("turn_ended", session_id, state, text, **more))

    def _spawn(self, sending: Coroutine[Any, Any, None]) -> None:
        if self.hook and len(self.tasks) < _MAX_WAITING:
            self.tasks.spawn(sending)
            return
        sending.close()
        if self.hook:
            logger.warning("Dropped a notification, as %d are waiting", _MAX_WAITING)

    async def _send(self, kind: str, session_id: str, state: State, text: str, **more: Any) -> None:
        assert self.hook
        base = self.link
        with suppress(OSError):
            base = base or viewer_address(self._store.database.name).read_text()
        event = {
            "event": kind,
            "text": " ".join(text[:_SUMMARY].split()),
            "link": base and f"{base.rstrip('/')}/session?{urlencode({'id': session_id})}",
            "session_id": session_id,
            "title": state.title,
            "owner": state.owner,
            "cwd": state.cwd,
        }
        try:
            async with self._slots:
                await hooks.call(self.hook, event | more)
        except Exception as error:
            logger.warning("The notification failed: %r", error)


async def _run_command(command: str, event: Json) -> None:
    """Users' text goes on standard input alone, so no shell ever reads it."""
    process = await asyncio.create_subprocess_shell(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    )
    try:
        await process.communicate(dumps(event) + b"\n")
    finally:
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
            await process.wait()
    if process.returncode:
        raise RuntimeError(f"Its command ended with status {process.returncode}")
