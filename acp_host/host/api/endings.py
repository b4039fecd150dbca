"""The events with which the host itself ends things, and speaks to the user."""

from collections.abc import Iterable
from typing import Final

from acp_host.codec import Json
from acp_host.conversation import turns
from acp_host.conversation.events import NOTICE_META, text_block
from acp_host.conversation.fold import Key
from acp_host.protocol import to_v1
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.store.errors import StoreError
from acp_host.store.journal import Journal

STOP_REASONS: Final = (*to_v1.STOP_REASONS, "error")


def failure(error: RpcError) -> Json:
    return {"stopReason": "error", "error": error.as_json()}


def outage_error(cause: StoreError) -> RpcError:
    return RpcError(INTERNAL_ERROR, f"The turn could not be saved, so it was stopped: {cause}")


def finish(journal: Journal, keys: Iterable[Key], status: str) -> None:
    """Give work that will never go on its final update."""
    for key in keys:
        if update := turns.final_update(key, journal.statuses, status):
            journal.add(update, child=key[0])


def tell(journal: Journal, text: str) -> None:
    """A message, not a notice: every client shows it, and a replay has it too."""
    content = [text_block(f"{text}\n\n")]
    journal.add(
        {"sessionUpdate": "agent_message", "content": content, "_meta": {NOTICE_META: True}}
    )
