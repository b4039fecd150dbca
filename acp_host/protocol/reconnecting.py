"""What a host and `acp-host stdio --url` add to ACP, so that the relay can connect again.

The host sends a session's frames in batches: BEGIN, the frames, and an END that says how far into
the log they reach. The relay passes on only whole batches, so it always knows where its editor
stands, and gives that to REATTACH on the next connection.
"""

from typing import Final

from acp_host.protocol.jsonrpc import notification_frame

HEADER: Final = "acp-host-reconnect"  # in the handshake, from each side that speaks this
REATTACH: Final = "_acp_host/reattach"
BEGIN: Final = notification_frame("_acp_host/begin", {})
END: Final = "_acp_host/end"
ASK_ID: Final = "_acp_host/ask"  # in the params of a question, which is the same on any connection


def end(session_id: str, seq: int | None) -> bytes:
    """`seq` is None once the client is no longer attached."""
    return notification_frame(END, [session_id, seq])
