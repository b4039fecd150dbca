"""Sending history to a client that attaches: a page at a time, as fast as it reads."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from acp_host.conversation.events import Event, unwrap
from acp_host.conversation.fold import NOT_HISTORY, Entity
from acp_host.conversation.state import State
from acp_host.host.api.peer import Outbox
from acp_host.host.session.shared import SharedSession
from acp_host.protocol.dialect import Dialect
from acp_host.store import history, replay
from acp_host.store.database import Connection
from acp_host.store.log import LogReader


class Recipient(NamedTuple):
    session: SharedSession
    dialect: Dialect
    outbox: Outbox
    children: set[str]  # the subagents that it has been told of
    has_left: Callable[[], bool]


async def send(
    client: Recipient, state: State, after: int | None, route: str | None, known: bool
) -> None:
    """Send what lies between `after` and `state`. `known` says that the client was attached."""
    dialect, outbox = client.dialect, client.outbox
    if after is None:
        if state.busy and not known:
            await _send_unfinished(client, state, route)
        return
    if after:
        await _send_events(client, after, state.head, route)
    else:
        await _send_entities(client, state, route)
    for child in (*sorted(client.children), ""):
        outbox.put(dialect.frames(replay.COMPLETE, child, state.head), route)


async def _send_entities(client: Recipient, state: State, route: str | None) -> None:
    hosted, dialect, outbox = client.session, client.dialect, client.outbox
    dialect.restart()
    after = 0
    while after < state.head:
        async with outbox.turn():
            reading = partial(replay.read, hosted.key, state, dialect.version, after)
            page = await hosted.store.reading(reading)
        if client.has_left():
            return
        outbox.put(page.frames(dialect), route)
        client.children.update(entity.id for entity in page.entities if entity.type == "subagent")
        after = page.last_seq


async def _send_events(client: Recipient, after: int, until: int, route: str | None) -> None:
    hosted, dialect, outbox = client.session, client.dialect, client.outbox
    reader = LogReader(hosted.key, after)
    while reader.after < until:
        async with outbox.turn():
            entries = await hosted.store.reading(partial(reader.whole_page, until=until))
        for entry in entries:
            update = unwrap(entry.update)[1] if isinstance(entry, Event) else {}
            if update.get("sessionUpdate") not in NOT_HISTORY:
                outbox.put(dialect.live(entry, {}), route)


async def _send_unfinished(client: Recipient, state: State, route: str | None) -> None:
    """Even without a replay, a client must learn of background work before a state lists it."""
    hosted, dialect = client.session, client.dialect
    listed = state.background

    def read(conn: Connection) -> tuple[list[Entity], list[Entity | None]]:
        background = [history.find(conn, hosted.key, key, state.head) for key in listed]
        return history.unfinished(conn, hosted.key, state.head), background

    unfinished, background = await hosted.store.reading(read)
    for entity in unfinished:
        dialect.prime(entity)
    for entity in filter(None, background):
        client.outbox.put(dialect.replay(entity), route)
        if entity.type == "subagent":
            client.children.add(entity.id)
