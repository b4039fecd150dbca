"""A session in the agent's hands: its turns, and the client's other requests about it."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation.events import UNREPORTED_END, text_block
from acp_host.host.api.relay_session import RelaySession
from acp_host.protocol import errors
from acp_host.protocol.agent_list import agents_title
from acp_host.protocol.errors import RpcError
from acp_host.protocol.to_v1 import omit
from acp_host.tasks import Tasks, first_of, logger
from acp_host.toolkit import EndedError, StoreError, Turn
from acp_host.wrapping import handover, settings
from acp_host.wrapping.instance import Launcher
from acp_host.wrapping.opener import Opener
from acp_host.wrapping.relay import Relay
from acp_host.wrapping.steering import Steering
from acp_host.wrapping.work import Work

_TURN_START_TIMEOUT: Final = 1.0
_OF_THE_STATE: Final = ("sessionUpdate", "state", "stopReason", "background", "error")
_TITLED_BY_TURN: Final = 3  # agents make a title early, or never


class AgentSession:
    def __init__(self, session: RelaySession, launcher: Launcher, quiet: float) -> None:
        self._session = session
        self._quiet = quiet
        self._opener = Opener(session, launcher, self)
        self._attended = asyncio.Event()
        self._tasks = Tasks()
        self._lingering = Tasks()

    # What the backend's hooks do.

    async def open(self) -> None:
        """Where no client waits for the outcome, a failure is left for the next prompt to meet."""
        purpose = self._session.purpose
        if purpose in ("new", "adopt", "catch_up"):
            await self._opener.connect(may_create=purpose == "new")
        elif purpose != "prompt":
            try:
                await self._opener.connect(may_create=purpose != "other")
            except RpcError as error:
                logger.info("Session %s is not open in the agent: %s", self._session.id, error)

    async def close(self) -> None:
        await self._tasks.close()
        await self._lingering.close()
        await self._opener.disconnect()

    async def reply(self, turn: Turn) -> str:
        self._attended.set()
        self._session.prompted = turn.steerable = True
        relay = await self._opener.connect(turn.peer)
        if relay.work is None:
            await settings.report_omissions(self._session, relay.instance)
        blocks, catches_up = await self._with_history(turn)
        while relay.work and relay.busy:
            await self._wait(relay, relay.work)  # the agent began something by itself
        work = relay.begin(blocks)
        params = turn.extra | {"sessionId": relay.agent_id, "prompt": blocks}
        relay.link.start_request("session/prompt", params, work.responded)
        try:
            return await self._follow(relay, work, catches_up, turn)
        except RpcError as error:
            if error.code == errors.NOT_FOUND:
                await self._opener.disconnect()
                # To a client, that code would mean that the host has lost the session.
                raise RpcError(errors.INTERNAL_ERROR, f"The agent said: {error.message}") from None
            if error.code == errors.AUTH_REQUIRED and turn.peer is not relay.instance.peer:
                await self._opener.disconnect()  # the sender's login will reach only its own agent
            raise

    async def call(self, method: str, params: Json) -> Any:
        relay = await self._opener.connect()
        relay.unmute()
        if method == "session/set_config_option":
            rest = await self._opener.set_option(relay, params)
            relay.publish_setup()
            return rest | {"configOptions": relay.options.current}
        result = await relay.link.request(method, relay.ids.to_agent(params))
        if method == "session/set_model":
            relay.options.assume_model(params.get("modelId"))
            await relay.publish_options()
        return result

    async def notify(self, method: str, params: Json) -> None:
        if method == "session/cancel" and "sessionId" not in params:  # else it is a subagent's
            if (relay := self._opener.relay) and relay.agent_id:
                self._cancel(relay, params)
                if not relay.busy:
                    relay.activity.forget_calls()
                    await relay.publish_background(only_ended=True)
                    self._lingering.cancel()
        else:
            relay = await self._opener.connect()
            relay.link.notify(method, relay.ids.to_agent(params))

    # What the relay reports.

    async def own_work_began(self, relay: Relay, work: Work) -> None:
        """Make a turn of work that no prompt asked for, before any of its output is read."""

        async def follow(turn: Turn) -> str:
            self._attended.set()
            turn.steerable = True
            return await self._follow(
                relay, work, self._opener.known_turns >= turn.number - 1, turn
            )

        self._attended.clear()
        self._session.start_turn(follow)
        if relay.version == 1:
            self._tasks.spawn(self._end_when_quiet(relay, work))
        with suppress(TimeoutError):  # a cancel can drop the turn before it starts
            async with asyncio.timeout(_TURN_START_TIMEOUT):
                await self._attended.wait()

    def background_ended(self, relay: Relay) -> None:
        """The agent may be about to act on the outcome, even with no client there."""

        async def linger() -> None:
            with self._session.holding():
                await asyncio.sleep(relay.activity.patience(self._quiet))

        self._lingering.spawn(linger())

    # Turns.

    async def _with_history(self, turn: Turn) -> tuple[list[Json], bool]:
        """The prompt to send, and whether the agent then knows every turn."""
        known_turns = self._opener.known_turns
        if known_turns >= turn.number - 1:
            return turn.blocks, True
        missed = handover.after_turn(await turn.history(), known_turns)
        if missed is None:
            return turn.blocks, True
        why = self._opener.why_unknown or "The agent has missed part of this session"
        commands = [f"/{command.get('name')}" for command in self._session.commands]
        if next(iter(turn.text.split(maxsplit=1)), "") in commands:
            # Anything else in the prompt would stop it from being read as a command.
            await turn.tell(f"{why}. It runs this command without the history, which comes next.")
            return turn.blocks, False
        await turn.tell(f"{why}, so it is given {missed.extent} from the log.")
        return [text_block(missed.text), *turn.blocks], True

    async def _end_when_quiet(self, relay: Relay, work: Work) -> None:
        """Or as soon as there is a prompt, which the agent would get at once without the host."""
        quiet = relay.activity.until_quiet(work, self._quiet, lambda: self._session.state.asked)
        await first_of(work.over.wait(), quiet, self._session.prompt_held())
        work.end({"stopReason": UNREPORTED_END})

    async def _follow(self, relay: Relay, work: Work, catches_up: bool, turn: Turn) -> str:
        opener, work.turn = self._opener, turn.number
        self._lingering.cancel()
        steering = Steering(turn, relay, work)
        passing = self._tasks.spawn(steering.run())
        try:
            await self._wait(relay, work)
            await steering.finish()
        finally:
            passing.cancel()
            # A turn that a crash cut short, or a history that was refused, may not have been kept.
            missing = opener.known_turns < turn.number - 1
            kept = not work.error or (relay.link.alive and not missing)
            if work.over.is_set():
                relay.activity.end_turn(cleanly=not (work.error or work.cancelled))
                await relay.publish_background(only_ended=False)
                if catches_up and kept:
                    opener.known_turns, opener.why_unknown = turn.number, ""
                    await opener.remember(relay)
            relay.steers.clear()
            turn.result_extra = omit(work.outcome, *_OF_THE_STATE)
        if turn.number <= _TITLED_BY_TURN and not relay.gives_titles:
            self._tasks.spawn(self._take_title(relay))
        reason = work.outcome.get("stopReason")
        if work.error and work.error.code != errors.CANCELLED:
            raise work.error
        if reason == "error" and (relay.version > 1 or "error" in work.outcome):
            raise relay.link.cleaned(RpcError.from_json(work.outcome.get("error")))
        return str(reason or ("cancelled" if work.error else "end_turn"))

    async def _wait(self, relay: Relay, work: Work) -> None:
        try:
            await work.over.wait()
        except asyncio.CancelledError:
            if not work.cancelled:
                self._cancel(relay, {})
            await work.over.wait()  # for its last updates, until the host's deadline
            raise

    def _cancel(self, relay: Relay, extra: Json) -> None:
        if relay.work and relay.busy:
            relay.work.cancelled, relay.activity.last_heard = True, monotonic()
        relay.link.notify("session/cancel", extra | {"sessionId": relay.agent_id})

    async def _take_title(self, relay: Relay) -> None:
        """Some agents show the title that they made only in their list."""
        title = agents_title(await self._opener.listed_row(relay))
        if title and title != self._session.state.title and not relay.gives_titles:
            with suppress(EndedError, StoreError):
                await self._session.emit({"sessionUpdate": "session_info_update", "title": title})
