"""Getting a session open in a running agent: as a new one, a fork, or the agent's own again."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation.agent_note import AgentNote
from acp_host.conversation.config import accepts, commands_update
from acp_host.conversation.events import member
from acp_host.conversation.fold import checked_id
from acp_host.conversation.titles import title_of
from acp_host.host.api.relay_session import RelaySession
from acp_host.protocol import errors, from_v1
from acp_host.protocol.agent_list import active_at, agents_title, every_page
from acp_host.protocol.errors import RpcError
from acp_host.protocol.to_v1 import omit
from acp_host.toolkit import Peer
from acp_host.wrapping import rewinding, settings
from acp_host.wrapping.instance import Launcher
from acp_host.wrapping.link import MISSHAPEN
from acp_host.wrapping.relay import Listener, Relay
from acp_host.wrapping.replayed import Replay, ReplayedTurn
from acp_host.wrapping.transcriber import with_envelope

_CLOSE_TIMEOUT: Final = 4.0
_LIST_TIMEOUT: Final = 5.0
_LATE_REPLAY_PAUSE: Final = 0.3
_FIRST_REPLAY_PAUSE: Final = 2.0
_PASSES: Final = 3
_REPLAY_GAP: Final = 0.1
_CLOCK_SLACK_MS: Final = 5000


class Opener:
    def __init__(
        self,
        session: RelaySession,
        launcher: Launcher,
        listener: Listener,
    ) -> None:
        self.relay: Relay | None = None
        self.known_turns = 0  # how many of the log's turns the agent has in its context
        self.why_unknown = ""
        self._session = session
        self._launcher = launcher
        self._listener = listener
        self._connecting = asyncio.Lock()
        self._last_logged = session.state.at
        self._rewinds = len(session.state.rewinds)  # the session is opened anew after another
        self._purpose = session.purpose  # of the first time; it may be opened again

    async def connect(self, peer: Peer | None = None, *, may_create: bool = True) -> Relay:
        """The session as a running agent has it open, starting one if need be."""
        async with self._connecting:
            if self.relay and not self.relay.link.alive:
                await self.relay.link.ended()
                await self.disconnect()
            if self.relay is None:
                try:
                    await self._open(peer or self._session.peer, may_create)
                except BaseException:
                    await self.disconnect()
                    raise
                finally:
                    self._purpose = "other"
            assert self.relay
            return self.relay

    async def disconnect(self) -> None:
        relay, self.relay = self.relay, None
        if relay is None:
            return
        instance = relay.instance
        try:
            if relay.busy:  # it ignored a cancel, so it gets no more sessions
                instance.retire()
            if relay.agent_id in instance.loaded and instance.agent.can("close"):
                with suppress(RpcError, TimeoutError):
                    params = {"sessionId": relay.agent_id}
                    await relay.link.request("session/close", params, timeout=_CLOSE_TIMEOUT)
                    instance.loaded.discard(relay.agent_id)
        finally:
            relay.unroute()
            instance.release()
        if relay.work:
            relay.work.end({"stopReason": "cancelled"})
            self._session.end_background()
        if not relay.link.alive:
            await relay.link.ended()  # so that it has saved the session before another loads it

    async def remember(self, relay: Relay) -> None:
        await self._session.keep(self._note(relay))
        self._last_logged = self._session.state.at

    async def listed_row(self, relay: Relay) -> Json:
        """What the agent's list says of the session, if it says anything soon."""
        if row := self._session.listed.get(relay.agent_id):
            return row
        if relay.instance.agent.can("list"):
            with suppress(RpcError, TimeoutError):
                return await self._find(relay, {"cwd": self._session.cwd})
        return {}

    async def set_option(self, relay: Relay, params: Json, timeout: float | None = None) -> Json:
        """Returns what else the agent answered with."""
        config_id, value = params["configId"], params["value"]
        reports = relay.options.mode_reports

        async def taken(result: Json | None) -> None:
            # The answer to `set_mode` is empty, so a mode that came before it is the outcome.
            if method != "session/set_mode" or relay.options.mode_reports == reports:
                relay.options.assume(config_id, value)
            relay.options.absorb(result or {})

        method, own = relay.options.request(config_id, value)
        sent = omit(params, "configId", "value") | own | {"sessionId": relay.agent_id}
        result = await relay.link.request(method, sent, timeout=timeout, on_result=taken)
        return omit(result or {}, "configOptions")

    def _note(self, relay: Relay) -> AgentNote:
        name = relay.instance.agent.names[0]
        return AgentNote(self._session.id, name, relay.agent_id, self.known_turns, self._rewinds)

    async def _open(self, peer: Peer | None, may_create: bool) -> None:
        session, relay = self._session, await self._join(peer)
        agent = relay.instance.agent
        note = None if self._purpose == "new" else await session.agent_note(agent.names)
        self.known_turns, self.why_unknown = 0, "The agent has no memory of this session"
        forks = (
            self._purpose == "fork" and agent.can("fork") and note and note.rewinds == self._rewinds
        )
        try:
            if note and note.session == session.id:
                self.why_unknown = "The agent cannot reopen its own session"
                # That process's copy may be stale, or it may still be replaying it.
                if note.id in relay.instance.loaded or note.id in relay.instance.abandoned:
                    relay.instance.retire()
                    relay = await self._rejoin(relay, peer)
                own = await self._rewound(note, peer) if note.rewinds < self._rewinds else note
                if own is None:
                    self.why_unknown = "The agent could not rewind its own session"
                elif agent.can("resume") or agent.can("load"):
                    await self._restore(relay, own)
            elif note and note.session == session.forked_from and forks:
                await self._create(relay, "session/fork", {"sessionId": note.id})
                self.known_turns, self.why_unknown = note.turns, ""
        except RpcError as error:
            if error.code == errors.AUTH_REQUIRED or not may_create:
                raise
            had_turns = note and note.turns and note.session == session.id
            if had_turns and await self._still_has(relay, error):
                why = f"{error.message} (To go on from the log instead, fork this session.)"
                raise RpcError(error.code, why, error.data) from None
            cause = error.message.partition("\n")[0][:200]
            self.why_unknown = f"The agent could not restore this session ({cause})"
            relay = await self._rejoin(relay, peer)
        if not relay.agent_id:
            if not may_create:
                raise RpcError(errors.NOT_FOUND, self.why_unknown)
            await self._create(relay, "session/new", {})
        if self._purpose != "catch_up":  # which only reads
            await self._choose_again(relay)
        if self._note(relay) != note:
            await self.remember(relay)

    async def _rewound(self, note: AgentNote, peer: Peer | None) -> AgentNote | None:
        """The note once the agent's session has followed the log's rewinds. None if it cannot."""
        kept, dropped = await self._session.turns_around(note.rewinds)
        first = min((entity.turn for entity in dropped if entity.turn), default=None)
        # It may have a part of the turn after those that it is known to have.
        if first and first <= note.turns + 1:
            helper = self._launcher.start(peer, rewinding.CLIENT)
            if not await rewinding.cut(helper, self._session, note.id, kept, dropped):
                return None
            note = note._replace(turns=first - 1)
        await self._session.keep(note := note._replace(rewinds=self._rewinds))
        return note

    async def _still_has(self, relay: Relay, error: RpcError) -> bool:
        """Whether the agent refused a session that it has, as when another program is using it.

        Starting afresh would then split the thread, or send its history to another provider.
        """
        if error.code == errors.INVALID_REQUEST and member(error.data, "reason"):
            return True  # Codex's way, and it does not list a thread whose provider is missing
        can_tell = relay.link.alive and relay.instance.agent.can("list")
        if not can_tell or error.code in (errors.NOT_FOUND, errors.METHOD_NOT_FOUND):
            return False
        try:
            here = await self._find(relay, {"cwd": self._session.cwd})
            return bool(here or await self._find(relay, {}))
        except TimeoutError:
            return True
        except RpcError as refusal:
            return refusal.code != errors.METHOD_NOT_FOUND

    async def _find(self, relay: Relay, params: Json) -> Json:
        async with asyncio.timeout(_LIST_TIMEOUT):
            rows = await every_page(partial(relay.link.request, "session/list"), params)
        return rows.get(relay.agent_id, {})

    async def _join(self, peer: Peer | None) -> Relay:
        instance = self._launcher.instance_for(peer)
        instance.hold()
        try:
            await instance.ready()
            for name, error in instance.unset.items():
                instance.retire()
                why = f"The restarted agent refused the {name} that was set: {error.message}"
                raise RpcError(error.code, why)
            taken = set() if self._purpose == "new" else await self._session.taken_ids()
        except BaseException:
            instance.release()
            raise
        instance.link.redactor.add_servers(self._session.mcp_servers)
        self._session.end_message()
        self.relay = Relay(self._session, instance, taken, self._listener)
        return self.relay

    async def _rejoin(self, relay: Relay, peer: Peer | None) -> Relay:
        relay.instance.hold()  # if it is healthy, it serves again
        try:
            await self.disconnect()
            return await self._join(peer)
        finally:
            relay.instance.release()

    async def _create(self, relay: Relay, method: str, params: Json) -> None:
        instance = relay.instance

        async def created(result: Json) -> None:
            agent_id = checked_id(result.get("sessionId"), "agent's sessionId")
            if agent_id in instance.loaded:
                instance.retire()
                why = "The agent gave two sessions one ID: try again"
                raise RpcError(errors.INTERNAL_ERROR, why)
            await self._session.take_id(agent_id)
            relay.route(agent_id)
            await self._opened(relay, result)
            for asked, parts in instance.early_calls(agent_id):
                relay.record(asked, **parts)
            await instance.deliver_early()
            if relay.replay:
                relay.end_replay()

        self._session.note_reopening(fresh=not params)
        relay.replay = Replay() if params else None  # a fork may replay what the log has
        with instance.creating():
            await self._set_up(relay, method, params, created)

    async def _restore(self, relay: Relay, note: AgentNote) -> None:
        """By a replay where there is one, as it shows the turns that were made elsewhere."""
        agent, params = relay.instance.agent, Json(sessionId=note.id)
        method = "session/load" if agent.version == 1 and agent.can("load") else "session/resume"
        if agent.version > 1:
            params["replayFrom"] = {"type": "start"}
        self._session.note_reopening()
        relay.route(note.id)
        relay.replay = replay = Replay()
        try:
            await self._set_up(relay, method, params, partial(self._opened, relay))
        except asyncio.CancelledError:
            relay.instance.loaded.add(note.id)  # so that it is closed
            relay.instance.abandoned.add(note.id)
            raise
        adopting = self._purpose == "adopt"
        if agent.can("load") and (adopting or (note.turns and agent.version == 1)):
            await _until_replayed(replay, adopting)
        relay.end_replay()
        if note.turns and not replay.size and not agent.can("resume"):
            self.why_unknown = "The agent loaded this session, but found it empty"
            return
        self.known_turns, self.why_unknown = note.turns, ""
        if adopting:
            await self._adopt(relay, replay.turns)
        elif replay.size:
            await self._catch_up(relay, replay)
        if not agent.can("load"):
            relay.unmute()
            await self._report_unseen(relay, adopting)

    async def _catch_up(self, relay: Relay, replay: Replay) -> None:
        session = self._session
        missed = replay.unlogged(await session.exchanges(), await session.taken_ids())
        if missed and session.state.in_turn:
            turns = "A turn" if len(missed) == 1 else f"{len(missed)} turns"
            when = "The log takes in what is missing when the session is next opened"
            await session.tell(f"{turns} took place outside this host. {when}.")
        elif missed:
            await self._adopt(relay, missed)

    async def _adopt(self, relay: Relay, turns: list[ReplayedTurn]) -> None:
        def transcribed(turn: ReplayedTurn) -> list[tuple[str, Json]]:
            relay.transcriber.begin_turn()
            updates = []
            for params in turn.notifications:
                with suppress(*MISSHAPEN):
                    child = relay.child(params)
                    logged = relay.transcriber.updates(with_envelope(params), child)
                    updates += [(child, update) for update in logged]
            return updates

        session, row = self._session, await self.listed_row(relay)
        first = next((turn.prompt for turn in turns if turn.prompt), [])
        title, up_to_date = agents_title(row) or title_of(first), self.known_turns == session.turns
        await session.adopt(self._note(relay).agent, map(transcribed, turns), title, active_at(row))
        if up_to_date:
            self.known_turns = session.turns - session.state.in_turn

    async def _report_unseen(self, relay: Relay, adopting: bool) -> None:
        """With no replay, only the agent's list can hint at turns that were made elsewhere."""
        why = "as the agent does not replay its sessions"
        if adopting:
            await self._session.tell(f"The earlier turns are missing from the log, {why}.")
        elif active_at(await self.listed_row(relay)) > self._last_logged + _CLOCK_SLACK_MS:
            await self._session.tell(f"Turns made outside this host may be missing here, {why}.")

    async def _set_up(
        self, relay: Relay, method: str, params: Json, then: Callable[[Any], Awaitable[None]]
    ) -> None:
        instance = relay.instance
        params = settings.params(self._session, instance) | params
        try:
            # Twice as long as for the handshake, as it may be starting MCP servers.
            await relay.link.request(method, params, timeout=2 * instance.timeout, on_result=then)
        except TimeoutError as error:
            instance.retire()  # its other sessions go on
            raise RpcError(errors.INTERNAL_ERROR, f"The agent {relay.link.name} {error}") from None

    async def _opened(self, relay: Relay, result: Json | None) -> None:
        result = result or {}
        relay.instance.loaded.add(relay.agent_id)
        relay.instance.has_served = True
        await self._session.hand_to(relay.instance.agent.names)
        relay.options.absorb(result)
        relay.setup = omit(result, "sessionId", "modes", "configOptions", "availableCommands")
        commands = from_v1.commands(result.get("availableCommands"))
        if commands and commands != self._session.commands:
            await self._session.emit(commands_update(commands))

    async def _choose_again(self, relay: Relay) -> None:
        """Bring the agent's options back to what the log says they are."""
        options, chosen = relay.options, self._session.state.chosen
        models = [o["configId"] for o in options.current if o.get("category") == "model"]
        logged = {option["configId"]: option for option in self._session.config_options}

        def is_due(config_id: str) -> bool:
            value = options.spelled(config_id, chosen[config_id])
            # An agent may take values that it does not list, such as another name for a model.
            unlisted = config_id in logged and not accepts(logged[config_id], chosen[config_id])
            offered = options.takes(config_id, value) or unlisted
            return offered and options.value(config_id) not in (None, value)

        # The model first. Setting one option can bring another, or change its value.
        for _ in range(_PASSES):
            for config_id in filter(is_due, sorted(chosen, key=lambda each: each not in models)):
                choice = {
                    "configId": config_id,
                    "value": options.spelled(config_id, chosen[config_id]),
                }
                try:
                    await self.set_option(relay, choice, relay.instance.timeout)
                except TimeoutError:
                    continue
                except RpcError as error:
                    if not relay.link.alive or error.code == errors.AUTH_REQUIRED:
                        raise
        for config_id, value in chosen.items():
            if (now := options.value(config_id)) not in (None, options.spelled(config_id, value)):
                text = f"The agent no longer takes {value} as its {config_id}, and uses {now}."
                await self._session.tell(text)
        relay.restoring = False
        await relay.publish_options()


async def _until_replayed(replay: Replay, adopting: bool) -> None:
    """Some agents replay only after they have answered. An adoption must have all of it."""
    if replay.size and not adopting:
        return
    with suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_REPLAY_PAUSE if adopting else _LATE_REPLAY_PAUSE):
            while not replay.size:
                await asyncio.sleep(_REPLAY_GAP)
    seen = 0
    while seen != replay.size:
        seen = replay.size
        await asyncio.sleep(_REPLAY_GAP)
