"""What a backend can say and ask, in a turn or between turns."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, Final, NoReturn

from acp_host.codec import Json
from acp_host.conversation import asks, forms, rewinds
from acp_host.conversation.events import (
    FINAL_STATUSES,
    chunk_text,
    host_message,
    objects,
    text_block,
)
from acp_host.conversation.fold import REFUSALS, Entity, checked_id, is_id
from acp_host.host.api.owner import Owner
from acp_host.host.api.validation import check_permission_options, must_await
from acp_host.protocol import from_v1
from acp_host.store import history, notes
from acp_host.store.journal import checked, new_id

ALLOW_OR_REJECT: Final = (
    {"optionId": "allow", "name": "Allow", "kind": "allow_once"},
    {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
)


class EndedError(RuntimeError):
    """The turn or session that this output was meant for is over."""


class ToolCall:
    """A tool call in progress. See `Turn.tool_call`."""

    def __init__(self, output: Output, call_id: str) -> None:
        self.id = call_id
        self._output = output

    def is_open_in(self, output: Output) -> bool:
        """For the host: a task that its block started may outlive it."""
        status = output._journal.statuses.get(("", "tool_call", self.id))
        return output is self._output and status not in FINAL_STATUSES

    async def update(self, text: str | None = None, **fields: Any) -> None:
        """Show `text` as the call's output, or set fields: `status`, `raw_output`, `content`..."""
        update = {"sessionUpdate": "tool_call_update", "toolCallId": self.id}
        if text is not None:
            fields["content"] = [{"type": "content", "content": text_block(text)}]
        names = {"raw_input": "rawInput", "raw_output": "rawOutput"}
        await self._output.emit(update | {names.get(k, k): v for k, v in fields.items()})


_enclosing: Final[ContextVar[ToolCall | None]] = ContextVar("tool_call", default=None)


