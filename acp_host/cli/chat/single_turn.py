"""One prompt and its outcome, for `acp-host run`. Nobody is there to be asked."""

import asyncio
import signal
from contextlib import suppress
from typing import Final

import click

from acp_host._version import __version__
from acp_host.cli import describe
from acp_host.cli.chat import opening
from acp_host.cli.chat.link import Link
from acp_host.cli.chat.plan import Plan
from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.events import Event, member, text_block
from acp_host.conversation.fold import fold
from acp_host.protocol import errors, from_v1, jsonrpc, requests
from acp_host.protocol.errors import RpcError
from acp_host.protocol.held_back import QUEUE_META
from acp_host.render.wording import visible
from acp_host.tasks import Signal, first_of

_INFO: Final = {"name": "acp-host run", "version": __version__}
# With forms on offer, it learns of one that it cannot fill in.
_OFFERS: Final[Json] = {"elicitation": {"form": {}, "url": {}}, "_meta": {QUEUE_META: True}}
_INITIALIZE: Final[Json] = {
    "info": _INFO,
    "capabilities": _OFFERS,
    "clientInfo": _INFO,
    "clientCapabilities": _OFFERS | {"session": {"notices": {}}},
}
_CANCELLING: Final = 10.0  # seconds for a cancelled turn to end


