"""Where a backend waits for the answer to a permission request or an elicitation."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Final

import anyio

from acp_host.codec import MAX_DEPTH, Json, dumps_within, loads
from acp_host.conversation import asks, facts
from acp_host.conversation.commands import Answer
from acp_host.conversation.events import Draft, host_notice
from acp_host.host.policy.policy import Decision, without_always
from acp_host.store.coordination import Presence
from acp_host.store.journal import Journal, new_id
from acp_host.tasks import Signal

_QUIET: Final = 1.0


class Questions:
    def __init__(
        self,
        journal: Journal,
        changed: Signal,
        report_state: Callable[[bool | None], None],
        decide: Callable[[Json], Awaitable[Decision | None]] | None,
    ) -> None:
        """Whoever else closes a question, or fails the journal, must notify `changed`."""
        self.lasting: set[str] = set()  # those that stay open when a turn ends
        self.inherited: dict[str, Json] = {}  # from a resumed turn's last host, until asked again
        self.cancellations = 0
        self._journal = journal
        self._changed = changed
        self._report_state = report_state
        self._decide = decide
        self._results: dict[str, Json] = {}

    async def ask(self, method: str, params: Json, outlives_turn: bool) -> Json:
        journal, decision = self._journal, None
        params = loads(dumps_within(params, MAX_DEPTH + 10))
        if self._decide and method == asks.PERMISSION:
            earlier, params = self.cancellations, without_always(params)
            decision = await self._decide(params)
            if self.cancellations != earlier:
                return asks.no_answer(method)
        ask_id = self._open(method, params)
        if decision:  # in the same commit, so no client is asked
            self.answer(Answer(ask_id, decision.result), decision.actor)
            if asks.outcome_of(params, decision.result) != "allow_once":
                journal.add(
                    host_notice(f"Denied by {decision.actor}: {asks.title_of(params):.200}")
                )
        elif ask_id in journal.state.asked:
            self._report_state(True)
            self._changed.notify()
        if outlives_turn:
            self.lasting.add(ask_id)
        try:
            await self._wait(ask_id)
        finally:
            result = self._results.pop(ask_id, None)
            self.lasting.discard(ask_id)
            if not journal.failure:
                self._write(asks.dismissals(journal.state, [ask_id], None))
        # Nothing acts on a permission before the log says who gave it.
        await journal.flush()
        return result or asks.no_answer(method)

    def _open(self, method: str, params: Json) -> str:
        for ask_id, ask in self.inherited.items():
            if (ask["method"], ask["params"]) == (method, params):
                del self.inherited[ask_id]
                return ask_id
        self._journal.add(
            facts.asked(askId=(ask_id := new_id("ask")), method=method, params=params)
        )
        return ask_id

    async def _wait(self, ask_id: str) -> None:
        """Text that flows meanwhile sets the turn running. Once that stops, it is blocked again."""
        journal, turn = self._journal, self._journal.state.turns

        def is_over() -> object:
            return ask_id not in journal.state.asked or journal.failure

        while not is_over():
            head = journal.state.head
            with anyio.move_on_after(_QUIET) as waited:
                await self._changed.until(is_over)
            is_quiet = (journal.state.head, journal.state.turns) == (head, turn)
            if waited.cancelled_caught and is_quiet and not is_over():
                self._report_state(True)

    def answer(self, command: Answer, actor: str) -> bool:
        """Returns whether it was the first."""
        if answered := asks.answering(self._journal.state, command, actor):
            self._write(answered)
            self._results[command.ask_id] = command.result
        return bool(answered)

    def dismiss_passed(self, audiences: Iterable[Presence]) -> None:
        passed = [audience.passed for audience in audiences if audience.clients]
        self._write(asks.unanswerable(self._journal.state, passed))

    def _write(self, drafts: list[Draft]) -> None:
        if drafts:
            self._journal.add_all(drafts)
            self._report_state(None)
            self._changed.notify()
