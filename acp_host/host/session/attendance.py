"""What the owner does about work that nobody is watching."""

from collections import Counter
from time import monotonic, time

from acp_host.conversation import facts
from acp_host.host.cluster.node import Node
from acp_host.host.session.shared import SharedSession
from acp_host.store.journal import Journal


class Attendance:
    def __init__(self, node: Node, shared: SharedSession) -> None:
        self._node = node
        self._shared = shared
        self._alone: Counter[bool] = Counter()  # milliseconds, by whether it only waited
        self._looked_at: float | None = None
        self._was_waiting = False

    @property
    def has_clients(self) -> bool:
        shared = self._shared
        return any(each.clients for each in (shared.presence, *shared.others.values()))

    def reset(self) -> None:
        """Someone is there, if only to answer from afar."""
        self._alone.clear()
        self._looked_at = None

    def is_overdue(self) -> bool:
        """Whether it has worked, or waited, too long with no client. Call it often."""
        node, state, now = self._node, self._shared.state, monotonic()
        if self.has_clients or not state.busy:
            self.reset()
            return False
        if self._looked_at is None:
            self._looked_at, self._was_waiting = now, state.only_waits
            return False
        self._alone[self._was_waiting] += round((now - self._looked_at) * 1000)
        self._looked_at, self._was_waiting = now, state.only_waits
        return self._alone[state.only_waits] >= 1000 * (
            node.wait if state.only_waits else node.unattended
        )

    def notify_of_questions(self, journal: Journal) -> None:
        """The log notes each, so that the turn's next owner does not tell of it again."""
        shared, notifier = self._shared, self._node.notifier
        for ask_id, ask in journal.state.asked.items() if notifier.hook else ():
            is_due = time() - ask["at"] / 1000 >= notifier.after and "notified" not in ask
            if is_due and ask_id in shared.state.asked:
                journal.add(facts.notified(askId=ask_id))
                notifier.question(shared.id, shared.key, shared.state.copy(), ask_id)
