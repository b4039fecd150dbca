"""The questions of one session that are open on one client."""

from functools import partial

from acp_host.codec import Json, is_within_depth
from acp_host.conversation import asks
from acp_host.conversation.events import member
from acp_host.host.api.peer import Peer
from acp_host.host.session.hosted import HostedSession
from acp_host.protocol import reconnecting
from acp_host.protocol.dialect import Dialect
from acp_host.protocol.jsonrpc import Response


class OpenQuestions:
    def __init__(self, hosted: HostedSession, peer: Peer, dialect: Dialect) -> None:
        self.passed: set[str] = set()  # those that this client will not answer
        self._hosted = hosted
        self._peer = peer
        self._dialect = dialect
        self._requests: dict[str, int] = {}  # ask ID -> request ID
        self._visits: set[str] = set()  # the URL elicitations that it has accepted

    def __contains__(self, ask_id: str) -> bool:
        return ask_id in self._requests

    def ask(self, ask_id: str, ask: Json) -> None:
        hosted, peer = self._hosted, self._peer
        self.withdraw(ask_id)
        if (params := self._dialect.ask(ask_id, ask)) is None:
            self.passed.add(ask_id)
        else:
            answered = partial(self._answered, ask_id, ask)
            params |= {reconnecting.ASK_ID: ask_id} if peer.returns else {}
            self._requests[ask_id] = peer.start_request(ask["method"], params, hosted.id, answered)
        hosted.clients_changed()

    def withdraw(self, ask_id: str) -> None:
        self.passed.discard(ask_id)
        if request_id := self._requests.pop(ask_id, None):
            self._peer.cancel_request(request_id, self._hosted.id)

    def withdraw_all(self) -> None:
        for ask_id in list(self._requests):
            self.withdraw(ask_id)

    def complete_visit(self, params: Json) -> None:
        """Pass on the end of a URL elicitation, if it was this client that accepted it."""
        if (visit := str(member(params, "elicitationId"))) in self._visits:
            self._visits.remove(visit)
            self._peer.notify(asks.ELICITATION_COMPLETE, params, self._hosted.id)

    def _answered(self, ask_id: str, ask: Json, response: Response) -> None:
        self._requests.pop(ask_id, None)
        if asks.decides(ask, response.result) and is_within_depth(response.result):
            if "elicitationId" in ask["params"]:
                self._visits.add(str(ask["params"]["elicitationId"]))
            actor = asks.decider(ask, response.result, self._peer.caller.name)
            self._hosted.answer(ask_id, response.result, actor)
        else:
            self.passed.add(ask_id)
            self._hosted.clients_changed()