class Output:
    """What a turn and a session have in common. Each update is on disk before it is sent."""

    _outlives_turn = False  # whether its questions stay open when a turn ends

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._journal = owner.journal
        self._ended = False
        self._unapproved: set[str] = set()  # the calls whose last question was not allowed

    @property
    def cwd(self) -> str:
        return self._journal.state.cwd

    @property
    def config(self) -> dict[str, Any]:
        """The current value of each config option."""
        return self._journal.state.config

    async def say(self, text: str) -> None:
        """Append to the agent's current message."""
        if self._ended or not isinstance(text, str):
            await self._refuse(text)
        if self._journal.add_text("agent_message_chunk", text):
            await self._journal.pace()

    async def think(self, text: str) -> None:
        """Append to the agent's current thought."""
        if self._ended or not isinstance(text, str):
            await self._refuse(text)
        if self._journal.add_text("agent_thought_chunk", text):
            await self._journal.pace()

    def end_message(self) -> None:
        """Make the next `say` or `think` begin a new message. A tool call does that too."""
        if not self._ended:
            self._journal.end_message()

    async def emit(self, update: Any, *, child: str = "") -> None:
        """Send any session update: a dictionary or an SDK model, in either version's shape.

        `child` names the subagent session that it belongs to.
        """
        if self._ended:
            await self._refuse()
        journal = self._journal
        plain = type(update) is dict and not child and type(update.get("sessionUpdate")) is str
        if plain and (text := chunk_text(update)) is not None:
            pause = journal.add_text(update["sessionUpdate"], text, update.get("messageId"))
        else:
            child = child and checked_id(child, "subagent's session ID")
            update = from_v1.as_json(update)
            announced = update.get("sessionUpdate") == "tool_call"
            update = self._admit(checked(update, journal.state.config_options), child, announced)
            pause = update is not None and journal.add(update, child=child)
        if pause:
            await journal.pace()

    async def tell(self, text: str) -> None:
        """Tell the user something about the session. It is replayed, but not in `history`."""
        await self._check()
        self._journal.add(host_message(text))

    async def plan(self, entries: Iterable[str | Json]) -> None:
        """Replace the plan. An entry is a step's text, or has `content`, `status`, `priority`."""
        steps = ({"content": entry} if isinstance(entry, str) else entry for entry in entries)
        full = [{"priority": "medium", "status": "pending", **step} for step in steps]
        await self.emit({"sessionUpdate": "plan", "entries": full})

    @asynccontextmanager
    async def tool_call(
        self, title: str, *, kind: str = "other", status: str = "in_progress", **fields: Any
    ) -> AsyncIterator[ToolCall]:
        """Report a tool call. The block starts once that is on disk; its end completes the call.

        It fails instead if the block raises, or asked about it and was not allowed.
        """
        call = ToolCall(self, new_id("call"))
        await call.update(title=title, kind=kind, status=status, **fields)
        await self.flush()
        outcome, outer = "failed", _enclosing.get()
        _enclosing.set(call)
        try:
            yield call
            outcome = "failed" if call.id in self._unapproved else "completed"
        except asyncio.CancelledError:
            outcome = ""  # the end of the turn says why
            raise
        finally:
            _enclosing.set(outer)
            self._unapproved.discard(call.id)
            if outcome and not self._ended and not self._journal.failure:
                ending = self._journal.statuses.endings([("", "tool_call", call.id)], outcome)
                self._journal.add_all(ending)

    @must_await
    async def approve(
        self,
        title: str,
        *,
        description: str | None = None,
        tool_call: ToolCall | Json | str | None = None,
    ) -> bool:
        """Ask the attached clients for a yes or no. No answer is no."""
        choice = await self.request_permission(
            title, ALLOW_OR_REJECT, description=description, tool_call=tool_call
        )
        return choice == "allow"

    @must_await
    async def request_permission(
        self,
        title: str,
        options: Sequence[Json],
        *,
        description: str | None = None,
        tool_call: ToolCall | Json | str | None = None,
    ) -> str | None:
        """Offer options (`optionId`, `name`, `kind`), and return the chosen one's ID, if any."""
        params: Json = {"title": title, "options": list(options)}
        check_permission_options(params["options"])
        if description:
            params["description"] = description
        if tool_call is not None:
            named = tool_call.id if isinstance(tool_call, ToolCall) else tool_call
            call = {"toolCallId": named} if isinstance(named, str) else named
            params["subject"] = {"type": "tool_call", "toolCall": from_v1.tool_call(call)}
        elif (during := _enclosing.get()) and during.is_open_in(self):
            params["_meta"] = {asks.DURING_META: during.id}
        option = asks.chosen_option(params, await self.ask(asks.PERMISSION, params))
        return option["optionId"] if option else None

    @must_await
    async def elicit(self, message: str, schema: Json) -> Json | None:
        """Ask the user to fill in a form. None if it is declined, misfilled or cannot be shown."""
        params = {"mode": "form", "message": message, "requestedSchema": forms.flattened(schema)}
        result = await self.ask(asks.ELICITATION, params)
        if result.get("action") != "accept":
            return None
        content: Json = result.get("content") or {}
        if why := forms.misfit(params, content):
            await self.tell(f"The answer does not fit the form, and was not used. {why}")
            return None
        return content

    async def ask(self, method: str, params: Json) -> Json:
        """Put a whole permission request (v2-shaped) or elicitation to every client."""
        await self._check()
        if method not in (asks.PERMISSION, asks.ELICITATION):
            raise ValueError(f"{method} is neither a permission request nor an elicitation")
        session_id = self._owner.session_id
        if not self._owner.is_announced:
            return asks.no_answer(method)  # its only client does not know of the session yet
        child = "" if params.get("sessionId", session_id) == session_id else params["sessionId"]
        if call := asks.subject_tool_call(params):
            # Clients apply the subject as a patch, so the log and the other clients get it too.
            if len(call) > 1:
                await self.emit({**call, "sessionUpdate": "tool_call_update"}, child=child)
            params = params | {
                "subject": params["subject"] | {"toolCall": self._named(call, child)}
            }
        result = await self._owner.ask(method, params, self._outlives_turn)
        if method == asks.PERMISSION and (key := asks.call_asked_about(params)):
            outcome, refused = asks.outcome_of(params, result), self._journal.statuses.refused
            (refused.add if outcome in REFUSALS else refused.discard)(key)
            is_allowed = outcome not in (*REFUSALS, "cancelled")
            (self._unapproved.discard if is_allowed else self._unapproved.add)(key[2])
        return result

    def offers(self, method: str) -> bool:
        """Whether an attached client serves an `fs/*` or `terminal/*` method."""
        return self._owner.offers(method)

    async def request(self, method: str, params: Json | None = None) -> Any:
        """Call `fs/*`, `terminal/*` or a `_`-prefixed method on a client that offers it."""
        await self._check()
        return await self._owner.request(method, params or {})

    async def notify(self, method: str, params: Json) -> None:
        """Send a notification that is no session update to this process's clients. Not logged."""
        await self.flush()
        self._owner.notify(method, params)

    async def flush(self) -> None:
        """Wait until everything so far is on disk."""
        await self._check()
        await self._journal.flush()

    async def remember(self, name: str, value: Any) -> None:
        """Keep a JSON value in the log, for the backend alone. A later value replaces it."""
        await self._check()
        if self._journal.add(notes.fact(name, value)):
            await self._journal.pace()

    async def recall(self, name: str) -> Any:
        """What `remember` last kept under a name, or None."""
        await self.flush()
        cuts = self._journal.state.rewinds
        return await self._owner.read(lambda conn, key: notes.value(conn, key, name, cuts))

    async def remember_more(self, name: str, value: Any) -> None:
        """Add a JSON value to a private list, without writing the rest of that again."""
        await self.remember(f"{name}/{new_id('n')}", value)

    async def recall_all(self, name: str) -> list[Any]:
        """That list, oldest first."""
        await self.flush()
        prefix, cuts = f"{checked_id(name, 'name')}/n_", self._journal.state.rewinds
        found = await self._owner.read(lambda conn, key: notes.values(conn, key, prefix, cuts))
        return [value for value in found if value is not None]

    async def _history(self, until: int, after: int, with_notes: bool) -> list[Entity]:
        await self.flush()
        hidden = ("cursor",) if with_notes else ("cursor", "note")
        found = await self._owner.read(
            lambda conn, session: list(history.transcript(conn, session, until, after))
        )
        found = rewinds.kept(found, self._journal.state.rewinds)
        return [entity for entity in found if entity.type not in hidden and not entity.is_notice]

    def end(self) -> None:
        """For the host: refuse all further output."""
        self._ended = True

    async def _check(self) -> None:
        if self._ended:
            await self._refuse()

    async def _refuse(self, text: object = "") -> NoReturn:
        if not self._ended:
            raise TypeError(f"Text must be a str, not {type(text).__name__}")
        await asyncio.sleep(0)  # a backend that retries for ever must not freeze the host
        raise EndedError(f"This {type(self).__name__.lower()} is over")

    def _admit(self, update: Json, child: str, announced: bool) -> Json | None:
        """Take out of a backend's update whatever is not the backend's to say."""
        match update["sessionUpdate"]:
            case "state_update" if not child:
                if isinstance(update.get("background"), list):
                    self._owner.set_background([*map(self._named, objects(update["background"]))])
                return None
            case "session_info_update" if not child and self._journal.state.titled_by_user:
                update.pop("title", None)
                return update if len(update) > 1 else None
            case "tool_call_update" | "tool_call_content_chunk":
                key = child, "tool_call", update["toolCallId"]
                return self._journal.statuses.admit(key, update, announced)
        return update

    def _named(self, item: Json, child: str = "") -> Json:
        """Something that refers to a tool call, by the ID that the log has for it."""
        if not is_id(given := item.get("toolCallId")):
            return item
        return item | {"toolCallId": self._journal.statuses.logged((child, "tool_call", given))[2]}
