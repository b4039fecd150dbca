"""What a log says of a tool call beyond the call's own updates: `Entity.audit`.

permission   an answer's outcome, "waiting", or else why nobody was asked: ALWAYS or MODE
by, at       who decided that, and when
allowed      whether an earlier request about it was allowed, so that a part of it may have run
mode         the session's, if nobody was asked
status       "interrupted" or "unknown", if nobody reported how it ended
ended_at     when an interrupted one was last known to run
seq          the last event that changed any of these
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

from acp_host.codec import Json, storable
from acp_host.conversation import asks
from acp_host.conversation.events import (
    FINAL_STATUSES,
    Event,
    Fact,
    is_interruption,
    member,
    typed,
    unwrap,
)
from acp_host.conversation.fold import Entity, Key, key_of
from acp_host.conversation.state import State

ALWAYS: Final = "earlier_allow_always"
MODE: Final = "mode"
_CLOSING_MS: Final = 1000
_COMPOUND: Final = re.compile(r"[;&|<>`\n]|\$\(")

Change = tuple[Key, Json]


def status_of(entity: Entity) -> str | None:
    """A tool call's or a compaction's, for every reader but a client."""
    return entity.audit.get("status") or entity.status


def changed(audit: Json, seq: int, change: Json) -> Json:
    if "permission" in change and audit.get("permission") in ("allow_once", "allow_always"):
        change = change | {"allowed": True}
    return {name: value for name, value in (audit | change).items() if value} | {"seq": seq}


def rule_of(call: Entity) -> str:
    """What "always" is taken to cover: the same tool, and of commands the same first words."""
    fields = call.fields
    tool = fields.get("name") or member(fields, "_meta", "claudeCode", "toolName")
    command = typed(fields.get("rawInput"), "command", str) or ""
    is_named = fields.get("kind", "other") != "other"
    what = tool or (fields["kind"] if is_named else fields.get("title"))
    words = command[:1000].split()
    # One that chains or redirects is more than its first words.
    return storable(f"{what!s:.100} {' '.join(words if _COMPOUND.search(command) else words[:2])}")


@dataclass(slots=True)
class _Closing:
    """Updates that look like a host's, ending the work that was cut short."""

    alive_at: int
    is_certain: bool = False
    keys: list[Key] = field(default_factory=list)


class Auditor:
    """Follows one session's events, and says how each changes its calls' `audit`."""

    def __init__(self) -> None:
        self.running: dict[Key, None] = {}  # the unfinished calls, unless they are unknown already
        self.grants: dict[str, Json] = {}  # who chose "always" and when, by rule
        self.alive_at: int | None = None  # if the latest event ended interrupted work
        self._closing: _Closing | None = None

    def updated(self, call: Entity, event: Event, state: State) -> None:
        """A call has taken one of its own updates."""
        change: Json = {}
        if call.status not in FINAL_STATUSES:
            self.running[call.key] = None
        else:
            self.running.pop(call.key, None)
        if call.audit.get("status") == "unknown":
            # Format 0001 called such a one cancelled, when it closed the backend.
            if event.turn is None and _is_bare(event, "cancelled"):
                return
            change["status"] = None
        if "permission" not in call.audit and call.status != "pending" and event.at:
            mode = state.mode.get("value")
            if grant := self.grants and self.grants.get(rule_of(call)):
                change |= {"permission": ALWAYS, "mode": mode, **grant}
            elif mode:
                setter = {"by": state.mode["by"], "at": state.mode["by"] and state.mode["at"]}
                change |= {"permission": MODE, "mode": mode, **setter}
        if change:
            call.audit = changed(call.audit, event.seq, change)

    def before(self, event: Event, state: State) -> Iterator[Change]:
        """The changes that an event makes to other calls, given the state that it meets."""
        fact, self.alive_at = event.update, None
        closing, self._closing = self._closing, None
        if event.kind == Fact.INTERRUPTED:
            self._closing = _Closing(min(max(fact.get("aliveAt", 0), state.at), event.at), True)
        elif event.kind == "state_update":
            if (closing and closing.is_certain) or is_interruption(fact):
                self.alive_at = closing.alive_at if closing else state.at
                for key in closing.keys if closing else ():
                    yield key, {"status": "interrupted", "ended_at": self.alive_at}
        elif (closing and closing.is_certain) or _looks_closing(event):
            # Format 0001 has no fact before them, only the gap that the downtime left.
            if not closing or not (closing.is_certain or event.at - state.at < _CLOSING_MS):
                closing = _Closing(state.at)
            self._closing = closing
            if (ended := key_of(event)) and ended[1] == "tool_call":
                closing.keys.append(ended)
        if event.kind == Fact.ASKED and fact["method"] == asks.PERMISSION:
            if call := asks.call_asked_about(fact["params"]):
                yield call, {"permission": "waiting", "by": None, "at": None, "mode": None}
        elif event.kind == Fact.ANSWERED and (ask := state.asked.get(fact["askId"])):
            call = asks.call_asked_about(ask["params"])
            if call and ask["method"] == asks.PERMISSION:
                outcome = asks.outcome_of(ask["params"], fact["result"])
                yield call, {"permission": outcome, "by": event.actor, "at": event.at}

    def after(self, state: State) -> Iterator[Change]:
        """Outside a turn, only what is listed as background or asked about is known to go on."""
        if self.running and not state.in_turn:
            asked = (asks.call_asked_about(ask["params"]) for ask in state.asked.values())
            going_on = {*state.background, *asked}
            for key in [key for key in self.running if key not in going_on]:
                del self.running[key]
                yield key, {"status": "unknown"}


def _is_bare(event: Event, status: str) -> bool:
    update = unwrap(event.update)[1]
    return len(update) == 3 and update.get("status") == status


def _looks_closing(event: Event) -> bool:
    if event.kind == Fact.ANSWERED:
        return event.actor is None
    update = unwrap(event.update)[1]
    is_other = update.get("exitStatus") == {} or member(update, "state", "stopReason") == "error"
    return is_other or _is_bare(event, "failed")
