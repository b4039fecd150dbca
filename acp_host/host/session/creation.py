"""Making a session, up to the moment when a client may be told of it."""

from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from acp_host.codec import Json
from acp_host.conversation.agent_note import AgentNote
from acp_host.host.api.turn import Purpose
from acp_host.host.session import belonging
from acp_host.store import agents, sessions
from acp_host.store.append import Tip
from acp_host.store.errors import ConflictError, StoreError
from acp_host.store.store import created

if TYPE_CHECKING:
    from acp_host.host.client.attachment import Attachment
    from acp_host.host.session.hosted import LiveSession


async def create(
    live: "LiveSession", creator: "Attachment", settings: Json, adopting: AgentNote | None = None
) -> Json:
    """Make the session, and return what the backend adds to the response."""
    await live.host.cluster.join()
    live.refuse_if_stopping()
    tip, caller = Tip(live.id, holder=live.host.id), creator.peer.caller
    runner, backend = live.run(tip), live.host.backend
    runner.journal.add(created(settings["cwd"], caller.owner), caller.name)
    named = {"backend": next(iter(creator.peer.backend_names), backend.name)}
    belonging.adjust(runner.journal, backend, caller.name, settings | named)
    if adopting:  # in the first commit, so that an adoption that is cut short goes on later
        runner.journal.add(adopting.as_fact())
    live.quiet_until = runner.state.head
    try:
        await runner.journal.flush()
    except BaseException:
        live.creating, live.purged = False, True
        live.changed.notify()
        raise
    live.key = tip.key
    return await introduce(live, creator, "adopt" if adopting else "new")


async def introduce(live: "LiveSession", creator: "Attachment", purpose: Purpose) -> Json:
    """Have the backend open a session that no client knows of, or else remove it."""
    live.creating, runner = True, None
    try:
        runner = await live.own()
        assert runner
        session = await runner.backend_session(creator, purpose)
        await creator.configure_at_start()
        await runner.journal.flush()
    except BaseException:
        if runner and isinstance(runner.journal.failure, ConflictError):
            raise runner.journal.failure from None  # it is another process's now
        with anyio.CancelScope(shield=True), suppress(StoreError):
            await discard(live)
        raise
    finally:
        live.creating = False
        live.changed.notify()
    live.clients_changed()
    return session.result()


async def rename(live: "LiveSession", session_id: str) -> None:
    """Give a session that is being made another ID, if that is unused."""
    assert live.runner
    journal, known = live.runner.journal, live.host.sessions
    await journal.flush()
    if session_id not in known and await live.host.store.writing(
        lambda conn: agents.rename(conn, live.key, session_id)
    ):
        known[session_id] = known.pop(live.id)
        live.id = journal.tip.session_id = session_id
        for attachment in live.attachments:
            attachment.dialect.address(session_id)


async def discard(live: "LiveSession") -> None:
    """Remove a session that no client has been told of."""
    await live.retire()
    live.purged = True
    store = live.host.store
    await store.writing(lambda conn: sessions.erase(store.database, conn, live.key))
