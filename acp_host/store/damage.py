"""Reading rows that a bad disk or an edit may have damaged."""

from typing import Any

from acp_host.codec import loads
from acp_host.store.errors import StoreError


class DamagedRowError(StoreError, ValueError):
    def __init__(self, cause: Exception) -> None:
        super().__init__(f"A stored row is damaged ({cause}). `acp-host verify` says where")


def stored_json(data: bytes | str) -> Any:
    try:
        return loads(data)
    except ValueError as error:
        raise DamagedRowError(error) from None
