"""What an agent says and asks about one session, on its way to the log and the clients."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Final, Protocol

from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.config import config_update
from acp_host.conversation.events import FROM_USER, WORKING_STATES, member, objects, text_of
from acp_host.conversation.fold import NOT_HISTORY
from acp_host.host.api.relay_session import SECRET_NAME, RelaySession
from acp_host.host.api.secrets import server_settings
from acp_host.protocol import errors, from_v1, held_back
from acp_host.protocol.errors import RpcError
from acp_host.protocol.to_v1 import omit
from acp_host.toolkit import EndedError, Redactor, StoreError, serve_file
from acp_host.wrapping.instance import Instance
from acp_host.wrapping.options import Options
from acp_host.wrapping.own_work import Activity
from acp_host.wrapping.replayed import Replay, blocks_of
from acp_host.wrapping.transcriber import Transcriber, with_envelope
from acp_host.wrapping.work import Work

_STREAMED: Final = frozenset({"agent_message_chunk", "agent_thought_chunk"})
_OF_OPTIONS: Final = ("config_option_update", "current_mode_update")
_OF_OPTIONS_UPDATE: Final = ("sessionUpdate", "configOptions")
_CONVERSATION: Final = ("user_", "agent_", "tool_call", "terminal_", "plan", "subagent_update")
_REPLAY_TAIL: Final = 1.0  # seconds of silence after which a v1 replay is surely over


class Listener(Protocol):
    async def own_work_began(self, relay: Relay, work: Work) -> None: ...

    def background_ended(self, relay: Relay) -> None: ...


class Relay:
    """Lasts while one run of the agent has the session open."""

    def __init__(
        self, session: RelaySession, instance: Instance, taken_ids: set[str], listener: Listener
    ) -> None:
        self.instance = instance
        self.link = instance.link
        self.version = instance.agent.version
        self.agent_id = ""  # the agent's ID for the session
        self.transcriber = Transcriber(taken_ids, self.version)
        self.ids = self.transcriber.ids
        self.options = Options(self.version)
        self.activity = Activity()
        self.work: Work | None = None  # the latest
        self.restoring = True  # the agent's options are not yet the user's choices
        self.replay: Replay | None = None  # while the agent replays
        self.gives_titles = False
        self.steers: list[str] = []  # in the log already, and not yet echoed
        self.setup: Json = {}  # the rest of the agent's answer to opening the session
        self._session = session
        self._listener = listener
        self._credentials = Redactor()
        for name, value in server_settings(session.mcp_servers):
            if SECRET_NAME.search(name):  # another value may well be the name of a model
                self._credentials.add_key(value)
        self._muted_until = 0.0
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

    def end_replay(self) -> Replay:
        """A v1 replay may run on past its response, so history is ignored a little longer."""
        replay, self.replay = self.replay or Replay(), None
        self._muted_until = monotonic() + _REPLAY_TAIL if self.version == 1 else 0.0
        return replay

    def unmute(self) -> None:
        self._muted_until = 0.0

    def begin(self, prompt: list[Json] | None) -> Work:
        self.transcriber.begin_turn()
        self.unmute()
        self.work = Work(self.version, prompt)
        return self.work

    async def publish_options(self, extra: Json | None = None) -> None:
        if not self.restoring:
            self.publish_setup()
            options, says_more = self.options.current, omit(extra or {}, *_OF_OPTIONS_UPDATE)
            if says_more or options != self._session.config_options:
                await self._session.emit((extra or {}) | config_update(options))

    def publish_setup(self) -> None:
        models = {"models": self.options.models} if self.options.models else {}
        self._session.keep_setup(self.setup | models)

    async def publish_background(self, *, only_ended: bool) -> None:
        """Report a v1 agent's background work, as a v2 agent does itself."""
        listed = self.activity.background
        if self.version == 1 and (listed or not only_ended):
            running = [item for item in self.activity.running() if item in listed or not only_ended]
            if running != listed:
                self.activity.background = running
                await self._set_background({"sessionUpdate": "state_update", "background": running})

    async def lost(self, error: RpcError) -> None:
        """The agent has gone, and all its work with it."""
        self.unroute()
        self.activity = Activity()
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
            if self.replay is None:  # or each reopening would log it again
                self.record(method, params=omit(params, "sessionId"))
            if method == asks.ELICITATION_COMPLETE:
                return None  # the client that accepted it reads it from the log, in any process
            return self._session.notify(method, self._addressed(params))
        update, work = params["update"], self.work
        if (
            update["sessionUpdate"] in _STREAMED
            and work is not None
            and work.streams
            and len(params) == 2
            and "_meta" not in update
            and params["sessionId"] == self.agent_id
        ):
            return self._session.emit(self.transcriber.chunk(update, ""))
        return self._update(params)

    async def _update(self, params: Json) -> None:
        update, child = with_envelope(params), self.child(params)
        kind = update["sessionUpdate"]
        # A report on its MCP servers may quote their settings.
        if not kind.startswith(_CONVERSATION):
            update = self._credentials.clean(update)
        self.activity.last_heard = monotonic()
        if kind == "subagent_update":
            self.instance.routes[update["sessionId"]] = self
        if kind in held_back.UPDATES:
            return
        if kind in _OF_OPTIONS and not child:
            self.options.absorb(update)
            await self.publish_options(omit(update, "currentModeId"))
        elif (child or kind not in NOT_HISTORY) and self._is_replayed(params, child):
            return
        elif child:
            await self._log(update, child)
        elif kind in FROM_USER:
            await self._user_message(update)
        elif kind == "state_update":
            await self._state(update)
        elif self.work or self._is_news(update):
            await self._in_turn(update)

    def _is_replayed(self, params: Json, child: str) -> bool:
        if self.replay is not None:
            self.replay.add(params, bool(child))
        elif self._muted_until > monotonic():
            self._muted_until = monotonic() + _REPLAY_TAIL
        else:
            return False
        return True

    def _is_news(self, update: Json) -> bool:
        """Reopening a session makes an agent repeat itself, which must not count as activity."""
        state = self._session.state
        match update["sessionUpdate"]:
            case "available_commands_update":
                return from_v1.commands(update.get("availableCommands")) != state.commands
            case "session_info_update":
                return omit(state.info | update, "updatedAt") != omit(state.info, "updatedAt")
            case "usage_update":
                return state.usage | update != state.usage
        return True

    async def _in_turn(self, update: Json) -> None:
        """Log an update of the session itself. From a v1 agent, it may begin or end a turn."""
        if self.version == 1 and self._is_between_turns and self.activity.begins_work(update):
            await self._listener.own_work_began(self, self.begin(None))
        self.gives_titles |= update["sessionUpdate"] == "session_info_update" and "title" in update
        await self._log(update, "")
        if self.version == 1:
            await self.publish_background(only_ended=True)
            if self.activity.ends_work(update) and self.work and self.work.unprompted:
                self.work.end({"stopReason": "end_turn"})

    @property
    def _is_between_turns(self) -> bool:
        """Not if a prompt is on its way to the agent, or the agent is answering a request."""
        state, ours = self._session.state, self.work.turn if self.work else None
        if self.busy or self.restoring or state.held or (state.in_turn and state.turns != ours):
            return False
        return all(asked.session_id != self.agent_id for asked in self.link.pending.values())

    async def _log(self, update: Json, child: str) -> None:
        for logged in self.transcriber.updates(update, child):
            await self._session.emit(logged, child=child)
            if not child:
                self.activity.note(logged)
        if update["sessionUpdate"] == "subagent_update" and isinstance(update.get("state"), dict):
            subagent, state = update["sessionId"], update["state"]
            working = state.get("state") in WORKING_STATES and not child
            (self._working_children.add if working else self._working_children.discard)(subagent)
            if self.version == 1:  # v2 also has a subagent report its own state
                await self._session.emit({"sessionUpdate": "state_update", **state}, child=subagent)

    async def _user_message(self, update: Json) -> None:
        text = text_of(blocks_of(update))
        if text and text in self.steers:
            self.steers.remove(text)
        elif self.work and self.work.is_echo(update):
            return
        elif self.busy or self.version == 1:
            await self._in_turn(update)
        else:  # it belongs to the work that the agent is about to begin
            self._waiting_for_turn.append(update)

    async def _state(self, update: Json) -> None:
        if not self.busy and update.get("state") in WORKING_STATES and self.replay is None:
            await self._listener.own_work_began(self, self.begin(None))
            waiting, self._waiting_for_turn = self._waiting_for_turn, []
            for message in waiting:
                await self._in_turn(message)
        if self.work or update.get("background"):
            await self._set_background(self.ids.to_log(update))
        if self.work and self.busy:
            self.work.state_changed(update)

    async def _set_background(self, update: Json) -> None:
        before = objects(self._session.state.status.get("background"))
        if not self.busy and len(objects(update.get("background", before))) < len(before):
            self._listener.background_ended(self)
        await self._session.emit(update)  # of a state, the host takes only `background`

    def child(self, params: Json) -> str:
        given = params["sessionId"]
        return "" if given == self.agent_id else self.ids.logged("session", given)

    def _addressed(self, params: Json) -> Json:
        call = self.ids.known("tool_call", str(member(params, "toolCallId")))
        named = {"sessionId": self.child(params) or self._session.id}
        return params | named | ({"toolCallId": call} if call else {})

    def record(self, method: str, to: str = "client", **parts: Any) -> None:
        self._session.record(to, method, **self.link.redactor.clean(parts))

    # Requests.

    def requested(self, method: str, params: Json) -> Callable[[], Awaitable[Any]]:
        if method in (asks.PERMISSION, asks.ELICITATION):
            return partial(self._ask, method, self._question(method, params))
        peer, is_service = self.instance.peer, method.startswith(("fs/", "terminal/"))
        passes = is_service or method.startswith("_") or (peer and peer.caller.local)
        if not (passes and self.instance.client.offers(method)):
            raise errors.method_not_found(method)
        if is_service:
            return partial(self._service, method, omit(params, "sessionId"))
        return partial(self._pass, method, self._addressed(params))

    def _question(self, method: str, params: Json) -> Json:
        child, question = self.child(params), omit(params, "sessionId")
        if method == asks.PERMISSION and self.version == 1:
            question = self.transcriber.permission(question, child)
        else:
            self.ids.to_log(question)
        # A fork copies the log, so the session's own ID is left for the host to fill in.
        return question | {"sessionId": child} if child else question

    async def _ask(self, method: str, question: Json) -> Json:
        if self.work and self.busy and self.work.cancelled:
            return asks.no_answer(method)
        return await self._session.ask(method, question)

    async def _pass(self, method: str, params: Json) -> Any:
        self.record(method, params=omit(params, "sessionId"))
        try:
            if method == "mcp/message" and (peer := self.instance.peer):
                await self._session.flush()
                result = await peer.request(method, params)  # only that client has the server
            else:
                result = await self._session.request(method, params)
        except RpcError as error:
            self.record(method, "agent", error=error.as_json())
            raise
        self.record(method, "agent", result=result)
        return result

    async def _service(self, method: str, params: Json) -> Any:
        session = self._session
        if method.startswith("fs/") and not session.offers(method):
            await session.flush()  # what led to a write is on disk before the write is
            if not session.offers(method):
                roots = [session.cwd, *session.additional_directories]
                return await asyncio.to_thread(serve_file, method, params, roots)
        return await session.request(method, params)
