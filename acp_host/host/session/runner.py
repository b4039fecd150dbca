"""The owner's side of a session: the prompt queue, and one turn at a time."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from time import monotonic, time
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation import facts, turns
from acp_host.conversation.events import Event, Fact, text_of
from acp_host.conversation.fold import Entity
from acp_host.conversation.state import State
from acp_host.host.api import endings
from acp_host.host.api.relay_session import RelaySession, relayed
from acp_host.host.api.turn import Purpose, Reply, Session, Turn
from acp_host.host.api.validation import awaitable
from acp_host.host.cluster.node import Node
from acp_host.host.session import belonging
from acp_host.host.session.backend_lifetime import BackendLifetime
from acp_host.host.session.backend_services import BackendServices
from acp_host.host.session.inbox import Inbox
from acp_host.host.session.shared import SharedSession, Subscriber
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.store import history
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.journal import Journal
from acp_host.store.log import LogReader
from acp_host.tasks import Signal, Tasks, logger

_STOP_DEADLINE: Final = 2.0  # for a turn to end, when the host is stopping
_RECENT_KEYS: Final = 256
_STOPPED: Final = RpcError(INTERNAL_ERROR, "The host was stopped during this turn")
_CRASHED: Final = RpcError(INTERNAL_ERROR, "The host stopped unexpectedly during this turn")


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
        self.shared = shared
        self.journal = journal
        self.backend = node.backend
        self.services = BackendServices(shared, inbox, journal, self._enqueue_unprompted)
        self.lifetime = BackendLifetime(node.backend, node.tasks)
        self.recent_keys: dict[str, str] = {}  # inserted, but maybe not yet committed
        self.commands_taken: set[int] = set()  # from the inbox
        self._node = node
        self._hand_over = hand_over
        self._tasks = Tasks()
        self._changed = Signal()
        self._opening = asyncio.Lock()
        self._ending: Json | None = None  # how the turn ends, once something has stopped it
        self._unprompted: deque[Reply] = deque()
        self._knows_statuses = not journal.state.head
        self._advancing = False
        self._preparing = False
        self._winding_down = 0
        self._stopped = False
        self._alone_since: float | None = None

    @property
    def state(self) -> State:
        return self.journal.state

    @property
    def turn(self) -> Turn | None:
        return self.services.turn

    @property
    def stopped(self) -> bool:
        return self._stopped

    async def settled(self) -> None:
        """Wait out a close or delete, which no command may interrupt. Nothing follows a delete."""
        await self._changed.until(lambda: not self._winding_down)
        if self.state.deleted_at is not None:
            raise UnknownSessionError(self.shared.id)

    # The queue.

    def enqueue(self, prompt: Json, actor: str) -> None:
        free = not self.turn and not self.state.held and not (self._stopped or self._preparing)
        if prompt.pop("overtaken", False):  # by a cancel that was sent after it
            self.journal.add(facts.held(**prompt), actor)
            self.drop([prompt["promptId"]], "cancelled", actor)
        elif free and prompt["host"] == self._node.id:
            self._insert(prompt, actor)
        else:
            self.journal.add(facts.held(**prompt), actor)
            self._advance()

    def _enqueue_unprompted(self, work: Reply) -> None:
        self._unprompted.append(work)
        self._advance()

    def drop(self, prompt_ids: Iterable[str], reason: str, actor: str | None) -> None:
        for fact in turns.drops(self.state, prompt_ids, reason):
            self.journal.add(fact, actor)

    def _advance(self) -> None:
        if self.turn or self._stopped or self._winding_down or self._preparing:
            return
        if self._unprompted:
            self._begin(Turn(self.services, [], None, {}), self._unprompted.popleft())
        elif self.state.held and not self._advancing:
            self._advancing = True
            self.spawn(self._take_next())

    async def _take_next(self) -> None:
        try:
            prompt_id, held = next(iter(self.state.held.items()), ("", {}))
            if held:
                reader = LogReader(self.shared.key, held["seq"] - 1)
                await self.journal.flush()
                (event,) = await self._node.store.reading(lambda c: reader.page(c, held["seq"]))
                is_local = held["seq"] > self.journal.tip.imported
                waiting = is_local and await self._node.cluster.is_running(held["host"])
                assert isinstance(event, Event)
                if prompt_id in self.state.held and not (self.turn or self._stopped):
                    self._take(event, waiting)
        finally:
            self._advancing = False
        self._advance()

    def _take(self, held: Event, sender_is_running: bool) -> None:
        prompt = held.update
        # One from the future is of unknown age: the clock has been set back.
        stale = not sender_is_running and abs(time() - held.at / 1000) > self._node.unattended
        # Handing over would end the background work, which only a change of backend is worth.
        backend = self.state.settings.get("backend")
        stays = self.services.background and prompt.get("backend", backend) == backend
        # An imported prompt has run, or may yet run, where it came from.
        if stale or held.seq <= self.journal.tip.imported:
            self.drop([prompt["promptId"]], "expired", None)
            text = text_of(prompt["prompt"])
            endings.tell(self.journal, f"This prompt waited too long, and was not run:\n\n{text}")
        elif sender_is_running and prompt["host"] != self._node.id and not stays:
            # Only the sender's process has its client's backend, environment and MCP servers.
            self._stopped = True
            self._hand_over(prompt["host"])
        else:
            self._insert(prompt, held.actor)

    def _insert(self, prompt: Json, actor: str | None) -> None:
        extra = {"_meta": prompt["meta"]} if prompt.get("meta") else {}
        turn = Turn(self.services, prompt["prompt"], actor, extra | (prompt.get("extra") or {}))
        if key := prompt.get("key"):
            self.recent_keys[key] = prompt["promptId"]
            if len(self.recent_keys) > _RECENT_KEYS:
                del self.recent_keys[next(iter(self.recent_keys))]
        senders, hosts = turns.insertion(self.state, prompt)
        if turn.extra and self.backend.relays:
            senders.append(relayed("agent", "session/prompt", params=turn.extra))
        for update in senders:
            self.journal.add(update, actor)
        for update in hosts:
            self.journal.add(update)
        self._begin(turn, self.backend.reply)

    # Turns.

    def _begin(self, turn: Turn, reply: Reply) -> None:
        self.services.turn, self._ending = turn, None
        self.services.report_state()
        turn.begin()
        self.spawn(self._supervise(turn, reply))

    async def _supervise(self, turn: Turn, reply: Reply) -> None:
        await self.journal.flush()  # the backend starts only once the log shows that it may have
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
        self.services.questions.end_turn()
        if ending["stopReason"] in ("error", "cancelled"):
            spared = self.state.background
            calls = [key for key in self.journal.unfinished() if key not in spared]
            endings.finish(self.journal, calls, "failed" if "error" in ending else "cancelled")
        self.services.turn = None
        self.services.report_state(**ending, **turn.outcome())
        self._changed.notify()
        self._advance()

    async def _let_stop(self, work: asyncio.Task[Json]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._node.cancel_deadline):
                await self._changed.until(lambda: work.done() or self._stopped)
                await asyncio.wait([work], timeout=_STOP_DEADLINE)

    async def _work(self, turn: Turn, reply: Reply) -> Json:
        try:
            if self._ending:
                return self._ending
            origin = self.shared.origins.get(turn.message_id)
            turn.session = await self.backend_session(origin, "prompt" if turn.blocks else "other")
            reason = await awaitable(reply(turn)) or "end_turn"
            known = reason in endings.STOP_REASONS or str(reason).startswith("_")
            if not known and not self.backend.relays:
                raise ValueError(
                    f"The backend returned {reason!r:.100}, which is no stop reason. "
                    "Send text with `await turn.say(text)`"
                )
            return {"stopReason": reason}
        except (Exception, SystemExit) as error:
            described = RpcError.describing(error)
            if described is not error and not self._ending and not self.journal.failure:
                logger.error("The backend failed in session %s", self.shared.id, exc_info=error)
            return endings.failure(described)
        finally:
            self._changed.notify()  # sooner than the task's callback, so one commit takes all

    def cancel(self, actor: str | None, ending: Json | None = None) -> None:
        """Stop the turn. Unless the host is stopping, drop what waits as well."""
        if ending is None:
            if self._preparing and self.state.held:  # the user has given up on this opening
                self.lifetime.abandon()
            self.drop(self.state.held, "cancelled", actor)
        self._unprompted.clear()
        if actor and (not self._ending if self.turn else self.state.busy):
            self.journal.add({"sessionUpdate": Fact.CANCELLED}, actor)
        if self.turn and not self._ending:
            self._ending = ending or {"stopReason": "cancelled"}
        self.services.questions.dismiss_all(actor)
        self._changed.notify()

    # The backend.

    async def backend_session(
        self, origin: Subscriber | None, purpose: Purpose = "other"
    ) -> Session:
        """The session as the backend has it open, opening it if need be."""
        backend, lifetime = self.backend, self.lifetime
        async with self._opening:
            origin, session = origin or self.shared.latest, lifetime.session
            if lifetime.has_failed or (
                session and purpose == "prompt" and session.outdated(origin)
            ):
                await self._free_backend()
            if not self._knows_statuses:  # a backend may update a call from before this process
                self.journal.statuses |= await self.services.read(history.final_statuses)
                self._knows_statuses = True
            if lifetime.is_closed:
                if self._stopped:
                    raise self.journal.failure or _STOPPED
                if not backend.relays:  # an agent's name is certain only once it runs
                    belonging.hand_to(self.journal, backend.name, self.state.chosen)
                    belonging.adjust(self.journal, backend, None, {})
                kind = RelaySession if backend.relays else Session
                lifetime.open(kind(self.services, origin, purpose))
        return await lifetime.opened()

    def prepare(self, origin: Subscriber | None) -> None:
        """Open the session in a wrapped agent, which may know of turns that the log lacks.

        Prompts are held meanwhile, so that those turns come before them.
        """

        async def open_it() -> None:
            with suppress(RpcError):  # the next prompt tries again, and reports it
                await self.backend_session(origin)
            self._preparing = False
            self._advance()

        if self.lifetime.is_closed and not (self._preparing or self.state.busy):
            self._preparing = True
            self.spawn(open_it())

    async def _free_backend(self) -> None:
        await self.lifetime.close()
        if not self.journal.failure:
            endings.finish(self.journal, self.journal.unfinished(), "cancelled")
            self.services.end_background()

    # Stopping.

    def attend(self) -> None:
        """Stop the work once no client has been there for too long."""
        if self.journal.failure or self._stopped:
            return
        audiences = [self.shared.presence, *self.shared.others.values()]
        if any(audience.clients for audience in audiences) or not self.shared.state.busy:
            self._alone_since = None
        elif self._alone_since is None:
            self._alone_since = monotonic()
        elif monotonic() - self._alone_since >= self._node.unattended and not self._winding_down:
            self._alone_since = None
            self.spawn(self.wind_down(None))

    def recover(self, leftovers: list[Entity], outage: StoreError | None) -> None:
        """Close what the last owner left open. None of it is run again."""
        state = self.state
        self.services.questions.dismiss_all(None)
        if state.in_turn or state.background:
            endings.finish(self.journal, [entity.key for entity in leftovers], "failed")
            others = [key for key in state.background if key[1] != "tool_call"]
            endings.finish(self.journal, others, "failed")
        self.services.background = self.services.background and []
        if state.in_turn and state.status.get("state") == "idle":
            self.services.report_state(
                stopReason="end_turn"
            )  # written through `Store`, with no states
        elif state.in_turn:
            self.services.report_state(
                **endings.failure(endings.outage_error(outage) if outage else _CRASHED)
            )
        else:
            self.services.report_state()
        self._advance()

    async def wind_down(self, actor: str | None, ending: Json | None = None) -> None:
        """Stop all work, and free the backend."""
        self._winding_down += 1
        try:
            if not self.journal.failure:
                self.cancel(actor, ending)
                await self._changed.until(lambda: not self.turn or self.journal.failure)
            await self._free_backend()
            if not self.journal.failure:
                self.services.questions.dismiss_all(actor)
        finally:
            self._winding_down -= 1
            self._changed.notify()

    async def stop(self) -> None:
        """End for good. Held prompts stay in the log for the next owner."""
        self._stopped = True
        self._changed.notify()
        try:
            await self.wind_down(None, endings.failure(_STOPPED))
        finally:
            await self._tasks.close()
        await self.journal.flush()

    def abort(self) -> None:
        """Nothing more can be saved, so nothing more may be done."""
        self._stopped = True
        self._tasks.cancel()
        self.services.questions.abort()
        self._changed.notify()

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
            if task.cancelled() and task.cancelling() and not self._stopped:
                self.journal.fail(StoreError("The host's tasks were cancelled"))

        self._tasks.spawn(guarded()).add_done_callback(ended)
