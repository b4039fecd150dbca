"""A session's history as one client is sent it, a page at a time."""

from typing import Final, NamedTuple

from sqlalchemy import Connection

from acp_host.conversation import rewinds
from acp_host.conversation.fold import Entity
from acp_host.conversation.state import State
from acp_host.protocol.dialect import Dialect
from acp_host.protocol.dialect_v1 import shown_terminals
from acp_host.store import history

COMPLETE: Final = {"sessionUpdate": "replay_complete"}


class Page(NamedTuple):
    entities: list[Entity]
    terminals: list[Entity]  # v1 shows one inside its tool call, which may have come first
    last_seq: int  # after which the next page begins

    def frames(self, dialect: Dialect) -> bytes:
        for terminal in self.terminals:
            dialect.prime(terminal)
        return b"".join(map(dialect.replay, self.entities))


def read(session: int, state: State, version: int, after: int, conn: Connection) -> Page:
    page = history.page(conn, session, after, state.head, errors=version == 1)
    calls = page if version == 1 else []
    keys = [(call.child, "terminal", id_) for call in calls for id_ in shown_terminals(call)]
    found = (history.find(conn, session, key, state.head) for key in keys if "\0" not in key[2])
    last_seq = page[-1].seq if page else state.head
    return Page(rewinds.kept(page, state.rewinds), [*filter(None, found)], last_seq)
