"""The one way that events reach the database."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection

from acp_host.codec import Json
from acp_host.conversation.events import GENESIS, Entry, extend_chain
from acp_host.conversation.state import State
from acp_host.store import agents, commits, packing
from acp_host.store.database import Advance, Database
from acp_host.store.log import LogEncoder
from acp_host.store.projector import Changes, Projector, summary
from acp_host.store.statement import updating
from acp_host.store.tables import inbox, sessions

_REPLY = updating(inbox, "command", "reply")
_LIST = updating(sessions, "unlisted")


class Tip:
    """The end of a session's log, as its writer knows it. A failed append leaves it ahead."""

    def __init__(
        self,
        session_id: str,
        key: int = 0,
        state: State | None = None,
        chain: bytes = GENESIS,
        epoch: int = 0,
        holder: str | None = None,
        imported: int = 0,
        unlisted: bool = False,
    ) -> None:
        self.session_id = session_id
        self.key = key  # 0 until the first append creates the session
        self.chain = chain
        self.epoch = epoch
        self.holder = holder
        self.imported = imported  # the last event that came from an export
        self.unlisted = unlisted
        self.encoder = LogEncoder()
        self.projector = Projector(state or State(), chain)

    @property
    def state(self) -> State:
        return self.projector.state

    def return_to(self, stored: Tip) -> None:
        """Forget what an append that was rolled back has done. The lease stays its own."""
        self.key, self.chain, self.unlisted = stored.key, stored.chain, stored.unlisted
        self.encoder, self.projector = stored.encoder, stored.projector


@dataclass(slots=True, eq=False)
class Batch:
    tip: Tip
    entries: list[Entry]
    # Replies to commands in the inbox, so that a command and its effect commit together.
    replies: list[Json] = field(default_factory=list)
    minted: set[str] = field(default_factory=set)  # new IDs, which need no look-up
    weight: int = 0  # about its size in bytes
    withheld: bool = False  # from the feed, if its session is still unlisted
    # Called in the writing thread, once Python's part is done and the database's begins.
    on_prepared: Callable[[], object] | None = None


def append(
    database: Database, conn: Connection, batches: Sequence[Batch]
) -> tuple[list[Batch], int]:
    """Write each batch whose session nobody else has written to or taken.

    Returns the others, and the commit's position in the feed, or 0.
    """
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
    accepted = {batch: links for batch, links in chains.items() if batch.tip.key in moved}
    spans = [span for batch in accepted if (span := _span(conn, batch))]
    position = commits.record(database, conn, spans) if spans else 0
    _write(database, conn, accepted, position)
    if len(spans) < len(accepted):
        database.notify(conn, moved)
    _REPLY.run_many(conn, [reply for batch in accepted for reply in batch.replies])
    return [batch for batch in batches if batch not in accepted], position


def _span(conn: Connection, batch: Batch) -> tuple[int, int, int] | None:
    """What the feed gains."""
    tip = batch.tip
    if tip.unlisted and not batch.withheld:
        _LIST.run(conn, key=tip.key, unlisted=False)
        tip.unlisted = False
        return tip.key, 1, _head(batch)
    if batch.entries and not tip.unlisted:
        return tip.key, batch.entries[0].seq, batch.entries[-1].last_seq
    return None


def write_rows(database: Database, conn: Connection, tip: Tip, entries: list[Entry]) -> None:
    """Write under a key that has no session yet, and so no head to move."""
    batch = Batch(tip, entries)
    _write(database, conn, {batch: _chains(batch)}, 0)


def settle(database: Database, conn: Connection, tip: Tip) -> None:
    """Index the messages that a log ends in the middle of, or every search would read them."""
    changes = Changes()
    tip.projector.settle(conn, tip.key, changes)
    changes.write(database, conn)


def _write(
    database: Database, conn: Connection, chains: dict[Batch, list[bytes]], position: int
) -> None:
    rows: list[Json] = []
    for_tail: list[packing.MoreText] = []
    changes = Changes()
    agent_rows: list[Json] = []
    for batch, links in chains.items():
        tip, earlier_rows = batch.tip, len(rows)
        if batch.entries:
            runs: list[packing.MoreText] = []
            for entry in batch.entries:
                tip.encoder.encode(tip.key, entry, rows, runs)
            if position and len(rows) == earlier_rows and packing.fits_tail(runs):
                for_tail += runs
            else:
                rows += packing.packed_rows(runs)
                agent_rows += agents.rows_in(tip.session_id, batch.entries)
            tip.projector.minted = batch.minted
            tip.projector.project(conn, tip.key, batch.entries, links, changes)
            tip.chain = links[-1]
    for batch in chains:
        if batch.on_prepared:
            batch.on_prepared()
    packing.INSERT_EVENTS.run_many(conn, rows)
    packing.add_to_tail(conn, position, for_tail)
    agents.RECORD.run_many(conn, agent_rows)
    changes.write(database, conn)


def _head(batch: Batch) -> int:
    return batch.entries[-1].last_seq if batch.entries else batch.tip.state.head


def _chains(batch: Batch) -> list[bytes]:
    chain = batch.tip.chain
    return [chain := extend_chain(chain, entry) for entry in batch.entries]


def _create(database: Database, conn: Connection, tip: Tip) -> None:
    lease = {"holder": tip.holder, "epoch": tip.epoch, "unlisted": tip.unlisted}
    row = {"session_id": tip.session_id, "head": 0, "chain": GENESIS} | lease | summary(tip.state)
    statement = database.insert(sessions).on_conflict_do_nothing().returning(sessions.c.key)
    tip.key = conn.execute(statement, row).scalar() or 0
