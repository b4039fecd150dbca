"""What a v1 agent does outside a prompt. v1 has no states, so this goes by the agent's updates."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Final

from acp_host.codec import Json
from acp_host.conversation.events import FINAL_STATUSES, MESSAGE_CHUNKS, member
from acp_host.protocol import meta_terminals
from acp_host.wrapping.work import Work

# Seconds of silence that end such work: from an agent that marks ends, and after a cancel.
_QUIET_IF_MARKED: Final = 120.0
_QUIET_IF_CANCELLED: Final = 1.0
_STRAGGLING: Final = 0.25  # text this soon after a turn is the end of that turn
_TICK: Final = 0.1


class Activity:
    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self.background: list[Json] = []  # as the log has it
        self.last_heard = 0.0
        self._ended_at: float | None = None  # of the last turn
        self._marks_ends = False
        self._calls: dict[str, str] = {}  # the status of each unfinished one
        self._terminals: dict[str, str] = {}  # the call of each that has not exited
        self._children: set[str] = set()

    def patience(self, quiet: float) -> float:
        return _QUIET_IF_MARKED if self._marks_ends else quiet

    @property
    def _background_calls(self) -> set[object]:
        return {item.get("toolCallId") for item in self.background}

    def begins_work(self, update: Json) -> bool:
        """Whether an update that comes between turns begins one. A greeting does not."""
        kind = update["sessionUpdate"]
        if kind in ("tool_call", "user_message_chunk"):
            return True
        if member(update, "content", "text") == "":  # it only carries `_meta`
            return False
        ended_at = self._ended_at
        return (
            kind in MESSAGE_CHUNKS
            and ended_at is not None
            and self._clock() > ended_at + _STRAGGLING
        )

    def ends_work(self, update: Json) -> bool:
        """Whether it is how Claude's or Codex's adapter shows that the model has stopped."""
        meta = update.get("_meta")
        claude = update["sessionUpdate"] == "usage_update" and member(meta, "_claude/origin")
        codex = member(meta, "codex", "threadStatus", "type") in ("idle", "systemError")
        self._marks_ends |= bool(claude or codex)
        return bool(claude or codex)

    def note(self, update: Json) -> None:
        """Take in an update of the session itself, with the log's IDs."""
        kind = update["sessionUpdate"]
        if kind in ("tool_call", "tool_call_update"):
            self._note_call(update, kind == "tool_call")
        elif kind == "subagent_update" and (state := member(update, "state", "state")):
            (self._children.discard if state == "idle" else self._children.add)(update["sessionId"])

    def _note_call(self, call: Json, announced: bool) -> None:
        call_id, status = call["toolCallId"], call.get("status")
        if status in FINAL_STATUSES:
            self._calls.pop(call_id, None)
        elif announced or call_id in self._calls:
            self._calls[call_id] = status or self._calls.get(call_id, "pending")
        for name, report in meta_terminals.reports(call).items():
            if name == "terminal_info":
                self._terminals[report["terminal_id"]] = call_id
            elif name == "terminal_exit":
                self._terminals.pop(report["terminal_id"], None)
        if status in ("failed", "cancelled"):
            self._terminals = {t: owner for t, owner in self._terminals.items() if owner != call_id}

    def end_turn(self, cleanly: bool) -> None:
        """What is still running goes on in the background."""
        self._ended_at = self._clock()
        earlier = self._background_calls
        goes_on = {
            call: status
            for call, status in self._calls.items()
            if call in earlier or (cleanly and status == "in_progress")
        }
        self._keep_calls(goes_on)

    def forget_calls(self) -> None:
        """After Stop. An agent that never ends a call must not keep the session busy for good."""
        self._keep_calls({})

    def _keep_calls(self, goes_on: dict[str, str]) -> None:
        dropped = self._calls.keys() - goes_on.keys()
        self._terminals = {t: call for t, call in self._terminals.items() if call not in dropped}
        self._calls = goes_on

    def running(self) -> list[Json]:
        # A command that was sent to the background has a call that is over.
        detached = (t for t, call in self._terminals.items() if call not in self._calls)
        return [
            *({"type": "tool_call", "toolCallId": call} for call in self._calls),
            *({"type": "terminal", "terminalId": terminal} for terminal in detached),
            *({"type": "subagent", "sessionId": child} for child in sorted(self._children)),
        ]

    async def until_quiet(self, work: Work, quiet: float, is_asking: Callable[[], object]) -> None:
        earlier = self._background_calls
        while True:
            await asyncio.sleep(_TICK)
            silence = self._clock() - self.last_heard
            if work.cancelled:
                if silence > _QUIET_IF_CANCELLED:
                    return
            elif self._calls.keys() - earlier or is_asking():
                self.last_heard = self._clock()
            elif silence > self.patience(quiet):
                return
