"""When to resend output that only grows to a client that cannot append to it."""

from typing import Final

from cachetools import LRUCache

from acp_host.codec import Json, dumps
from acp_host.conversation.fold import Key

ALWAYS_SENT_BYTES: Final = 1024 * 1024
_GROWTH: Final = 8
_REMEMBERED: Final = 4096


class Pacing:
    """Each chunk is sent until that has cost a megabyte. Later ones wait until they add an eighth.

    So the bytes sent grow with the output, and not with its square.
    """

    def __init__(self) -> None:
        # The output's size now and at the last sending, and that of all sendings together.
        self._sizes: LRUCache[Key, tuple[int, int, int]] = LRUCache(_REMEMBERED)

    def is_due(self, key: Key, chunk: Json) -> bool:
        """Count a chunk, and say whether to send everything now."""
        size, sent, spent = self._sizes.get(key, (0, 0, 0))
        size += len(dumps(chunk))
        due = spent + size <= ALWAYS_SENT_BYTES or (size - sent) * _GROWTH >= sent
        self._sizes[key] = (size, size, spent + size) if due else (size, sent, spent)
        return due

    def is_behind(self, key: Key) -> bool:
        size, sent, _ = self._sizes.get(key, (0, 0, 0))
        return size > sent

    def forget(self, key: Key) -> None:
        self._sizes.pop(key, None)
