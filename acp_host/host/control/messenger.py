"""Getting a command to a session's owner, from a process that runs no turns itself."""

import os
from contextlib import suppress
from functools import partial
from typing import Final

import anyio

from acp_host.codec import Json
from acp_host.conversation.commands import Command
from acp_host.host.cluster.membership import Cluster
from acp_host.host.session.inbox import outcome
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.store import coordination
from acp_host.store.errors import StoreError
from acp_host.store.sessions import key_of
from acp_host.store.store import Store

_PATIENCE: Final = 30.0  # enough for another host to take over from a dead one
_INTERVAL: Final = 0.02


async def deliver(
    store: Store, session_id: str, command: Command, actor: str, host_id: str | None
) -> Json:
    """If no host is busy with the session, it goes to `host_id`. With none, the command is late."""
    database, sender = store.database, os.urandom(12).hex()
    # Owners take commands only from a process that shows that it is alive.
    cluster = Cluster(sender, store, _PATIENCE, lambda: {"kind": "command", "backend": "-"})
    try:
        await cluster.join()
        key = await store.reading(lambda conn: key_of(conn, session_id))
        post = partial(coordination.post, database, session=key, sender=sender)
        posted = await store.writing(partial(post, command=command.as_json(actor)))
        with anyio.move_on_after(_PATIENCE):
            while (seen := (await cluster.survey([key])).seen.get(key)) and not seen.replies:
                if not (seen.busy and seen.holder):
                    if host_id is None:
                        return {"late": True}
                    if seen.holder != host_id:
                        assign = partial(coordination.assign, session=key, host_id=host_id)
                        await store.writing(partial(assign, database))
                await anyio.sleep(_INTERVAL)
            return outcome(seen.replies[posted] if seen else None, session_id)
        raise RpcError(INTERNAL_ERROR, "No host has replied. Look at the session before you retry")
    finally:
        with anyio.CancelScope(shield=True), suppress(StoreError):
            await cluster.leave()
            await anyio.to_thread.run_sync(database.drop_lock, sender)
