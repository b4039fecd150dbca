"""A session in the agent's hands: opening or restoring it there, and running its turns."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Final

from acp_host.backends.agent import handover, settings
from acp_host.backends.agent.instance import Instance
from acp_host.backends.agent.relay import Relay
from acp_host.backends.agent.work import Work
from acp_host.codec import Json
from acp_host.conversation.config import with_values
from acp_host.conversation.events import text_block
from acp_host.conversation.fold import checked_id
from acp_host.host.peer import Peer
from acp_host.host.turn import Session, Turn
from acp_host.protocol import errors, to_v1
from acp_host.protocol.errors import RpcError

_NOTE: Final = "acp_host/agent"
_CLOSE_TIMEOUT: Final = 1.0
_TURN_START_TIMEOUT: Final = 1.0
_LATE_REPLAY_PAUSE: Final = 0.3


class AgentSession:
    def __init__(self, session: Session, instance_for: Callable[[Peer | None], Instance]) -> None:
        self._session = session
        self._instance_for = instance_for
        self._relay: Relay | None = None
        self._connecting = asyncio.Lock()
        self._attended = asyncio.Event()
        self._known_turns = 0  # how many of the log's turns the agent has in its context
        self._why_unknown = ""
        self._fresh = session.is_new

    # What the backend's hooks do.

    async def reply(self, turn: Turn) -> str:
        self._attended.set()
        relay = await self.connect(turn.peer)
        blocks, catches_up = await self._with_history(turn)
        params: Json = {"sessionId": relay.agent_id, "prompt": blocks}
        if relay.version == 1:
            params["prompt"] = to_v1.blocks(blocks)
        if turn.meta:
            params["_meta"] = turn.meta
        while relay.work and relay.busy:
            await self._wait(relay, relay.work)  # the agent began something by itself
        work = relay.begin(blocks)
        relay.link.start_request("session/prompt", params, work.responded)
        try:
            return await self._follow(relay, work, catches_up, turn)
        except RpcError as error:
            if error.code == errors.NOT_FOUND:
                await self.disconnect()
                # To a client, that code would mean that the host has lost the session.
                raise RpcError(errors.INTERNAL_ERROR, f"The agent said: {error.message}") from None
            if error.code == errors.AUTH_REQUIRED and turn.peer is not relay.instance.peer:
                await self.disconnect()  # the sender's login will reach only its own agent
            raise

    async def configure(self, config_id: str, value: str | bool) -> None:
        relay = await self.connect()
        await self._set(relay, config_id, value)
        # The host reports the change itself, so only what came with it needs an update.
        if relay.options.current != with_values(self._session.config_options, {config_id: value}):
            await relay.publish_options()

    async def call(self, method: str, params: Json, notification: bool) -> Any:
        relay = await self.connect()
        relay.muted = False
        if method.startswith("_"):
            params = params | relay.ids.to_agent({"sessionId": params["sessionId"]})
        else:
            params = relay.ids.to_agent(params)
        if notification:
            return relay.link.notify(method, params)
        return await relay.link.request(method, params)

    # Turns.

    async def _with_history(self, turn: Turn) -> tuple[list[Json], bool]:
        """The prompt to send, and whether the agent then knows every turn."""
        if self._known_turns >= turn.number - 1:
            return turn.blocks, True
        missed = handover.after_turn(await turn.history(), self._known_turns)
        if missed is None:
            return turn.blocks, True
        why = self._why_unknown or "The agent has missed part of this session"
        commands = [f"/{command.get('name')}" for command in self._session.commands]
        if next(iter(turn.text.split(maxsplit=1)), "") in commands:
            # Anything else in the prompt would stop it from being read as a command.
            await turn.tell(f"{why}. It runs this command without the history, which comes next.")
            return turn.blocks, False
        await turn.tell(f"{why}, so it is given {missed.extent} from the log.")
        return [text_block(missed.text), *turn.blocks], True

    async def _own_work(self, relay: Relay, work: Work) -> None:
        """Make a turn of work that no prompt asked for, before any of its output is read."""

        async def follow(turn: Turn) -> str:
            self._attended.set()
            return await self._follow(relay, work, self._known_turns >= turn.number - 1, turn)

        self._attended.clear()
        self._session.start_turn(follow)
        with suppress(TimeoutError):  # a cancel can drop the turn before it starts
            async with asyncio.timeout(_TURN_START_TIMEOUT):
                await self._attended.wait()

    async def _follow(self, relay: Relay, work: Work, catches_up: bool, turn: Turn) -> str:
        try:
            await self._wait(relay, work)
        finally:
            # A turn that a crash cut short, or a history that was refused, may not have been kept.
            missing = self._known_turns < turn.number - 1
            kept = not work.error or (relay.link.alive and not missing)
            if work.over.is_set() and catches_up and kept:
                self._known_turns, self._why_unknown = turn.number, ""
                await self._remember(relay)
            turn.usage, turn.result_meta = work.outcome.get("usage"), work.outcome.get("_meta")
        reason = str(work.outcome.get("stopReason"))
        if work.error and work.error.code != errors.CANCELLED:
            raise work.error
        if reason == "error":
            raise relay.link.cleaned(RpcError.from_json(work.outcome.get("error")))
        if reason in to_v1.STOP_REASONS or reason.startswith("_"):
            return reason
        return "cancelled" if work.error else "end_turn"

    async def _wait(self, relay: Relay, work: Work) -> None:
        try:
            await work.over.wait()
        except asyncio.CancelledError:
            work.cancelled = True
            relay.link.notify("session/cancel", {"sessionId": relay.agent_id})
            await work.over.wait()  # for its last updates, until the host's deadline
            raise

    # Opening and closing.

    async def connect(self, peer: Peer | None = None) -> Relay:
        """The session as a running agent has it open, starting one if need be."""
        async with self._connecting:
            if self._relay and not self._relay.link.alive:
                await self._relay.link.ended()
                await self.disconnect()
            if self._relay is None:
                try:
                    await self._open(peer or self._session.peer)
                except BaseException:
                    await self.disconnect()
                    raise
            assert self._relay
            return self._relay

    async def disconnect(self) -> None:
        relay, self._relay = self._relay, None
        if relay is None:
            return
        instance = relay.instance
        try:
            if relay.busy:  # it ignored a cancel, so it gets no more sessions
                instance.retire()
            if relay.agent_id in instance.loaded and instance.handshake.can("close"):
                with suppress(RpcError, TimeoutError):
                    async with asyncio.timeout(_CLOSE_TIMEOUT):
                        await relay.link.request("session/close", {"sessionId": relay.agent_id})
                    instance.loaded.discard(relay.agent_id)
        finally:
            relay.unroute()
            instance.release()
        if relay.work:
            relay.work.end({"stopReason": "cancelled"})
        if not relay.link.alive:
            await relay.link.ended()  # so that it has saved the session before another loads it

    async def _open(self, peer: Peer | None) -> None:
        session = self._session
        chosen = {} if self._fresh else session.config
        note = None if self._fresh else await session.recall(_NOTE)
        # A fork has a copy of the note, but the agent's session stays with the original.
        note = note if isinstance(note, dict) and note.get("session") == session.id else {}
        relay = await self._join(peer, note.get("id"))
        self._known_turns, self._why_unknown = 0, "The agent cannot reopen its own session"
        if note.get("agent") != _identity(relay):
            self._why_unknown = "The agent has no memory of this session"
        elif relay.instance.handshake.can("resume") or relay.instance.handshake.can("load"):
            try:
                await self._restore(relay, note["id"], note["turns"])
            except RpcError as error:
                if error.code == errors.AUTH_REQUIRED:
                    raise
                cause = error.message.partition("\n")[0][:200]
                self._why_unknown = f"The agent could not restore this session ({cause})"
                failed = relay.instance
                failed.hold()  # if it is healthy, it serves for the new session too
                try:
                    await self.disconnect()
                    relay = await self._join(peer, None)
                finally:
                    failed.release()
        if not relay.agent_id:
            await self._create(relay)
        relay.instance.spare = self._fresh = False
        await self._choose_again(relay, chosen)
        await self._remember(relay)
        await settings.report_omissions(session, relay.instance.handshake)

    async def _join(self, peer: Peer | None, agent_id: str | None) -> Relay:
        instance = self._instance_for(peer)
        if agent_id in instance.loaded:  # its copy may be stale, or be another session's
            instance.retire()
            instance = self._instance_for(peer)
        instance.hold()
        try:
            await instance.ready()
            taken = set() if self._fresh else await self._session.taken_ids()
        except BaseException:
            instance.release()
            raise
        instance.link.redactor.add_servers(self._session.mcp_servers)
        self._session.end_message()
        self._relay = Relay(self._session, instance, taken, self._own_work)
        return self._relay

    async def _create(self, relay: Relay) -> None:
        instance = relay.instance

        async def created(result: Json) -> None:
            agent_id = checked_id(result.get("sessionId"), "agent's sessionId")
            if agent_id in instance.loaded:
                instance.retire()
                raise RpcError(
                    errors.INTERNAL_ERROR, "The agent gave two sessions one ID: try again"
                )
            relay.route(agent_id)
            self._session.result_meta = result.get("_meta")
            await self._opened(relay, result)
            await instance.deliver_early()

        with instance.creating():
            await self._set_up(relay, "session/new", {}, created)

    async def _restore(self, relay: Relay, agent_id: str, turns: int) -> None:
        resumes = relay.instance.handshake.can("resume")

        async def restored(result: Json | None) -> None:
            relay.muted = not resumes  # a replay may run on past its response
            await self._opened(relay, result or {})

        relay.route(agent_id)
        relay.muted = True
        method = "session/resume" if resumes else "session/load"
        await self._set_up(relay, method, {"sessionId": agent_id}, restored)
        if not resumes and turns and not relay.replayed:
            seen = -1
            while seen != relay.replayed:  # some agents replay only after they have answered
                seen = relay.replayed
                await asyncio.sleep(_LATE_REPLAY_PAUSE)
            if not seen:
                self._why_unknown = "The agent loaded this session, but found it empty"
                return
        self._known_turns, self._why_unknown = turns, ""

    async def _set_up(
        self, relay: Relay, method: str, params: Json, then: Callable[[Any], Awaitable[None]]
    ) -> None:
        instance = relay.instance
        params = params | settings.params(self._session, instance.handshake)
        # Twice as long as for the handshake, as it may be starting MCP servers.
        await relay.link.request(method, params, timeout=2 * instance.timeout, on_result=then)

    async def _opened(self, relay: Relay, result: Json) -> None:
        relay.instance.loaded.add(relay.agent_id)
        relay.options.absorb(result)
        if commands := result.get("availableCommands"):
            update = {"sessionUpdate": "available_commands_update", "availableCommands": commands}
            await self._session.emit(update)

    async def _choose_again(self, relay: Relay, chosen: Json) -> None:
        """Bring the agent's options back to what the log says they are."""
        options = relay.options
        models = [o["configId"] for o in options.current if o.get("category") == "model"]
        # The model first, as the other options can depend on it.
        for config_id in sorted(chosen, key=lambda each: each not in models):
            value = chosen[config_id]
            if options.value(config_id) != value and options.takes(config_id, value):
                try:
                    await self._set(relay, config_id, value, relay.instance.timeout)
                except RpcError as error:
                    if not relay.link.alive or error.code == errors.AUTH_REQUIRED:
                        raise
        for config_id, value in chosen.items():
            if (now := options.value(config_id)) not in (None, value):
                text = f"The agent no longer takes {value} as its {config_id}, and uses {now}."
                await self._session.tell(text)
        relay.restoring = False
        await relay.publish_options()

    async def _set(
        self, relay: Relay, config_id: str, value: str | bool, timeout: float | None = None
    ) -> None:
        async def taken(result: Json | None) -> None:
            relay.options.assume(config_id, value)
            relay.options.absorb(result or {})

        method, params = relay.options.request(config_id, value)
        params["sessionId"] = relay.agent_id
        await relay.link.request(method, params, timeout=timeout, on_result=taken)

    async def _remember(self, relay: Relay) -> None:
        note = {"session": self._session.id, "agent": _identity(relay), "id": relay.agent_id}
        await self._session.remember(_NOTE, note | {"turns": self._known_turns})


def _identity(relay: Relay) -> list[str]:
    """One launcher, such as npx, starts many agents, and one's session IDs are not another's."""
    info = relay.instance.handshake.capabilities.info or {}
    return [relay.link.name, str(info.get("name"))]
