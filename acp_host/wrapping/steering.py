"""Passing a turn's steers to the agent. Each stays in the queue until the agent has taken it."""

import asyncio
from contextlib import suppress
from typing import Final

from acp_host.conversation.events import member, text_of
from acp_host.protocol.errors import RpcError
from acp_host.protocol.jsonrpc import Response
from acp_host.protocol.requests import STEER
from acp_host.toolkit import EndedError, Steer, StoreError, Turn
from acp_host.wrapping.relay import Relay
from acp_host.wrapping.work import Work

_LAST_ANSWER_TIMEOUT: Final = 5.0
_ONLY_IF_RUNNING: Final = {"steering": {"idleBehavior": "promptRequired"}}


class Steering:
    def __init__(self, turn: Turn, relay: Relay, work: Work) -> None:
        self._turn = turn
        self._relay = relay
        self._work = work
        self._agent = relay.instance.agent
        self._answered = asyncio.Event()
        self._answered.set()
        self._takes_more = True

    async def run(self) -> None:
        """Until it is cancelled, or the agent takes no more."""
        turn, work, agent = self._turn, self._work, self._agent
        if not (agent.has_steering_method or agent.steers_with_prompts or agent.has_delivery):
            turn.decline_steers()
            return
        with suppress(EndedError, StoreError, RpcError):
            while self._takes_more:
                await turn.wait_for_steer()
                await work.inserted.wait()
                waiting = await turn.waiting_steers()
                if work.over.is_set() or work.cancelled:
                    return
                if waiting:
                    self._offer(waiting[0])
                    await self._answered.wait()

    async def finish(self) -> None:
        """Only its answer says whether the agent took one that crossed the end of its turn."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_ANSWER_TIMEOUT):
                await self._answered.wait()

    def _offer(self, steer: Steer) -> None:
        turn, relay, by_method = self._turn, self._relay, self._agent.has_steering_method
        meta = steer.held.get("meta", {}) | (_ONLY_IF_RUNNING if by_method else {})
        params = steer.held.get("extra", {}) | {"sessionId": relay.agent_id, "prompt": steer.blocks}
        params |= {"_meta": meta} if meta else {}

        async def answered(response: Response) -> None:
            outcome = "failed" if response.error else member(response.result, "outcome")
            self._takes_more = outcome not in ("failed", "promptRequired")
            with suppress(StoreError):
                if self._takes_more:
                    relay.transcriber.interrupt("")
                    turn.take(steer)
                elif outcome == "failed" and relay.link.alive:
                    why = (
                        f" ({relay.link.cleaned(response.error).message})" if response.error else ""
                    )
                    turn.decline_steers(f"The agent refused your message{why}, so it runs next.")
            if not by_method:
                await self._work.responded(response)
            del turn.offered[steer.message_id]
            self._answered.set()

        if by_method:
            relay.steers.append(text_of(steer.blocks))
        else:
            self._work.steering()
            params |= {"delivery": "steer"} if self._agent.has_delivery else {}
        relay.link.start_request(STEER if by_method else "session/prompt", params, answered)
        turn.offered[steer.message_id] = steer
        self._answered.clear()
