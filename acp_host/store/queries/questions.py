"""The questions that wait for a person."""

from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import Connection, select

from acp_host.codec import Json
from acp_host.conversation import asks, subjects
from acp_host.conversation.events import objects, rfc3339
from acp_host.conversation.state import State
from acp_host.store import history
from acp_host.store.activity import abandoned_keys
from acp_host.store.database import Database
from acp_host.store.sessions import load_tip, visible
from acp_host.store.tables import IS_BUSY, sessions


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    session_id: str
    state: State  # its session's
    at: int
    seq: int  # of the tool call that it is about, or else its own
    method: str
    params: Json  # with all of that call

    def as_json(self) -> Json:
        subject, params = subjects.subject_of(self.params), self.params
        is_permission = self.method == asks.PERMISSION
        return {
            "id": self.id,
            "session_id": self.session_id,
            "session_title": self.state.title,
            "owner": self.state.owner,
            "cwd": self.state.cwd,
            "asked_at": rfc3339(self.at),
            "type": "permission" if is_permission else params.get("mode") or "form",
            "title": subject.title,
            "description": params.get("description"),
            **{name: getattr(subject, name) for name in ("kind", "tool", "command", "paths")},
            "tool_call": asks.subject_tool_call(params),
            "options": [
                {"id": each.get("optionId"), "name": each.get("name"), "kind": each.get("kind")}
                for each in objects(params.get("options"))
            ],
            "schema": params.get("requestedSchema"),
            "url": params.get("url"),
        }


def in_session(conn: Connection, session_id: str, key: int, state: State) -> list[Question]:
    found = []
    for ask_id, ask in state.asked.items():
        call = (
            history.find(conn, key, about)
            if (about := asks.call_asked_about(ask["params"]))
            else None
        )
        seq, params = call.seq if call else ask["seq"], subjects.with_call(ask["params"], call)
        found.append(Question(ask_id, session_id, state, ask["at"], seq, ask["method"], params))
    return found


def waiting(database: Database, conn: Connection, owner: str | None) -> Iterator[Question]:
    """One owner's, or everyone's, by session. Those whose host has died can take no answer."""
    asking = select(*sessions.c["key", "session_id"]).where(
        IS_BUSY, sessions.c.activity == "waiting", sessions.c.holder.is_not(None)
    )
    rows = sorted(conn.execute(asking.where(*visible(owner, False))))
    dead = abandoned_keys(database, conn) if rows else set()
    for key, session_id in rows:
        if key not in dead:
            yield from in_session(conn, session_id, key, load_tip(conn, session_id).state)
