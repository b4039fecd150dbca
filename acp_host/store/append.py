"""The one way that events reach the database."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection

from acp_host.codec import Json
from acp_host.conversation.events import GENESIS, Entry, extend_chain
from acp_host.conversation.state import State
from acp_host.store import agents
from acp_host.store.database import Advance, Database, MoreText
from acp_host.store.log import LogEncoder
from acp_host.store.projector import Changes, Projector, summary
from acp_host.store.statement import BulkInsert, updating
from acp_host.store.tables import events, inbox, sessions

_INSERT_EVENT = BulkInsert(events)
_REPLY = updating(inbox, "command", "reply")


class Tip:
    """The end of a session's log, as its writer knows it. Unusable after a failed append."""

    def __init__(
        self,
        session_id: str,
        key: int = 0,
        state: State | None = None,
        chain: bytes = GENESIS,
        epoch: int = 0,
        holder: str | None = None,
        imported: int = 0,
    ) -> None:
        self.session_id = session_id
        self.key = key  # 0 until the first append creates the session
        self.chain = chain
        self.epoch = epoch
        self.holder = holder
        self.imported = imported  # the last event that came from an export
        self.encoder = LogEncoder()
        self.projector = Projector(state or State(), chain)

    @property
    def state(self) -> State:
        return self.projector.state


@dataclass(slots=True, eq=False)
class Batch:
    tip: Tip
    entries: list[Entry]
    # Replies to commands in the inbox, so that a command and its effect commit together.
    replies: list[Json] = field(default_factory=list)
    minted: set[str] = field(default_factory=set)  # new IDs, which need no look-up
    # Called in the writing thread, once Python's part is done and the database's begins.
    on_prepared: Callable[[], object] | None = None


def append(database: Database, conn: Connection, batches: Sequence[Batch]) -> list[Batch]:
    """Write each batch whose session nobody else has written to or taken. Returns the others."""
    chains = {batch: _chains(batch) for batch in batches}
    for batch in batches:
        if not batch.tip.key:
            _create(database, conn, batch.tip)
    moves = [
        Advance(tip.key, tip.epoch, tip.state.head, _head(batch), (links or [tip.chain])[-1])
        for batch, links in chains.items()
        if (tip := batch.tip).key
    ]
    moved = database.advance(conn, moves)
    _write(database, conn, {b: links for b, links in chains.items() if b.tip.key in moved})
    _REPLY.run_many(conn, [r for batch in batches if batch.tip.key in moved for r in batch.replies])
    if moved:
        database.notify(conn, moved)
    return [batch for batch in batches if batch.tip.key not in moved]


def write_rows(database: Database, conn: Connection, tip: Tip, entries: list[Entry]) -> None:
    """Write under a key that has no session yet, and so no head to move."""
    batch = Batch(tip, entries)
    _write(database, conn, {batch: _chains(batch)})


def settle(database: Database, conn: Connection, tip: Tip) -> None:
    """Index the messages that a log ends in the middle of, or every search would read them."""
    changes = Changes()
    tip.projector.settle(conn, tip.key, changes)
    changes.write(database, conn)


def _write(database: Database, conn: Connection, chains: dict[Batch, list[bytes]]) -> None:
    rows: list[Json] = []
    more_text: list[MoreText] = []
    changes = Changes()
    agent_rows: list[Json] = []
    for batch, links in chains.items():
        tip = batch.tip
        if batch.entries:
            for entry in batch.entries:
                tip.encoder.encode(tip.key, entry, rows, more_text)
            tip.projector.minted = batch.minted
            tip.projector.project(conn, tip.key, batch.entries, links, changes)
            tip.chain = links[-1]
            agent_rows += agents.rows_in(tip.session_id, batch.entries)
    for batch in chains:
        if batch.on_prepared:
            batch.on_prepared()
    _INSERT_EVENT.run_many(conn, rows)
    database.insert_text(conn, more_text)
    agents.RECORD.run_many(conn, agent_rows)
    changes.write(database, conn)


def _head(batch: Batch) -> int:
    return batch.entries[-1].last_seq if batch.entries else batch.tip.state.head


def _chains(batch: Batch) -> list[bytes]:
    chain = batch.tip.chain
    return [chain := extend_chain(chain, entry) for entry in batch.entries]


def _create(database: Database, conn: Connection, tip: Tip) -> None:
    lease = {"holder": tip.holder, "epoch": tip.epoch}
    row = {"session_id": tip.session_id, "head": 0, "chain": GENESIS} | lease | summary(tip.state)
    statement = database.insert(sessions).on_conflict_do_nothing().returning(sessions.c.key)
    tip.key = conn.execute(statement, row).scalar() or 0
