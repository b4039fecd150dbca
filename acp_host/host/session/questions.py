"""Permission requests and elicitations, on the owner's side. No answer never approves."""

from collections.abc import Callable, Iterable

from acp_host.codec import MAX_DEPTH, Json, dumps_within, loads
from acp_host.conversation import asks, facts
from acp_host.store.coordination import Presence
from acp_host.store.journal import Journal, new_id
from acp_host.tasks import Signal


class Questions:
    def __init__(self, journal: Journal, report_state: Callable[[], None]) -> None:
        self._report_state = report_state
        self._journal = journal
        self._answers: dict[str, Json | None] = {}
        self._lasting: set[str] = set()
        self._answered = Signal()

    async def ask(self, method: str, params: Json, outlives_turn: bool) -> Json:
        ask_id = new_id("ask")
        params = loads(dumps_within(params, MAX_DEPTH + 10))
        self._journal.add(facts.asked(askId=ask_id, method=method, params=params))
        self._report_state()
        self._answers[ask_id] = None
        if outlives_turn:
            self._lasting.add(ask_id)
        try:
            await self._answered.until(lambda: self._answers[ask_id] or self._journal.failure)
        finally:
            if not self._journal.failure:
                self.answer(ask_id, asks.no_answer(method), None)
            result = self._answers.pop(ask_id)
            self._lasting.discard(ask_id)
        # Nothing acts on a permission before the log says who gave it.
        await self._journal.flush()
        return result or asks.no_answer(method)

    def answer(self, ask_id: str, result: Json, actor: str | None, report: bool = True) -> None:
        """The first answer wins."""
        if ask_id in self._journal.state.asked:
            self._journal.add(facts.answered(askId=ask_id, result=result), actor)
            if ask_id in self._answers:
                self._answers[ask_id] = result
            self._answered.notify()
            if report:
                self._report_state()

    def dismiss_all(self, actor: str | None) -> None:
        for ask_id, ask in self._journal.state.asked.items():
            self.answer(ask_id, asks.no_answer(ask["method"]), actor, report=False)

    def end_turn(self) -> None:
        for ask_id, ask in self._journal.state.asked.items():
            if ask_id not in self._lasting:
                self.answer(ask_id, asks.no_answer(ask["method"]), None, report=False)

    def dismiss_passed(self, audiences: Iterable[Presence]) -> None:
        """Give up on whatever every client has dismissed or cannot answer."""
        passed = [audience.passed for audience in audiences if audience.clients]
        for ask_id, ask in self._journal.state.asked.items():
            if passed and all(ask_id in ids for ids in passed):
                self.answer(ask_id, asks.no_answer(ask["method"]), None)

    def abort(self) -> None:
        self._answered.notify()
