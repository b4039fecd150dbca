"""What a backend is given for as long as it has a session open."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from acp_host.codec import Json
from acp_host.conversation.fold import Entity
from acp_host.host.backend import Reply
from acp_host.host.output import Output
from acp_host.host.peer import Peer
from acp_host.protocol.capabilities import Client
from acp_host.store import history

if TYPE_CHECKING:
    from acp_host.host.attachment import Attachment
    from acp_host.host.runner import Runner

# Why a backend opens a session. A "cut" is a fork that leaves out some of its source's turns.
Purpose = Literal["new", "adopt", "catch_up", "fork", "cut", "prompt", "other"]


class Session(Output):
    """A session that a backend has open. It can speak between turns too."""

    _outlives_turn = True

    def __init__(self, runner: "Runner", origin: "Attachment | None", purpose: Purpose) -> None:
        super().__init__(runner)
        state = runner.state
        self.is_new = purpose == "new"  # opened for `session/new`, not for later work
        self.resource: Any = None  # what `Backend.open` yielded
        self.additional_directories: list[str] = state.settings.get("additionalDirectories") or []
        self.system_prompt: Json | None = state.settings.get("systemPrompt")
        self.forked_from = state.forked_from
        self._opened_in = state.cwd
        # From the client for which it was opened.
        self.mcp_servers: list[Json] = origin.mcp_servers if origin else []
        self.env: Mapping[str, str] = origin.peer.caller.env if origin else os.environ
        self.client: Client = origin.peer.client if origin else Client()
        self.meta: Json | None = origin.extra.get("_meta") if origin else None
        self.peer: Peer | None = origin.peer if origin else None
        self.result_meta: Json | None = None  # set it in `open`, for the `session/new` response

    @property
    def id(self) -> str:
        return self._runner.live.id

    @property
    def commands(self) -> list[Json]:
        return self._journal.state.commands

    @property
    def config_options(self) -> list[Json]:
        return self._journal.state.config_options

    @property
    def turns(self) -> int:
        """How many turns have begun."""
        return self._journal.state.turns

    async def history(self, *, after: int = 0, notes: bool = False) -> list[Entity]:
        """The conversation so far, or the part that began after a sequence number."""
        return await self._history(self._journal.state.head, after, notes)

    async def taken_ids(self) -> set[str]:
        """The IDs of everything in the log. An update with one of them changes what has it."""
        await self.flush()
        live = self._runner.live
        return await live.host.store.reading(lambda conn: history.ids(conn, live.key))

    def end_background(self) -> None:
        """Report that all the work listed as `background` has stopped."""
        if not self._ended and not self._journal.failure:
            self._runner.end_background()

    def start_turn(self, work: Reply) -> None:
        """Run a turn that no prompt asked for, as soon as no other is running."""
        if not self._ended:
            self._runner.enqueue_unprompted(work)

    def result(self) -> Json:
        """For the host: what the backend adds to the response that announces the session."""
        return {"_meta": self.result_meta} if self.result_meta else {}

    def outdated(self, origin: "Attachment | None") -> bool:
        """For the host: whether a client has since asked for other directories, prompt or tools."""
        settings = self._journal.state.settings
        return not self._runner.background and (
            self._opened_in != self.cwd
            or self.additional_directories != (settings.get("additionalDirectories") or [])
            or self.system_prompt != settings.get("systemPrompt")
            or bool(origin and origin.mcp_servers and origin.mcp_servers != self.mcp_servers)
        )
