"""The methods that take a session back to before one of its prompts."""

from contextlib import suppress
from typing import Final

from acp_host.codec import Json
from acp_host.conversation import commands
from acp_host.host.client.call import Call
from acp_host.host.client.state import ClientState
from acp_host.host.session import belonging
from acp_host.protocol import requests
from acp_host.protocol.errors import INVALID_PARAMS, INVALID_REQUEST, RpcError
from acp_host.store.errors import StoreError
from acp_host.store.queries import rewinding

_LISTED: Final = 50
_REFUSALS: Final = {
    "busy": "A turn is running or waiting in this session. Cancel it, and then rewind",
    "backgroundWork": "This session has work in the background. Stop it, and then rewind",
}


async def rewind(connection: ClientState, call: Call) -> Json:
    if "rewind" not in connection.peer.client.features:
        raise RpcError(INVALID_PARAMS, "A client must advertise session.rewind to rewind")
    outcome = await _rewind(connection, requests.Rewind.read(call.params))
    if reason := outcome.get("reason"):
        raise RpcError(INVALID_REQUEST, _REFUSALS[reason], outcome)
    return {"_meta": {requests.DROPPED_META: outcome}}


async def rewind_as_adapters_do(connection: ClientState, call: Call) -> Json:
    """Its caller trims its own view."""
    request = requests.Rewind.read(call.params)
    dialect = connection.attached(request.session_id).dialect
    dialect.own_rewind = request.cursor_id
    try:
        outcome = await _rewind(connection, request)
    finally:
        dialect.own_rewind = None
    if "reason" in outcome:
        return {"rewound": False, **outcome}
    return {"rewound": True, "_meta": {requests.DROPPED_META: outcome}}


async def _rewind(connection: ClientState, request: requests.Rewind) -> Json:
    attachment = connection.attached(request.session_id)
    outcome = await attachment.submit(commands.Rewind(request.cursor_id))
    # If this comes to nothing, the agent is rewound when it next opens the session.
    if connection.backend.relays and "reason" not in outcome:
        with suppress(StoreError):
            if await belonging.belongs(attachment.hosted, connection.peer.backend_names):
                await attachment.submit(commands.Prepare(), wait=False)
    return outcome


async def prompts(connection: ClientState, call: Call) -> Json:
    """For a client that keeps no cursors."""
    key = connection.attached(requests.SessionParams.read(call.params).session_id).hosted.key
    return {"prompts": await connection.store.reading(lambda c: rewinding.points(c, key, _LISTED))}
