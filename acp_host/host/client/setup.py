"""What a client's request to open a session means for the backend."""

from typing import Final

from acp_host.host.client.attachment import Attachment
from acp_host.protocol.requests import NewSession

_FOR_THE_AGENT: Final = {"additional_directories", "system_prompt"}


def set_up(attachment: Attachment, request: NewSession, lenient: bool) -> None:
    servers = request.mcp_servers or []
    if not attachment.peer.caller.local:
        # Both can name commands to run: agents read their launch options from `_meta`.
        attachment.unused_servers = servers
    elif lenient:  # advertised or not
        given = request.model_dump(by_alias=True, exclude_none=True, include=_FOR_THE_AGENT)
        attachment.mcp_servers, attachment.extra = servers, request.extra | given
    else:
        attachment.mcp_servers = [{"type": "stdio", **server} for server in servers]
        attachment.extra = request.extra


async def use_own_backend(attachment: Attachment) -> None:
    """This client's prompt is about to give the session to its backend, if another has it."""
    settings, attachment.deferred = attachment.deferred, None
    if settings:
        await attachment.hosted.reopen(attachment.peer.caller.name, settings)
