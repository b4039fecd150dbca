"""Where a backend waits for the answer to a permission request or an elicitation."""

from collections.abc import Callable, Iterable
from typing import Final

import anyio

from acp_host.codec import MAX_DEPTH, Json, dumps_within, loads
from acp_host.conversation import asks, facts
from acp_host.conversation.commands import Answer
from acp_host.conversation.events import Draft
from acp_host.store.coordination import Presence
from acp_host.store.journal import Journal, new_id
from acp_host.tasks import Signal

_QUIET: Final = 1.0


class Questions:
    def __init__(
        self, journal: Journal, changed: Signal, report_state: Callable[[bool | None], None]
    ) -> None:
        """Whoever else closes a question, or fails the journal, must notify `changed`."""
        self.lasting: set[str] = set()  # those that stay open when a turn ends
        self._journal = journal
        self._changed = changed
        self._report_state = report_state
        self._results: dict[str, Json] = {}

    async def ask(self, method: str, params: Json, outlives_turn: bool) -> Json:
        journal, ask_id = self._journal, new_id("ask")
        params = loads(dumps_within(params, MAX_DEPTH + 10))
        self._write([Draft(facts.asked(askId=ask_id, method=method, params=params))], True)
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

    def answer(self, command: Answer, actor: str) -> None:
        if answered := asks.answering(self._journal.state, command, actor):
            self._write(answered)
            self._results[command.ask_id] = command.result

    def dismiss_passed(self, audiences: Iterable[Presence]) -> None:
        passed = [audience.passed for audience in audiences if audience.clients]
        self._write(asks.unanswerable(self._journal.state, passed))

    def _write(self, drafts: list[Draft], blocked: bool | None = None) -> None:
        if drafts:
            self._journal.add_all(drafts)
            self._report_state(blocked)
            self._changed.notify()
