"""Making a session, up to the moment when a client may be told of it."""

from contextlib import suppress

import anyio

from acp_host.codec import Json
from acp_host.conversation import commands
from acp_host.conversation.agent_note import AgentNote
from acp_host.host.api.turn import Purpose
from acp_host.host.session import belonging
from acp_host.host.session.hosted import HostedSession
from acp_host.host.session.shared import Subscriber
from acp_host.store.append import Tip
from acp_host.store.errors import ConflictError, StoreError
from acp_host.store.journal import created
from acp_host.store.maintenance import purge
from acp_host.tasks import logger


async def create(
    hosted: HostedSession,
    creator: Subscriber,
    settings: Json,
    values: Json,
    adopting: AgentNote | None = None,
) -> Json:
    """Make the session, and return what the backend adds to the response."""
    await hosted.cluster.join()
    hosted.refuse_if_stopping()
    tip, caller = Tip(hosted.id, holder=hosted.cluster.host_id, unlisted=True), creator.peer.caller
    runner = hosted.run(tip)
    backend = runner.backend
    runner.journal.add(created(settings["cwd"], caller.owner), caller.name)
    named = {"backend": next(iter(creator.peer.backend_names), backend.name)}
    belonging.adjust(runner.journal, backend, caller.name, settings | named)
    if adopting:  # in the first commit, so that an adoption that is cut short goes on later
        runner.journal.add(adopting.as_fact())
    hosted.quiet_until = runner.state.head
    try:
        await runner.journal.flush()
    except BaseException:
        hosted.creating, hosted.purged = False, True
        hosted.changed.notify()
        raise
    hosted.key = tip.key
    return await introduce(hosted, creator, "adopt" if adopting else "new", values)


async def introduce(
    hosted: HostedSession, creator: Subscriber, purpose: Purpose | None, values: Json
) -> Json:
    """Make a session that no client knows of ready, or else remove it.

    With a `purpose`, the backend opens it first.
    """
    hosted.creating, runner = True, None
    try:
        runner = await hosted.own()
        assert runner
        session = await runner.backend_session(creator, purpose) if purpose else None
        await configure(hosted, creator, values)
        await runner.journal.announce()
    except BaseException:
        if runner and isinstance(runner.journal.failure, ConflictError):
            raise runner.journal.failure from None  # it is another process's now
        with anyio.CancelScope(shield=True), suppress(StoreError):
            await discard(hosted)
        raise
    finally:
        hosted.creating = False
        hosted.changed.notify()
    hosted.clients_changed()
    return session.result() if session else {}


async def configure(hosted: HostedSession, client: Subscriber, values: Json) -> None:
    """Set the options that came with the request to open the session."""
    for name, value in values.items():
        try:
            if hosted.state.config.get(name, ...) != value:
                command = commands.Configure({name: value})
                await hosted.submit(command, client.peer.caller.name, client)
        except StoreError:
            raise
        except Exception as error:  # the response shows which of them were taken
            logger.info("The initial value of %s was refused: %r", name[:100], error)


async def discard(hosted: HostedSession) -> None:
    """Remove a session that no client has been told of."""
    await hosted.retire()
    hosted.purged = True
    await hosted.store.working(lambda database: purge.discard(database, hosted.key))
