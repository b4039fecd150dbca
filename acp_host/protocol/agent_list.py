"""Reading a wrapped agent's answers to `session/list`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation.events import UNKNOWN_TIME, member, objects
from acp_host.conversation.fold import is_id
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError

MAX_LISTED: Final = 100_000
# How a prompt begins when history is handed over with it. Agents make titles from first prompts.
HANDOVER_OPENING: Final = "Below is a record of earlier turns"


async def every_page(request: Callable[[Json], Awaitable[Any]], params: Json) -> dict[str, Json]:
    """The rows of an agent's `session/list`, by its ID for each."""
    rows: dict[str, Json] = {}
    cursors: set[str] = set()
    while True:
        page = await request(params)
        for row in objects(member(page, "sessions")):
            if is_id(row.get("sessionId")) and isinstance(row.get("cwd"), str):
                rows.setdefault(row["sessionId"], row)
        cursor = member(page, "nextCursor")
        if not (cursor and isinstance(cursor, str)) or cursor in cursors:
            return rows
        if max(len(rows), len(cursors)) > MAX_LISTED:
            raise RpcError(INTERNAL_ERROR, f"The agent lists more than {MAX_LISTED:,} sessions")
        cursors.add(cursor)
        params = params | {"cursor": cursor}


def active_at(row: Json) -> int:
    """When the agent says that a session was last active."""
    with suppress(KeyError, TypeError, ValueError):
        moment = datetime.fromisoformat(row["updatedAt"])
        return max(round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000), 0)
    return UNKNOWN_TIME


def agents_title(row: Json) -> str | None:
    title = row.get("title")
    usable = isinstance(title, str) and title.strip() and not title.startswith(HANDOVER_OPENING)
    return title if usable else None
