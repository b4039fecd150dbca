"""When to resend output that only grows to a client that cannot append to it."""

from typing import Final

from cachetools import LRUCache

from acp_host.conversation.fold import Key

ALWAYS_SENT: Final = 100
_GROWTH: Final = 8
_REMEMBERED: Final = 4096


class Pacing:
    """Each of the first chunks is sent, and later ones once they add an eighth to the count.

    So the bytes sent grow with the output, and not with its square.
    """

    def __init__(self) -> None:
        # The chunks so far, and at the last sending.
        self._counts: LRUCache[Key, tuple[int, int]] = LRUCache(_REMEMBERED)

    def is_due(self, key: Key) -> bool:
        """Count a chunk, and say whether to send everything now."""
        count, sent = self._counts.get(key, (0, 0))
        count += 1
        due = count <= ALWAYS_SENT or (count - sent) * _GROWTH >= sent
        self._counts[key] = count, count if due else sent
        return due

    def is_behind(self, key: Key) -> bool:
        count, sent = self._counts.get(key, (0, 0))
        return count > sent

    def forget(self, key: Key) -> None:
        self._counts.pop(key, None)
