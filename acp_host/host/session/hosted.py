"""A session that this process has clients or work for."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Final

import anyio

from acp_host.codec import Json
from acp_host.conversation.events import Entry, Fact, Run
from acp_host.conversation.state import State
from acp_host.host.cluster.liveness import Vigil
from acp_host.host.session import belonging, client_calls, commands
from acp_host.host.session.inbox import Posts
from acp_host.host.session.remote_calls import Errands
from acp_host.host.session.runner import Runner
from acp_host.protocol.dialect import SharedFrames
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.store.append import Tip
from acp_host.store.coordination import Presence, Sighting
from acp_host.store.errors import ConflictError, StoreError, UnknownSessionError
from acp_host.store.log import LogReader
from acp_host.tasks import Signal

if TYPE_CHECKING:
    from acp_host.host.client.attachment import Attachment
    from acp_host.host.host import Host

_RETRY_DELAY: Final = 0.25
_REPORT_OUTAGE_AFTER: Final = 1.0


class LiveSession:
    """Follows the committed log for its clients, and gets their commands to the owner."""

    def __init__(self, host: "Host", session_id: str, key: int, state: State) -> None:
        self.host = host
        self.id = session_id
        self.key = key
        self.state = state  # as committed
        self.changed = Signal()
        self.attachments: list[Attachment] = []
        self.origins: dict[str, Attachment] = {}  # who sent each unfinished prompt from here
        self.latest: Attachment | None = None  # the last client to attach, even if it has left
        self.vigil = Vigil()
        self.posts = Posts(self)
        self.runner: Runner | None = None
        self.users = 0  # requests that are using it
        self.quiet_until = 0  # a new session's own first events, which no client needs
        self.creating = not key
        self.purged = False
        self._errands = Errands(self)
        self._holder: str | None = None
        self._claiming = asyncio.Lock()
        self._following = asyncio.Lock()
        self._retiring: asyncio.Task[None] | None = None
        self._submitting: Counter[Attachment | None] = Counter()
        self._outage: StoreError | None = None
        self._mending = False

    @property
    def others(self) -> dict[str, Presence]:
        """The clients of other processes, by host."""
        return self.vigil.others

    @property
    def is_open(self) -> bool:
        working = self.state.busy and not self.vigil.abandoned
        return bool(self.attachments or self.others or self.runner or working)

    @property
    def has_work(self) -> bool:
        """Whether this process has something to finish here, with or without a client."""
        if self.runner is not None:
            return self.runner.state.busy or self.state.busy
        mine = any(prompt["host"] == self.host.id for prompt in self.state.held.values())
        return not self.purged and (mine or self._mending)

    @property
    def presence(self) -> Presence:
        present = [attachment.passed for attachment in self.attachments if attachment.present]
        passed = frozenset(set.intersection(*present) if present else ())
        lent = [each.peer.client.features for each in self.attachments if client_calls.lends(each)]
        return Presence(len(present), passed, frozenset().union(*lent) if lent else None)

    # Clients.

    def attach(self, attachment: "Attachment") -> None:
        self.attachments.append(attachment)
        if attachment.present:
            self.latest = attachment
        self.clients_changed()

    def detach(self, attachment: "Attachment") -> None:
        self.attachments.remove(attachment)
        self.clients_changed()
        self.changed.notify()
        self.host.release(self)

    def clients_changed(self) -> None:
        self.host.cluster.announce(self)
        if self.runner:
            self.runner.attend()

    async def others_present(self) -> bool:
        # Writing before reading means that of two clients leaving at once, one is the last.
        self.clients_changed()
        await self.host.cluster.save_presence()
        await self.host.cluster.look(self)
        return bool(self.presence.clients or self.others)

    async def is_open_elsewhere(self) -> bool:
        """Whether the backend of another running process has it open."""
        holder = self._holder
        return bool(
            holder and holder != self.host.id and await self.host.cluster.is_running(holder)
        )

    def is_submitting(self, attachment: "Attachment") -> bool:
        return attachment in self._submitting

    # Commands.

    async def reopen(self, actor: str, settings: Json | None) -> None:
        """Close what a dead owner left open, and record what a client changes, if anything."""
        with suppress(StoreError):  # a database that cannot be written can still be replayed
            await self.host.cluster.save_presence()
            if self._is_orphaned:
                await self._recover()
            if settings and belonging.would_adjust(self.host.backend, self.state, settings):
                await self.submit("adjust", actor, {"settings": settings})

    def answer(self, ask_id: str, result: Json, actor: str) -> None:
        async def submit() -> None:
            with suppress(StoreError, RpcError):  # then the turn has ended, and the ask with it
                await self.submit("answer", actor, {"askId": ask_id, "result": result})

        self.host.tasks.spawn(submit())

    async def submit(
        self, verb: str, actor: str, fields: Json, origin: "Attachment | None" = None
    ) -> Json:
        """Have the owner run a command. What it added is committed when this returns."""
        command = {"verb": verb, "actor": actor, **fields}
        self.users += 1
        self._submitting[origin] += 1
        turn = self.state.turns
        try:
            while True:
                try:
                    if (runner := await self.own()) is None:
                        return await self.posts.send(command)
                except StoreError as error:
                    if self._mending:  # the turn was this process's, and has already stopped
                        raise
                    await self.posts.wait_to_retry(command, error, turn)
                    continue
                try:
                    result = await commands.run(runner, command, origin)
                    await runner.journal.flush()
                    return result
                except ConflictError:  # it changed hands, and nothing was written
                    if verb == "call":  # but the backend may have acted
                        raise commands.call_interrupted() from None
        finally:
            self.users -= 1
            self._submitting -= Counter([origin])
            self.host.release(self)

    # Ownership.

    @property
    def _is_orphaned(self) -> bool:
        # A turn with no holder is being written through `Store`. Held prompts were left behind.
        is_free = self._holder == self.host.id or (not self._holder and bool(self.state.held))
        return self.state.busy and not self.runner and (is_free or bool(self.vigil.abandoned))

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
            tip, leftovers = await self.host.cluster.claim(self)
            if tip is None:
                return None
            await self._follow(tip.state.head)
            runner = self.run(tip)
            runner.recover(leftovers, self._outage)
            self.host.cluster.wake(self)
            return runner

    def refuse_if_stopping(self) -> None:
        if self.host.stopping:
            raise RpcError(INTERNAL_ERROR, "The host is stopping")

    def run(self, tip: Tip) -> Runner:
        journal = self.host.store.journal(tip, self._publish)
        runner = self.runner = Runner(self, journal)
        journal.on_failure = partial(self._lost, runner)
        self._holder = self.host.id
        self._errands.update({})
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
                await runner.stop()
                if not runner.journal.failure:
                    await self.host.cluster.hand_over(runner.journal.tip, successor)
                    self._holder = successor
            except StoreError:
                pass  # a session with no work can be taken anyway, and one with work is mended
            finally:
                self.runner = self._retiring = None
                self.host.cluster.wake(self)
                self.host.release(self)

        if self.runner and not self._retiring:
            self._retiring = self.host.tasks.spawn(retire(self.runner))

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
                self.host.tasks.spawn(self._mend())

    async def _mend(self) -> None:
        """Record how the turn ended as soon as the database takes writes again."""
        report = asyncio.get_running_loop().call_later(_REPORT_OUTAGE_AFTER, self._report_outage)
        try:
            while not self.host.stopping:
                with suppress(StoreError, RpcError):
                    await self._recover()
                    return
                if self.purged:
                    return
                await anyio.sleep(_RETRY_DELAY)
        finally:
            report.cancel()
            self._outage, self._mending = None, False
            self.host.release(self)

    def _report_outage(self) -> None:
        if self._outage and self.state.in_turn:
            for attachment in list(self.attachments):
                attachment.interrupt(commands.outage_error(self._outage))

    # The committed log.

    async def observe(self, seen: Sighting | None, is_latest: bool) -> None:
        """Act on what the database says. It may already be out of date."""
        if seen is None:
            self._vanish()
            return
        runner = self.runner
        if runner and (seen.epoch > runner.journal.tip.epoch or seen.head > runner.state.head):
            runner.journal.fail(ConflictError(f"Another writer has taken session {self.id}"))
            runner = None
        if runner is None:
            if is_latest:
                self._holder = seen.holder
            await self._follow(seen.head)
            if is_latest:
                self._errands.update(seen.errands)
        elif seen.epoch == runner.journal.tip.epoch and not self._retiring:
            runner.take_commands(seen.commands)
            if not runner.journal.failure:
                # Only now, as a client may have attached elsewhere since the last look.
                runner.questions.dismiss_passed([self.presence, *self.others.values()])
            runner.attend()
        if seen.replies:  # their effects come first, even if this process has just written them
            await self._follow(seen.head)
        self.posts.receive(seen.replies)

    async def take_over(self) -> None:
        """Take a session whose owner has died, or has left it with our commands unanswered."""
        is_mine = self._holder == self.host.id
        wanted = is_mine or self.has_work or self.posts.unanswered or self.presence.clients
        unanswered = self.posts.unanswered and not (self.state.busy and self._holder)
        if not self.runner and not self._mending and ((wanted and self._is_orphaned) or unanswered):
            with suppress(RpcError):
                await self.own()

    async def _follow(self, head: int) -> None:
        async with self._following:
            reader = LogReader(self.key)
            while self.state.head < head:
                reader.after = self.state.head
                entries = await self.host.store.reading(partial(reader.page, until=head))
                if not entries:
                    raise UnknownSessionError(self.id)
                self._publish(entries)

    def _publish(self, entries: list[Entry]) -> None:
        head = self.state.head
        if entries[0].seq <= head:  # this process both wrote and read them
            later = (entry for entry in entries if entry.last_seq > head)
            entries = [e.after(head) if isinstance(e, Run) else e for e in later]
        if not entries:
            return
        for entry in entries:
            self.state.apply(entry)
            if entry.kind == Fact.DROPPED or (
                entry.kind == "state_update" and not self.state.in_turn
            ):
                self.origins.pop(entry.message_id or "", None)
        shared: SharedFrames = {}
        for attachment in list(self.attachments):
            attachment.offer(entries, shared)
        self.changed.notify()
        if not self.state.busy:
            self.host.release(self)

    def _vanish(self) -> None:
        self.purged = True
        if self.runner:
            self.runner.journal.fail(ConflictError(f"Session {self.id} was purged"))
        for attachment in list(self.attachments):
            attachment.detach()
        self.changed.notify()
