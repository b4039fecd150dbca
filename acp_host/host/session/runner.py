"""The owner's side of a session: it carries out the rules in `conversation`, a turn at a time."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from time import time
from typing import Any, Final, cast

from acp_host.codec import Json
from acp_host.conversation import asks, queue, turns
from acp_host.conversation.commands import Prompt
from acp_host.conversation.events import Event, Fact, host_notice
from acp_host.conversation.facts import Held
from acp_host.conversation.fold import Key
from acp_host.conversation.phases import Phase, Step
from acp_host.conversation.state import State
from acp_host.host.api import endings, secrets
from acp_host.host.api.containment import contained
from acp_host.host.api.relay_session import RelaySession, relayed
from acp_host.host.api.turn import Purpose, Reply, Session, Turn
from acp_host.host.api.validation import awaitable
from acp_host.host.cluster.node import Node
from acp_host.host.session import belonging, configuring
from acp_host.host.session.attendance import Attendance
from acp_host.host.session.backend_lifetime import BackendLifetime
from acp_host.host.session.backend_services import BackendServices
from acp_host.host.session.inbox import Inbox
from acp_host.host.session.resumption import Resumption
from acp_host.host.session.shared import SharedSession, Subscriber
from acp_host.protocol.errors import RpcError
from acp_host.store import history
from acp_host.store.errors import ConflictError, StoreError, UnknownSessionError
from acp_host.store.journal import Journal
from acp_host.store.log import event_at
from acp_host.tasks import Signal, Tasks, logger

_STOP_DEADLINE: Final = 2.0  # for a turn to end, when the host is stopping


class Runner:
    """Exists while this process owns the session, and ends with its journal."""

    def __init__(
        self,
        node: Node,
        shared: SharedSession,
        inbox: Inbox,
        journal: Journal,
        hand_over: Callable[[str], None],
    ) -> None:
        """`hand_over` gives the session up in favour of the host with that ID."""
        self.phase = Phase.IDLE
        self.shared = shared
        self.journal = journal
        self.store = node.store
        self.backend = node.backend
        self._changed = Signal()
        self.services = BackendServices(
            node, shared, inbox, journal, self._changed, self._start_turn
        )
        self.questions = self.services.questions
        self.lifetime = BackendLifetime(node.backend, node.tasks)
        self.commands_taken: set[int] = set()  # from the inbox
        self.node = node
        self._hand_over = hand_over
        self._tasks = Tasks()
        self._opening = asyncio.Lock()
        self._closing = asyncio.Lock()
        self._ending: Json | None = None  # how the turn ends, once something has stopped it
        self._unprompted: deque[Reply] = deque()
        self._knows_statuses = not journal.state.head
        self.attendance = Attendance(node, shared)

    @property
    def state(self) -> State:
        return self.journal.state

    @property
    def turn(self) -> Turn | None:
        return self.services.turn

    async def ready(self) -> None:
        """Wait out a close or delete, which no command may interrupt. Nothing follows a delete."""
        await self._changed.until(lambda: self.phase.takes_commands)
        if self.state.deleted_at is not None:
            raise UnknownSessionError(self.shared.id)

    def _step(self, step: Step) -> None:
        self.phase = self.phase.after(step)
        self._changed.notify()

    # The queue.

    @property
    def is_working(self) -> bool:
        """Whether a turn is running that a steer could be for."""
        return bool(self.turn and not self._ending)

    def enqueue(self, command: Prompt, actor: str) -> None:
        turn = self.turn if self.is_working else None
        if command.prompt.get("steer") and not (turn and turn.steerable is not False):
            command = replace(command, prompt={**command.prompt, "steer": False})
            if turn and not command.overtaken:
                self.journal.add(host_notice(queue.CANNOT_STEER))
        here = None if self.node.draining else self.node.id
        if held := queue.holding(self.state, self.phase, command, actor, here):
            self.journal.add_all(held)
            self._advance()
        else:
            self._insert(command.prompt, actor)

    def _start_turn(self, work: Reply) -> None:
        self._unprompted.append(work)
        self._advance()

    def _advance(self) -> None:
        if self.phase is Phase.IDLE and self._unprompted:
            self._begin(Turn(self.services, [], None, {}), self._unprompted.popleft())
        elif self.phase is Phase.IDLE and self.state.held and not self.node.draining:
            self._step(Step.FETCH)
            self.spawn(self._take(queue.in_order(self.state)[0][1]["seq"]))

    async def _take(self, seq: int) -> None:
        """Act on the prompt that is held at this place in the log."""
        node, imported = self.node, seq <= self.journal.tip.imported
        held = await self._event_at(seq)
        prompt = cast(Held, held.update)
        awaited = not imported and await node.cluster.is_running(prompt["host"])
        self._step(Step.FETCHED)
        state = self.state
        is_free = self.phase is Phase.IDLE and not self._unprompted and not node.draining
        if is_free and prompt["promptId"] in state.held:
            # One from the future is of unknown age: the clock has been set back.
            stale = abs(time() - held.at / 1000) > node.unattended
            match queue.fate(state, held, node.id, imported=imported, awaited=awaited, stale=stale):
                case queue.Fate.EXPIRE:
                    self.journal.add_all(queue.expiry(state, prompt))
                case queue.Fate.HAND_OVER:
                    self._step(Step.STOP)
                    self._hand_over(prompt["host"])
                case queue.Fate.RUN:
                    self._insert(prompt, held.actor)
        self._advance()

    async def _event_at(self, seq: int) -> Event:
        await self.journal.flush()
        return await self.services.read(lambda conn, key: event_at(conn, key, seq))

    def _insert(self, prompt: Held, actor: str | None) -> None:
        extra = {"_meta": prompt["meta"]} if prompt.get("meta") else {}
        turn = Turn(self.services, prompt["prompt"], actor, extra | (prompt.get("extra") or {}))
        if key := prompt.get("key"):
            self.services.recent_keys[key] = prompt["promptId"]
        is_relayed = turn.extra and self.backend.relays
        more = [relayed("agent", "session/prompt", params=turn.extra)] if is_relayed else []
        by = None if self._needs_memory(turn, prompt["promptId"]) else self.node.resumes
        self.journal.add_all(turns.insertion(self.state, prompt, actor, *more, resumable_by=by))
        self._begin(turn, self.backend.reply)

    def _needs_memory(self, turn: Turn, prompt_id: str) -> bool:
        """Whether a turn has settings that the log lacks, which another host could only guess."""
        origin, session = (
            self.shared.origins.get(prompt_id) or self.shared.latest,
            self.lifetime.session,
        )
        return bool(
            turn.extra
            or (origin and (origin.mcp_servers or origin.extra.get("_meta")))
            or (session and (session.client_servers or session.meta))
        )

    # Turns.

    def _begin(self, turn: Turn, reply: Reply) -> None:
        self._step(Step.BEGIN_TURN)
        self.services.turn, self._ending = turn, None
        self.services.report_state()
        turn.begin()
        self.spawn(self._supervise(turn, reply))

    async def _supervise(self, turn: Turn, reply: Reply) -> None:
        journal = self.journal
        await journal.flush()  # the backend starts only once the log shows that it may have
        work = asyncio.create_task(self._work(turn, reply))
        work.add_done_callback(lambda _: self._changed.notify())
        try:
            await self._changed.until(lambda: work.done() or self._ending)
            if not work.done():
                work.cancel()
                await self._let_stop(work)
        finally:
            turn.end()
            work.cancel()
        finished = work.done() and not work.cancelled()
        ending = self._ending or (work.result() if finished else {"stopReason": "cancelled"})
        if not work.done() or not self.lifetime.session:
            self.lifetime.abandon()  # the next turn gets a fresh one
        ending = ending | turn.outcome()
        journal.add_all(turns.end(self.state, journal.statuses, ending, self.questions.lasting))
        self.services.turn, self.questions.inherited = None, {}
        self._step(Step.TURN_ENDED)
        self._tell_if_alone(ending)
        self._advance()

    def _tell_if_alone(self, ending: Json) -> None:
        if self.node.notifier.hook and not self.attendance.has_clients:
            self.node.notifier.turn_ended(self.shared.id, self.state.copy(), ending)

    async def _let_stop(self, work: asyncio.Task[Json]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self.node.cancel_deadline):
                await self._changed.until(lambda: work.done() or self.phase.is_final)
                await asyncio.wait([work], timeout=_STOP_DEADLINE)

    async def _work(self, turn: Turn, reply: Reply) -> Json:
        try:
            if self._ending:
                return self._ending
            origin = self.shared.origins.get(turn.message_id)
            turn.session = await self.backend_session(origin, "prompt" if turn.blocks else "other")
            await configuring.keep_to_policy(self.node, self.journal, turn.session)
            # This runs when the reply first waits, by when it has said if it can be steered.
            asyncio.get_running_loop().call_soon(turn.settle_steering)
            with contained():
                reason = await awaitable(reply(turn)) or "end_turn"
            known = reason in endings.STOP_REASONS or str(reason).startswith("_")
            if not known and not self.backend.relays:
                raise ValueError(
                    f"The backend returned {reason!r:.100}, which is no stop reason. "
                    "Send text with `await turn.say(text)`"
                )
            return {"stopReason": reason}
        except Exception as error:
            session = self.lifetime.session
            described = secrets.described(error, session.env if session else None)
            if described is not error and not self._ending and not self.journal.failure:
                logger.error("The backend failed in session %s", self.shared.id, exc_info=error)
            return endings.failure(described)
        finally:
            self._changed.notify()  # sooner than the task's callback, so one commit takes all

    def cancel(self, actor: str | None) -> None:
        """Stop the turn, and drop what waits."""
        if self.phase is Phase.PREPARING and self.state.held:  # the user has given up on it
            self.lifetime.abandon()
        if self.turn:
            for steer in self.turn.offered.values():  # too late to drop: the agent has the words
                self.turn.take(steer)
        repeated = bool(self.turn and self._ending)
        self.journal.add_all(turns.cancellation(self.state, actor, repeated))
        self._interrupt({"stopReason": "cancelled"})

    def _interrupt(self, ending: Json) -> None:
        self._unprompted.clear()
        self._ending = self._ending or ending
        self.questions.cancellations += 1
        if not self.turn:
            self.services.report_state()
        self._changed.notify()

    # The backend.

    async def backend_session(
        self, origin: Subscriber | None, purpose: Purpose = "other"
    ) -> Session:
        """The session as the backend has it open, opening it if need be."""
        backend, lifetime = self.backend, self.lifetime
        async with self._opening:
            origin, session = origin or self.shared.latest, lifetime.session
            is_outdated = session and purpose == "prompt" and session.outdated(origin)
            if lifetime.has_failed or is_outdated or (session and session.was_rewound):
                await self._free_backend()
            if not self._knows_statuses:  # a backend may update a call from before this process
                statuses = self.journal.statuses
                statuses.update(await self.services.read(history.statuses) | statuses)
                self._knows_statuses = True
            if lifetime.is_closed:
                if self.phase.is_final:
                    raise self.journal.failure or endings.STOPPED
                if not backend.relays:  # an agent's name is certain only once it runs
                    belonging.hand_to(self.journal, backend.name, self.state.chosen)
                    belonging.adjust(self.journal, backend, None, {})
                session = (RelaySession if backend.relays else Session)(
                    self.services, origin, purpose
                )
                if not backend.relays:  # an agent may also restart while this stays open
                    session.note_reopening()
                lifetime.open(session)
        return await lifetime.opened()

    def prepare(self, origin: Subscriber | None) -> None:
        """Open the session in a wrapped agent, which may know of turns that the log lacks."""

        async def open_it() -> None:
            with suppress(RpcError):  # the next prompt tries again, and reports it
                await self.backend_session(origin)
            self._step(Step.PREPARED)
            self._advance()

        is_due = self.lifetime.is_closed or (
            (session := self.lifetime.session) and session.was_rewound
        )
        if self.phase is Phase.IDLE and is_due and not self.state.busy:
            self._step(Step.PREPARE)
            self.spawn(open_it())

    async def _free_backend(self) -> None:
        await self.lifetime.close()
        if not self.journal.failure:
            self.services.end_background()

    # Stopping.

    def attend(self) -> None:
        """Stop the work once no client has been there for too long."""
        if self.journal.failure or self.phase.is_final or self.phase is Phase.CLOSING:
            return
        self.attendance.notify_of_questions(self.journal)
        if self.attendance.is_overdue():
            self.attendance.reset()
            self.spawn(self._abandon())

    async def _abandon(self) -> None:
        places = [held["seq"] for _, held in queue.in_order(self.state)]
        held = [cast(Held, (await self._event_at(seq)).update) for seq in places]
        self.journal.add_all(queue.abandonment(self.state, self.node.unattended, held))
        await self.close(None)

    @property
    def _is_resumable(self) -> bool:
        return bool(self.is_working and self.state.resumable and not self.journal.failure)

    @property
    def can_leave(self) -> bool:
        """Whether giving the session up just now would cut nothing short."""
        if not self.turn:
            return True
        statuses = self.journal.statuses
        is_still = self.services.is_at_checkpoint or self.state.only_waits
        is_running = any(statuses[key] != "pending" for key in statuses.unfinished())
        return self._is_resumable and is_still and not is_running

    def resume(self, plan: Resumption) -> None:
        self.journal.add_all(turns.resumption(self.state, plan.ended, plan.alive_at))
        for key in plan.unstarted:
            self.journal.statuses.note(key, {})
        self.questions.inherited = self.state.asked.copy()
        turn = Turn(self.services, plan.prompt, plan.actor, {}, plan.before)
        self._begin(turn, self.backend.resume)

    def recover(
        self, leftovers: list[Key], outage: StoreError | None, alive_at: int | None
    ) -> None:
        failure = endings.failure(endings.outage_error(outage) if outage else endings.CRASHED)
        was_in_turn = self.state.in_turn
        self.journal.add_all(turns.recovery(self.state, leftovers, failure, alive_at))
        if was_in_turn:
            self._tell_if_alone(self.state.status)
        self._advance()

    async def close(self, actor: str | None, fact: str | None = None) -> None:
        """Stop all work and free the backend, and then record why."""
        async with self._closing:
            self._step(Step.CLOSE)
            try:
                self.cancel(actor)
                await self._wind_down(actor)
            finally:
                self._step(Step.CLOSE_ABANDONED if self.turn else Step.CLOSED)
            if fact:
                self.journal.add({"sessionUpdate": fact}, actor)

    async def stop(self) -> bool:
        """End for good. Held prompts stay in the log. Returns whether the running turn does too."""
        self._step(Step.STOP)
        try:
            async with self._closing:
                if self._is_resumable:
                    self.journal.add({"sessionUpdate": Fact.SUSPENDED})
                    with suppress(StoreError):
                        await self.journal.flush()
                if is_suspended := self._is_resumable:  # so that nothing more of it is logged
                    self.journal.fail(ConflictError(f"Session {self.shared.id} was handed over"))
                elif not self.journal.failure:
                    self._dismiss_questions(None)
                    self._interrupt(endings.failure(endings.STOPPED))
                await self._wind_down(None)
        finally:
            self._step(Step.STOPPED)
            await self._tasks.close()
        if not is_suspended:
            await self.journal.flush()
        return is_suspended

    async def _wind_down(self, actor: str | None) -> None:
        await self._changed.until(lambda: not self.turn or self.journal.failure)
        await self._free_backend()
        self._unprompted.clear()
        if not self.journal.failure:
            self._dismiss_questions(actor)

    def _dismiss_questions(self, actor: str | None) -> None:
        self.journal.add_all(asks.dismissals(self.state, self.state.asked, actor))

    def abort(self) -> None:
        """Nothing more can be saved, so nothing more may be done."""
        self._step(Step.STOP)
        self._tasks.cancel()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except StoreError as error:
                self.journal.fail(error)
            except Exception as error:
                logger.exception("Session %s failed", self.shared.id)
                self.journal.fail(StoreError(repr(error)))

        def ended(task: asyncio.Task[None]) -> None:
            work.close()
            # An event loop that ends cancels every task, and `stop` would wait for this one's turn.
            if task.cancelled() and task.cancelling() and not self.phase.is_final:
                self.journal.fail(StoreError("The host's tasks were cancelled"))

        self._tasks.spawn(guarded()).add_done_callback(ended)
