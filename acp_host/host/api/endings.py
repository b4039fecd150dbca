"""How a turn can end."""

from typing import Final

from acp_host.codec import Json
from acp_host.protocol import to_v1
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.store.errors import StoreError

STOP_REASONS: Final = (*to_v1.STOP_REASONS, "error")


def failure(error: RpcError) -> Json:
    return {"stopReason": "error", "error": error.as_json()}


def outage_error(cause: StoreError) -> RpcError:
    return RpcError(INTERNAL_ERROR, f"The turn could not be saved, so it was stopped: {cause}")
