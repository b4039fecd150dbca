"""Sending history to a client that attaches: a page at a time, as fast as it reads."""

from functools import partial
from typing import TYPE_CHECKING, Final

from acp_host.conversation.events import Event, unwrap
from acp_host.conversation.fold import NOT_HISTORY, Entity
from acp_host.conversation.state import State
from acp_host.protocol.dialect_v1 import shown_terminals
from acp_host.store import history
from acp_host.store.database import Connection
from acp_host.store.log import LogReader

if TYPE_CHECKING:
    from acp_host.host.client.attachment import Attachment

_COMPLETE: Final = {"sessionUpdate": "replay_complete"}


async def send(
    attachment: "Attachment", state: State, after: int | None, route: str | None, known: bool
) -> None:
    """Send what lies between `after` and `state`. `known` says that the client was attached."""
    dialect, outbox = attachment.dialect, attachment.peer.outbox
    if after is None:
        if state.busy and not known:
            await _send_unfinished(attachment, state, route)
        return
    if after:
        await _send_events(attachment, after, state.head, route)
    else:
        await _send_entities(attachment, state.head, route)
    for child in (*sorted(attachment.children), ""):
        outbox.put(dialect.frames(_COMPLETE, child, state.head), route)


async def _send_entities(attachment: "Attachment", until: int, route: str | None) -> None:
    live, dialect, outbox = attachment.live, attachment.dialect, attachment.peer.outbox

    def next_page(conn: Connection, after: int) -> tuple[list[Entity], list[Entity]]:
        page = history.page(conn, live.key, after, until)
        # v1 shows a terminal inside its tool call, which may have come first.
        calls = page if dialect.version == 1 else []
        keys = [(call.child, "terminal", id_) for call in calls for id_ in shown_terminals(call)]
        found = (history.find(conn, live.key, key, until) for key in keys if "\0" not in key[2])
        return page, [terminal for terminal in found if terminal]

    dialect.restart()
    after = 0
    while after < until:
        await outbox.room()
        page, terminals = await live.host.store.reading(partial(next_page, after=after))
        if not page or attachment.detached:
            return
        for terminal in terminals:
            dialect.prime(terminal)
        outbox.put(b"".join(map(dialect.replay, page)), route)
        attachment.children.update(entity.id for entity in page if entity.type == "subagent")
        after = page[-1].seq


async def _send_events(attachment: "Attachment", after: int, until: int, route: str | None) -> None:
    live, dialect, outbox = attachment.live, attachment.dialect, attachment.peer.outbox
    reader = LogReader(live.key, after)
    while entries := await live.host.store.reading(partial(reader.page, until=until)):
        for entry in entries:
            update = unwrap(entry.update)[1] if isinstance(entry, Event) else {}
            if update.get("sessionUpdate") not in NOT_HISTORY:
                outbox.put(dialect.live(entry, {}), route)
        await outbox.room()


async def _send_unfinished(attachment: "Attachment", state: State, route: str | None) -> None:
    """Even without a replay, a client must learn of background work before a state lists it."""
    live, dialect = attachment.live, attachment.dialect
    listed = state.background

    def read(conn: Connection) -> tuple[list[Entity], list[Entity | None]]:
        background = [history.find(conn, live.key, key, state.head) for key in listed]
        return history.unfinished(conn, live.key, state.head), background

    unfinished, background = await live.host.store.reading(read)
    for entity in unfinished:
        dialect.prime(entity)
    for entity in filter(None, background):
        attachment.peer.outbox.put(dialect.replay(entity), route)
        if entity.type == "subagent":
            attachment.children.add(entity.id)
