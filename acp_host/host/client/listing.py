"""`session/list`: this backend's sessions in the log, and those that only its agent has."""

import os.path
from collections.abc import Iterator

from acp_host.codec import Json
from acp_host.conversation.events import ID_PREFIX_META, member, timestamp
from acp_host.conversation.fold import MAX_ID_BYTES
from acp_host.host.client.agent_sessions import alias
from acp_host.host.client.call import Call
from acp_host.host.client.state import ClientState
from acp_host.protocol import errors
from acp_host.protocol.agent_list import active_at, agents_title
from acp_host.protocol.requests import ListSessions
from acp_host.protocol.to_v1 import omit
from acp_host.store import agents, sessions
from acp_host.store.database import Connection
from acp_host.store.sessions import SessionInfo, SessionPage


async def list_sessions(client: ClientState, call: Call) -> Json:
    request, agent = ListSessions.read(call.params, client.lenient), client.capabilities.agent
    caller, theirs = client.peer.caller, dict[str, Json]()
    if client.lenient and agent and agent.can("list"):
        params = omit(call.params or {}, "cursor", *(() if agent.can("archive") else ["archived"]))
        theirs = await client.agent_sessions.promptly(params, request.cursor is None)

    def read(conn: Connection) -> Json:
        page = sessions.list_page(
            conn,
            *_conditions(conn, client, request),
            owner=caller.name if caller.role == "user" else None,
            archived=request.archived or "exclude",
            cursor=request.cursor,
        )
        rows = [_row(conn, info, request.cwd, theirs) for info in page.sessions]
        if theirs:
            rows += _unlogged(conn, client.peer.backend_names, request, page, theirs)
            rows.sort(key=active_at, reverse=True)
        return {"sessions": rows} | ({"nextCursor": page.next_cursor} if page.next_cursor else {})

    with errors.as_invalid_params():
        async with client.peer.outbox.turn():
            return await client.store.reading(read)


def _conditions(
    conn: Connection, client: ClientState, request: ListSessions
) -> Iterator[sessions.Condition]:
    backend, names = client.backend, client.peer.backend_names
    if isinstance(prefix := member(request.meta, ID_PREFIX_META), str):
        if len(prefix) > MAX_ID_BYTES:
            raise ValueError(f"{ID_PREFIX_META} may have at most {MAX_ID_BYTES} characters")
        yield sessions.id_begins_with(prefix)  # whoever names a session may have any backend's
    elif names:
        yield agents.held_with(names, backend.name if backend.relays else None)
    if request.cwd:
        yield sessions.in_directory(conn, request.cwd)


def _row(conn: Connection, info: SessionInfo, cwd: str | None, theirs: dict[str, Json]) -> Json:
    own = theirs.get(info.agent_session_id or "", {})
    title = agents_title(own)  # some agents show the title that they made nowhere else
    if title in (None, info.title) or sessions.titled_by_user(conn, info.session_id):
        title = info.title
    row = omit(own, "title", "additionalDirectories") | {
        "sessionId": info.session_id,
        "cwd": os.path.normpath(cwd) if cwd else info.cwd,  # as the editor spells its project
        "updatedAt": timestamp(info.updated_at),
        "archived": info.archived_at is not None,
    }
    optional = {"title": title, "additionalDirectories": info.additional_directories}
    return row | {name: value for name, value in optional.items() if value}


def _unlogged(
    conn: Connection,
    names: tuple[str, ...],
    request: ListSessions,
    page: SessionPage,
    theirs: dict[str, Json],
) -> list[Json]:
    """The agent's rows for sessions that the log never had, from the time that a page covers."""
    newest = sessions.read_cursor(request.cursor)[0] if request.cursor else float("inf")
    oldest = sessions.read_cursor(page.next_cursor)[0] if page.next_cursor else 0
    prefix = str(member(request.meta, ID_PREFIX_META) or "").strip().lower()
    rows = {
        agent_id: row
        for agent_id, row in theirs.items()
        if oldest <= active_at(row) < newest and agent_id.lower().startswith(prefix)
        if request.archived != "only" or row.get("archived")
    }
    known, taken = agents.session_ids(conn, names, rows), agents.in_use(conn, rows)
    return [
        row | {"sessionId": alias(names[0], agent_id)} if agent_id in taken else row
        for agent_id, row in rows.items()
        if agent_id not in known
    ]
