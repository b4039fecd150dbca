"""What an agent says and asks about one session, on its way to the log and the clients."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final

from acp_host.backends.agent import files
from acp_host.backends.agent.ids import Ids
from acp_host.backends.agent.instance import Instance
from acp_host.backends.agent.options import Options
from acp_host.backends.agent.work import Work
from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.config import config_update
from acp_host.conversation.fold import NOT_HISTORY
from acp_host.host.turn import EndedError, Session
from acp_host.protocol import errors, from_v1
from acp_host.protocol.errors import RpcError
from acp_host.protocol.to_v1 import omit
from acp_host.store.errors import StoreError

_STREAMED: Final = frozenset({"agent_message_chunk", "agent_thought_chunk"})
_FROM_USER: Final = ("user_message", "user_message_chunk")
_OF_OPTIONS: Final = ("config_option_update", "current_mode_update")
_THE_HOSTS: Final = ("cursor_update", "replay_complete")
_WORKING: Final = ("running", "requires_action")


class Relay:
    """Lasts while one run of the agent has the session open."""

    def __init__(
        self,
        session: Session,
        instance: Instance,
        taken_ids: set[str],
        on_own_work: Callable[["Relay", Work], Awaitable[None]],
    ) -> None:
        self.instance = instance
        self.link = instance.link
        self.version = instance.handshake.version
        self.agent_id = ""  # the agent's ID for the session
        self.ids = Ids(taken_ids, self.version)
        self.options = Options(self.version)
        self.work: Work | None = None  # the latest
        self.restoring = True  # the agent's options are not yet the user's choices
        self.muted = False  # the agent is replaying what the log already has
        self.replayed = 0
        self._session = session
        self._on_own_work = on_own_work
        self._titles: dict[str, str] = {}
        self._working_children: set[str] = set()
        self._waiting_for_turn: list[Json] = []

    @property
    def busy(self) -> bool:
        return self.work is not None and not self.work.over.is_set()

    def route(self, agent_id: str) -> None:
        self.agent_id = agent_id
        self.instance.routes[agent_id] = self
        self.ids.sessions[agent_id] = self._session.id

    def unroute(self) -> None:
        routes = self.instance.routes
        for agent_id in [each for each, relay in routes.items() if relay is self]:
            del routes[agent_id]

    def begin(self, prompt: list[Json] | None) -> Work:
        self.ids.begin_turn()
        self._titles.clear()
        self.muted = False
        self.work = Work(self.version, prompt)
        return self.work

    async def publish_options(self) -> None:
        if not self.restoring and (options := self.options.current) != self._session.config_options:
            await self._session.emit(config_update(options))

    async def lost(self, error: RpcError) -> None:
        """The agent has gone, and all its work with it."""
        self.unroute()
        with suppress(EndedError, StoreError):
            state = {"state": "idle", "stopReason": "error"}
            for child in sorted(self._working_children):
                update = {"sessionUpdate": "subagent_update", "sessionId": child, "state": state}
                await self._session.emit(update)
            self._session.end_background()
        if self.work:
            self.work.end(error=error)

    # Notifications.

    def notified(self, method: str, params: Json) -> Awaitable[None] | None:
        if method != "session/update":
            if not method.startswith("_") or (self.muted and self.restoring):
                return None
            return self._session.notify(method, self._addressed(params))
        update = params["update"]
        streamed = update["sessionUpdate"] in _STREAMED and len(params) == 2
        if not streamed or self.muted or params["sessionId"] != self.agent_id:
            return self._update(params)
        if given := update.get("messageId"):
            update["messageId"] = self.ids.messages.get(given) or self.ids.logged("message", given)
        return self._session.emit(update)

    async def _update(self, params: Json) -> None:
        update, child = params["update"], self._child(params)
        kind = update["sessionUpdate"]
        if kind in _OF_OPTIONS and not child:
            self.options.absorb(update)
            await self.publish_options()
            return
        if kind in _THE_HOSTS:
            return
        if self.muted and (child or kind not in NOT_HISTORY):
            self.replayed += 1
            return
        if params.get("_meta"):  # the log keeps updates, not the notifications around them
            update["_meta"] = params["_meta"] | (update.get("_meta") or {})
        if kind in _FROM_USER and not child:
            await self._user_message(update)
        elif kind == "state_update" and not child:
            await self._state(update)
        elif kind == "subagent_update":
            await self._subagent(update, child)
        else:
            if kind == "tool_call":
                self.ids.announce_call(update["toolCallId"])
            if self.version == 1 and kind == "tool_call_update":
                update = from_v1.without_nulls(update)
            self.ids.to_log(update)
            if "toolCallId" in update and update.get("title"):
                self._titles[update["toolCallId"]] = update["title"]
            await self._session.emit(update, child=child)

    async def _user_message(self, update: Json) -> None:
        if self.work and self.work.is_echo(update):
            return
        if self.busy:
            await self._session.emit(self.ids.to_log(update))
        elif self.version > 1:  # it belongs to the work that the agent is about to begin
            self._waiting_for_turn.append(update)

    async def _state(self, update: Json) -> None:
        if not self.busy and update.get("state") in _WORKING:
            await self._on_own_work(self, self.begin(None))
            waiting, self._waiting_for_turn = self._waiting_for_turn, []
            for message in waiting:
                await self._user_message(message)
        await self._session.emit(self.ids.to_log(update))  # the host takes only `background`
        if self.work and self.busy:
            self.work.state_changed(update)

    async def _subagent(self, update: Json, parent: str) -> None:
        self.instance.routes[update["sessionId"]] = self
        await self._session.emit(self.ids.to_log(update), child=parent)
        child, state = update["sessionId"], update.get("state")
        if not isinstance(state, dict):
            return
        if state.get("state") in _WORKING and not parent:
            self._working_children.add(child)
        else:
            self._working_children.discard(child)
        if self.version == 1:  # v2 also has a subagent report its own state
            await self._session.emit({"sessionUpdate": "state_update", **state}, child=child)

    def _child(self, params: Json) -> str:
        given = params["sessionId"]
        return "" if given == self.agent_id else self.ids.logged("session", given)

    def _addressed(self, params: Json) -> Json:
        return params | {"sessionId": self._child(params) or self._session.id}

    # Requests.

    def requested(self, method: str, params: Json) -> Callable[[], Awaitable[Any]]:
        if method in (asks.PERMISSION, asks.ELICITATION):
            return partial(self._ask, method, self._question(method, params))
        if method.startswith("_"):
            return partial(self._session.request, method, self._addressed(params))
        if not self.instance.client.offers(method) or not method.startswith(("fs/", "terminal/")):
            raise errors.method_not_found(method)
        return partial(self._service, method, omit(params, "sessionId"))

    def _question(self, method: str, params: Json) -> Json:
        child, question = self._child(params), omit(params, "sessionId")
        if method == asks.PERMISSION and self.version == 1:
            call = question["toolCall"]
            if call.get("title"):
                self.ids.announce_call(call["toolCallId"])
            question = from_v1.permission(self.ids.to_log(question))
            question["title"] = (
                call.get("title") or self._titles.get(call["toolCallId"]) or question["title"]
            )
        else:
            self.ids.to_log(question)
        # A fork copies the log, so the session's own ID is left for the host to fill in.
        return question | {"sessionId": child} if child else question

    async def _ask(self, method: str, question: Json) -> Json:
        if self.work and self.busy and self.work.cancelled:
            return asks.no_answer(method)
        return await self._session.ask(method, question)

    async def _service(self, method: str, params: Json) -> Any:
        session = self._session
        if method.startswith("fs/") and not session.offers(method):
            await session.flush()  # what led to a write is on disk before the write is
            if not session.offers(method):
                roots = [session.cwd, *session.additional_directories]
                return await asyncio.to_thread(files.serve, method, params, roots)
        return await session.request(method, params)
