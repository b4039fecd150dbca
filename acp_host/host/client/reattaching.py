"""Taking up a relay's session where its last connection left off, which may have been elsewhere."""

from functools import partial

from acp_host.codec import Json
from acp_host.conversation.events import Entry, Event, Fact
from acp_host.host.client import opening
from acp_host.host.client.attachment import Attachment
from acp_host.host.client.call import Call
from acp_host.host.client.state import ClientState
from acp_host.host.session import belonging
from acp_host.protocol import errors, requests
from acp_host.protocol.dialect_v1 import V1Dialect
from acp_host.protocol.jsonrpc import Request
from acp_host.store.database import Connection
from acp_host.store.log import LogReader
from acp_host.store.queries.transcript import turn_at, turn_start


async def reattach(connection: ClientState, call: Call) -> None:
    """Answers with the prompts that never arrived, once the client has all that it missed."""
    request, peer = requests.Reattach.read(call.params), connection.peer
    if not peer.returns or request.session_id in connection.attachments:
        raise errors.method_not_found(call.method)
    async with connection.sessions.open(request.session_id, peer.caller) as hosted:
        await opening.check_directories(connection, [hosted.state.cwd])
        if request.seq > hosted.state.head:
            raise errors.RpcError(errors.INVALID_PARAMS, "The session's log has been set back")
        attachment = connection.attach(hosted)
        try:
            if not await belonging.belongs(hosted, peer.backend_names):
                attachment.deferred = {}
            elif not peer.caller.read_only:
                await hosted.reopen(peer.caller.name, None)
            own = _OwnPrompts(connection, attachment, request)
            await _recall(attachment, request, own)
            await attachment.go_on(call, request.seq, own.notice, own.outcome)
        except BaseException:
            for prompt in attachment.prompts.values():  # the relay deals with them
                prompt.forget()
            attachment.detach()
            raise


async def _recall(attachment: Attachment, request: requests.Reattach, own: _OwnPrompts) -> None:
    """Go through what the client already has of this turn, to know what it knows."""
    hosted = attachment.hosted

    def start(conn: Connection) -> int:
        first = turn_start(conn, hosted.key, turn_at(conn, hosted.key, request.seq))
        return min(request.since, request.seq, (first or 1) - 1)

    attachment.dialect.current(hosted.state)
    reader = LogReader(hosted.key, await hosted.store.reading(start))
    while reader.after < request.seq:
        for entry in await hosted.store.reading(partial(reader.whole_page, until=request.seq)):
            own.notice(entry)
            attachment.recall(entry)


class _OwnPrompts:
    """Finds the relay's prompts in the log, by their keys."""

    def __init__(
        self, connection: ClientState, attachment: Attachment, request: requests.Reattach
    ) -> None:
        self._connection = connection
        self._attachment = attachment
        self._prefix = request.own
        self._unfound = dict(request.prompts)

    def notice(self, entry: Entry) -> None:
        if not isinstance(entry, Event) or entry.kind not in (Fact.HELD, Fact.INSERTED):
            return
        attachment, fact, state = self._attachment, entry.update, self._attachment.hosted.state
        key, prompt_id = fact.get("key") or "", fact["promptId"]
        if key in self._unfound:
            call = self._connection.open(Request(self._unfound.pop(key), "session/prompt", {}))
            call.session_id, call.prompt_id = attachment.hosted.id, prompt_id
            attachment.prompts[prompt_id] = call
        elif not key.startswith(self._prefix):
            return
        elif isinstance(attachment.dialect, V1Dialect):  # any other would still be unanswered
            attachment.dialect.own_steers.add(prompt_id)
        if prompt_id in state.held or (state.in_turn and prompt_id == state.prompt_id):
            attachment.hosted.origins[prompt_id] = attachment

    def outcome(self) -> Json:
        return {"unsent": [*self._unfound.values()]}
