"""What a backend is given for each prompt."""

from typing import TYPE_CHECKING

from acp_host.codec import Json, dumps_within, loads
from acp_host.conversation.events import text_of
from acp_host.conversation.fold import Entity
from acp_host.host.output import Output
from acp_host.host.peer import Peer
from acp_host.host.session import Session

if TYPE_CHECKING:
    from acp_host.host.runner import Runner


class Turn(Output):
    """One prompt and its answer. Cancelling the turn cancels the task that runs `reply`."""

    session: Session
    message_id: str  # the prompt's
    number: int  # from 1

    def __init__(
        self, runner: "Runner", blocks: list[Json], actor: str | None, extra: Json
    ) -> None:
        super().__init__(runner)
        self.actor = actor
        self.extra = extra  # the prompt's `_meta`, and fields that the host does not know
        self.meta: Json | None = extra.get("_meta")
        self.usage: Json | None = None  # set it to report `inputTokens`, `outputTokens`...
        self.result_meta: Json | None = None
        self.result_extra: Json = {}
        self._blocks = blocks
        self._before = runner.state.head

    @property
    def peer(self) -> Peer | None:
        """The client that sent the prompt, if it did so through this process."""
        origin = self._runner.live.origins.get(self.message_id)
        return origin.peer if origin else None

    @property
    def blocks(self) -> list[Json]:
        """The prompt's content blocks."""
        return self._blocks

    @property
    def text(self) -> str:
        """The prompt's text blocks, one to a line."""
        return "\n".join(text_of([block]) for block in self._blocks if block.get("type") == "text")

    async def history(self, *, after: int = 0, notes: bool = False) -> list[Entity]:
        """The conversation before this turn, or the part that began after a sequence number.

        With `notes`, what the backend kept through `remember` is there too, in its place.
        """
        return await self._history(self._before, after, notes)

    def begin(self) -> None:
        """For the host: the turn is in the log."""
        state = self._journal.state
        self.message_id, self.number = state.prompt_id or "", state.turns

    def outcome(self) -> Json:
        """For the host: what the backend adds to the report of the turn's end."""
        given = {"usage": self.usage, "_meta": self.result_meta}
        try:
            given = self.result_extra | {name: value for name, value in given.items() if value}
            outcome: Json = loads(dumps_within(given))
        except ValueError:
            return {}
        return outcome
