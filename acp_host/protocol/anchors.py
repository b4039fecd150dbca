"""Where a v1 client's cursors go. It is not sent its own prompts, so those cannot anchor one."""

from typing import Final

from cachetools import FIFOCache

from acp_host.codec import Json

_REMEMBERED: Final = 1024
_ID_FIELDS: Final = {"tool_call": "toolCallId", "compaction": "compactionId"}


class Anchors:
    def __init__(self) -> None:
        self._last: tuple[str, str] | None = None  # the type and ID of the last item that it has
        self._before: FIFOCache[str, tuple[str, str] | None] = FIFOCache(_REMEMBERED)

    def began(self, item_type: str, item_id: str, is_sent: bool = True) -> None:
        """The session itself has a new message, tool call or compaction."""
        if item_type == "user_message":
            self._before[item_id] = self._last
        self._last = (item_type, item_id) if is_sent else None

    def rewind(self, prompt_id: str) -> None:
        self._last = self._before.get(prompt_id)

    def before(self, prompt_id: str) -> Json | None:
        """An anchor after what came before a prompt, if the client has that."""
        if (item := self._before.get(prompt_id)) is None:
            return None
        return {"type": item[0], _ID_FIELDS.get(item[0], "messageId"): item[1], "position": "after"}