class SingleTurn:
    _link: Link

    def __init__(self, plan: Plan, text: str) -> None:
        self._plan = plan
        self._text = text
        self._changed = Signal()
        self._version = 0
        self._session_id: str | None = None
        self._request_id: int | None = None
        self._is_ours = False  # whether the turn that is running is
        self._updates: list[Json] = []
        self._ending: Json | None = None
        self._unanswered: list[str] = []
        self._cut_short: str | None = None
        self._early_errors: list[str] = []

    async def run(self, timeout: float | None) -> Json:
        """Raises a ClickException if the prompt could not even be sent."""
        link = self._link = await Link.spawn(self._plan.command, self._plan.directory)
        loop, said = asyncio.get_running_loop(), asyncio.create_task(link.relay_errors(self._say))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(
                number, lambda *_: loop.call_soon_threadsafe(self._give_up, "Interrupted")
            )
        if timeout is not None:
            loop.call_later(timeout, self._give_up, f"Timed out after {timeout:g} s")
        failure = "The host has stopped"
        try:
            listening = link.listen(self._receive, self._changed.notify)
            await first_of(self._converse(), self._cancel_when_due(), listening)
        except RpcError as error:
            failure = error.message
        finally:
            status = await link.close()
            await asyncio.wait([said], timeout=1)
        if self._early_errors and not self._version:
            raise opening.start_failure("".join(self._early_errors), status)
        if self._request_id is None:
            raise click.ClickException(visible(self._cut_short or failure))
        return self._outcome(
            self._ending
            or ({} if self._cut_short else _failed(RpcError(errors.INTERNAL_ERROR, failure)))
        )

    async def _converse(self) -> None:
        link, plan = self._link, self._plan
        greeting = _INITIALIZE | {"protocolVersion": plan.max_protocol}
        self._version = (await link.request("initialize", greeting))["protocolVersion"]
        self._say("".join(self._early_errors))
        row = await opening.find_session(link, plan)
        params = {name: row[name] for name in ("cwd", "sessionId") if name in row}
        method = "session/resume" if "sessionId" in row else "session/new"
        named = (await link.request(method, params | {"mcpServers": []}) | params)["sessionId"]
        self._session_id = named
        await link.request("session/status", {"sessionId": named})  # open questions come first
        prompt = {"sessionId": named, "prompt": [text_block(self._text)]}
        self._is_ours = self._version == 1
        queued = {"delivery": "queue"} if self._version > 1 else {}
        self._request_id = link.start("session/prompt", prompt | queued, self._on_response)
        await self._changed.until(lambda: self._ending)

    def _give_up(self, why: str) -> None:
        self._cut_short = self._cut_short or why
        self._changed.notify()

    async def _cancel_when_due(self) -> None:
        """Another client's turn goes on."""
        await self._changed.until(lambda: self._cut_short)
        if self._request_id is None:
            return
        link, session = self._link, {"sessionId": self._session_id}
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCELLING):
                link.send(
                    jsonrpc.notification_frame("$/cancel_request", {"requestId": self._request_id})
                )
                await link.request("session/status", session)
                if not self._ending:  # so it had already begun
                    link.send(jsonrpc.notification_frame("session/cancel", session))
                    await asyncio.Future()
        if not self._ending:
            self._cut_short = (
                f"{self._cut_short}. No host confirmed the cancel, so the turn may go on"
            )

    def _on_response(self, response: jsonrpc.Response) -> None:
        if error := response.error:
            self._ending = (
                {"stopReason": "cancelled"} if error.code == errors.CANCELLED else _failed(error)
            )
        elif self._version == 1:
            self._ending = response.result
        else:
            self._is_ours = True
        self._changed.notify()

    def _receive(self, message: jsonrpc.Message) -> None:
        is_ours = self._is_ours and not self._ending
        match message:
            case jsonrpc.Notification(requests.QUEUE, {"prompts": held}) if self._version == 1:
                # v1 says no more than this about when a prompt's turn begins.
                is_held = any(each["own"] and self._text.startswith(each["text"]) for each in held)
                self._is_ours = self._request_id is not None and not is_held
                self._updates = self._updates if self._is_ours else []
            case jsonrpc.Notification("session/update", {"sessionId": source, "update": update}):
                if is_ours and source == self._session_id:
                    self._on_update(from_v1.upgrade(update, []))
            case jsonrpc.Request(request_id, asks.PERMISSION | asks.ELICITATION as method, params):
                if is_ours:
                    about = params.get("toolCall", {}).get("title") or asks.title_of(params)
                    self._unanswered.append(about or "a tool call")
                    result = asks.refusal(method, params) | {"_meta": {asks.UNATTENDED_META: True}}
                    self._link.send(jsonrpc.result_frame(request_id, result))
            case jsonrpc.Request(request_id, method):
                self._link.send(jsonrpc.error_frame(request_id, errors.method_not_found(method)))

    def _on_update(self, update: Json) -> None:
        kind = update["sessionUpdate"]
        if kind == "state_update" and update.get("state") == "idle":
            self._ending = update
        elif kind == "notice":
            self._say(f"{update.get('title')}\n")
        elif kind.startswith(("agent_message", "tool_call")):
            self._updates.append(update)

    def _say(self, text: str) -> None:
        if self._version:
            click.echo(visible(text), err=True, nl=False)
        else:
            self._early_errors.append(text)

    def _outcome(self, ending: Json) -> Json:
        entities = fold(
            Event(seq, 0, None, None, None, u, b"") for seq, u in enumerate(self._updates, 1)
        )
        messages = [each for each in entities if each.type == "agent_message" and each.text]
        self._say("".join(each.text.rstrip() + "\n" for each in messages if each.is_notice))
        texts = [each.text for each in messages if not each.is_notice]
        reason, error = ending.get("stopReason"), member(ending, "error", "message")
        problems = [f"Denied, as nobody was there to answer: {each}" for each in self._unanswered]
        if reason != "end_turn":
            problems.append(self._cut_short or describe.stop(reason, error)[0])
        calls = (each for each in entities if each.type == "tool_call")
        return {
            "session_id": self._session_id,
            "answer": "\n\n".join([*(text.rstrip("\n") for text in texts[:-1]), *texts[-1:]]),
            "stop_reason": reason,
            "error": error,
            "tool_calls": [
                {"id": c.id, "title": c.update.get("title"), "status": c.status} for c in calls
            ],
            "unanswered": self._unanswered,
            "usage": ending.get("usage"),
            "problems": problems,
        }


def _failed(error: RpcError) -> Json:
    return {"stopReason": "error", "error": error.as_json()}
