"""How a turn can end."""

from typing import Final

from acp_host.codec import Json
from acp_host.conversation.events import HOST_CRASHED, HOST_STOPPED, NOT_SAVED
from acp_host.protocol import to_v1
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.store.errors import StoreError

STOP_REASONS: Final = (*to_v1.STOP_REASONS, "error")
STOPPED: Final = RpcError(INTERNAL_ERROR, HOST_STOPPED)
CRASHED: Final = RpcError(INTERNAL_ERROR, HOST_CRASHED)


def failure(error: RpcError) -> Json:
    return {"stopReason": "error", "error": error.as_json()}


def outage_error(cause: StoreError) -> RpcError:
    return RpcError(INTERNAL_ERROR, f"{NOT_SAVED}: {cause}")
