"""A session that this process has clients or work for."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Final

import anyio

from acp_host.codec import Json
from acp_host.conversation import commands
from acp_host.conversation.events import member
from acp_host.conversation.resuming import Verdict
from acp_host.conversation.state import State
from acp_host.host.api import endings
from acp_host.host.cluster.membership import Survey
from acp_host.host.cluster.node import Node
from acp_host.host.session import belonging, handlers, resumption
from acp_host.host.session.inbox import Inbox
from acp_host.host.session.remote_calls import RemoteCalls
from acp_host.host.session.runner import Runner
from acp_host.host.session.shared import Directory, SharedSession, Subscriber
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.store.append import Tip
from acp_host.store.coordination import NOBODY, Observation
from acp_host.store.errors import ConflictError, StoreError

_RETRY_DELAY: Final = 0.25
_REPORT_OUTAGE_AFTER: Final = 1.0


class HostedSession(SharedSession):
    """Gets its clients' commands to the owner, and becomes the owner when the session is free."""

    def __init__(
        self, node: Node, directory: Directory, session_id: str, key: int, state: State
    ) -> None:
        super().__init__(node, directory, session_id, key, state)
        self.inbox = Inbox(node, self)
        self.runner: Runner | None = None  # while this process is the owner
        self.quiet_until = 0  # a new session's own first events, which no client needs
        self._node = node
        self._remote_calls = RemoteCalls(self)
        self._holder: str | None = None
        self._claiming = asyncio.Lock()
        self._retiring: asyncio.Task[None] | None = None
        self._submitting: Counter[Subscriber | None] = Counter()
        self._outage: StoreError | None = None
        self._mending = False
        self._is_prompted = False  # through the inbox, by a process that has no backend

    @property
    def is_open(self) -> bool:
        working = self.state.busy and not self.liveness.abandoned
        return bool(self.attachments or self.others or self.runner or working)

    @property
    def has_work(self) -> bool:
        """Whether this process has something to finish here, with or without a client."""
        if self.runner is not None:
            return self.runner.state.busy or self.state.busy or self._is_prompted
        mine = any(prompt["host"] == self._node.id for prompt in self.state.held.values())
        return not self.purged and (mine or self._mending)

    @property
    def runs_by_itself(self) -> bool:
        """Whether only another process could give the owner something to look at."""
        waits = self.state.asked or self.others or self.liveness.abandoned or self._is_prompted
        return bool(self.runner and not waits and any(each.present for each in self.attachments))

    def clients_changed(self) -> None:
        super().clients_changed()
        if self.runner:
            self.runner.attend()

    async def others_present(self) -> bool:
        # Writing before reading means that of two clients leaving at once, one is the last.
        self.clients_changed()
        await self.cluster.save_presence()
        await self.look()
        return bool(self.presence.clients or self.others)

    async def is_open_elsewhere(self) -> bool:
        """Whether the backend of another running process has it open."""
        holder = self._holder
        return bool(holder and holder != self._node.id and await self.cluster.is_running(holder))

    def is_submitting(self, attachment: Subscriber) -> bool:
        return attachment in self._submitting

    # Commands.

    async def reopen(self, actor: str, settings: Json | None) -> None:
        """Close what a dead owner left open, and record what a client changes, if anything."""
        with suppress(StoreError):  # a database that cannot be written can still be replayed
            await self.cluster.save_presence()
            if self._is_orphaned:
                await self._recover()
            if settings and belonging.would_adjust(self._node.backend, self.state, settings):
                await self.submit(commands.Adjust(settings), actor)

    def answer(self, ask_id: str, result: Json, actor: str) -> None:
        async def submit() -> None:
            with suppress(StoreError, RpcError):  # then the turn has ended, and the ask with it
                await self.submit(commands.Answer(ask_id, result), actor)

        self.tasks.spawn(submit())

    async def submit(
        self, command: commands.Command, actor: str, origin: Subscriber | None = None
    ) -> Json:
        """Have the owner run a command. What it added is committed when this returns."""
        turn = self.state.turns
        with self.in_use(), self._submitted_by(origin):
            while True:
                try:
                    if (runner := await self.own()) is None:
                        return await self.inbox.send(command.as_json(actor))
                except StoreError as error:
                    if self._mending:  # the turn was this process's, and has already stopped
                        raise
                    await self.inbox.wait_to_retry(command, error, turn)
                    continue
                try:
                    result = await handlers.run(runner, command, actor, origin)
                    await runner.journal.flush()
                    return result
                except ConflictError:  # it changed hands, and nothing was written
                    if isinstance(command, commands.Forward):  # but the backend may have acted
                        raise handlers.call_interrupted() from None

    @contextmanager
    def _submitted_by(self, origin: Subscriber | None) -> Iterator[None]:
        self._submitting[origin] += 1
        try:
            yield
        finally:
            self._submitting -= Counter([origin])

    # Ownership.

    @property
    def _is_orphaned(self) -> bool:
        # A turn with no holder is being written through `Store`. Held prompts were left behind.
        is_free = self._holder == self._node.id or (not self._holder and bool(self.state.held))
        return self.state.busy and not self.runner and (is_free or bool(self.liveness.abandoned))

    async def own(self) -> Runner | None:
        """This process's runner, taking the session if no other process is busy with it."""
        if self.runner and not self._retiring:
            return self.runner
        async with self._claiming:
            if self._retiring:
                await asyncio.wait([self._retiring])
            if self.runner:
                return self.runner
            self.refuse_if_stopping()
            abandoned = None if self._node.draining else self.liveness.abandoned
            tip, leftovers = await self.cluster.claim(self.id, self.key, abandoned)
            if tip is None:
                return None
            if tip.key != self.key:
                await self._relocate()
            await self.follow(tip.state.head)
            beat, plan = abandoned.beat if abandoned else None, None
            if abandoned and not self._outage:
                plan = await resumption.plan(self._node, tip, leftovers, beat)
            runner = self.run(tip)
            if plan:
                runner.resume(plan)
            else:
                runner.recover(leftovers, self._outage, beat)
            self.wake()
            return runner

    def refuse_if_stopping(self) -> None:
        if self._node.stopping:
            raise RpcError(INTERNAL_ERROR, "The host is stopping")

    def run(self, tip: Tip) -> Runner:
        journal = self.store.journal(tip, self.publish)
        journal.withheld = self.creating
        runner = self.runner = Runner(self._node, self, self.inbox, journal, self.start_retiring)
        journal.on_failure = partial(self._lost, runner)
        self._holder = self._node.id
        self._remote_calls.update({})
        return runner

    async def _recover(self) -> None:
        if runner := await self.own():
            await runner.journal.flush()

    async def retire(self) -> None:
        async with self._claiming:  # a claim under way would leave a runner behind
            self.start_retiring()
        if self._retiring:
            await asyncio.wait([self._retiring])

    def start_retiring(self, successor: str | None = None) -> None:
        """Free the backend and give the session up."""

        async def retire(runner: Runner) -> None:
            try:
                is_suspended = await runner.stop()
                if is_suspended or not runner.journal.failure:
                    holder = NOBODY if is_suspended else successor
                    await self.cluster.hand_over(runner.journal.tip, holder)
                    self._holder = holder
            except StoreError:
                pass  # a session with no work can be taken anyway, and one with work is mended
            finally:
                self.runner = self._retiring = None
                self.wake()
                self.release()

        if self.runner and not self._retiring:
            self._retiring = self.tasks.spawn(retire(self.runner))

    def _lost(self, runner: Runner, error: StoreError) -> None:
        """The runner's journal failed, so whatever it was doing must stop."""
        if self.runner is not runner:
            return
        self.start_retiring()
        runner.abort()
        if not isinstance(error, ConflictError) and self.state.busy:
            self._outage = self._outage or error
            if not self._mending:
                self._mending = True
                self.tasks.spawn(self._mend())

    async def _mend(self) -> None:
        """Record how the turn ended as soon as the database takes writes again."""
        report = asyncio.get_running_loop().call_later(_REPORT_OUTAGE_AFTER, self._report_outage)
        try:
            while not self._node.stopping:
                with suppress(StoreError, RpcError):
                    await self._recover()
                    return
                if self.purged:
                    return
                await anyio.sleep(_RETRY_DELAY)
        finally:
            report.cancel()
            self._outage, self._mending = None, False
            self.release()

    def _report_outage(self) -> None:
        if self._outage and self.state.in_turn:
            for attachment in list(self.attachments):
                attachment.interrupt(endings.outage_error(self._outage))

    # The committed log.

    async def look(self) -> None:
        """Bring it up to date with the database."""
        await self.observe(await self.cluster.survey([self.key]))

    def observe(self, survey: Survey) -> Awaitable[None]:
        """Act on what the database says. It may already be out of date."""
        if self.key not in survey.keys:  # it has moved meanwhile
            return self.look()
        seen, heartbeat = survey.seen.get(self.key), self.cluster.heartbeat
        is_latest = seen and self.liveness.note(seen, survey.serial, survey.clock, heartbeat)
        return self._observe(seen, bool(is_latest))

    async def _observe(self, seen: Observation | None, is_latest: bool) -> None:
        if seen is None:
            await self._relocate()
            return
        runner = self.runner
        if runner and (seen.epoch > runner.journal.tip.epoch or seen.head > runner.state.head):
            runner.journal.fail(ConflictError(f"Another writer has taken session {self.id}"))
            runner = None
        if runner is None:
            if is_latest:
                self._holder = seen.holder
            await self.follow(seen.head)
            if is_latest:
                self._remote_calls.update(seen.client_calls)
        elif seen.epoch == runner.journal.tip.epoch and not self._retiring:
            handlers.take_from_inbox(runner, seen.commands)
            if not runner.journal.failure:
                # Only now, as a client may have attached elsewhere since the last look.
                runner.questions.dismiss_passed([self.presence, *self.others.values()])
            runner.attend()
        if is_latest:
            senders = (member(each, "fields", "prompt", "host") for each in seen.commands.values())
            was_prompted = self._is_prompted
            self._is_prompted = seen.holder == self._node.id and seen.holder in senders
            if was_prompted:
                self.release()
        if seen.replies:  # their effects come first, even if this process has just written them
            await self.follow(seen.head)
        self.inbox.receive(seen.replies)

    async def take_over(self) -> None:
        """Take a session whose owner has died, or has left it with our commands unanswered."""
        node, dead = self._node, self.liveness.abandoned
        if self.runner or self._mending or node.draining:
            return
        verdict = resumption.verdict(node, self.state, dead.beat) if dead else Verdict.END
        is_mine = self._holder == node.id
        wanted = is_mine or self.has_work or self.inbox.unanswered or self.presence.clients
        wanted = wanted if verdict is Verdict.END else verdict is Verdict.RESUME
        unanswered = self.inbox.unanswered and not (self.state.busy and self._holder)
        if (wanted and self._is_orphaned) or unanswered or self._is_prompted:
            with suppress(RpcError):
                await self.own()

    async def _relocate(self) -> None:
        """Its key has no session any more: it was written anew under another, or purged."""
        if self.runner and self.runner.journal.tip.key == self.key:
            self.runner.journal.fail(ConflictError(f"Session {self.id} was rewritten or purged"))
        if await self.move_to_new_key():
            return
        self.purged = True
        for attachment in list(self.attachments):
            attachment.detach()
        self.changed.notify()
