"""One session as `chat` sees it over ACP, in either version."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from acp_host._version import __version__
from acp_host.cli import describe
from acp_host.cli.chat import questions
from acp_host.cli.chat.console import Console
from acp_host.cli.chat.link import Link
from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.config import mode_option
from acp_host.conversation.events import objects, text_block
from acp_host.conversation.fold import patch
from acp_host.protocol import errors, from_v1, jsonrpc, meta_terminals, requests
from acp_host.protocol.capabilities import LATEST_VERSION
from acp_host.protocol.errors import RpcError
from acp_host.protocol.held_back import QUEUE_META
from acp_host.tasks import Tasks

_INFO: Final = {"name": "acp-host chat", "version": __version__}
_WITHDRAWN: Final = "Withdrawn: answered elsewhere, or no longer needed"
_OFFERS: Final[Json] = {"elicitation": {"form": {}}, "_meta": {QUEUE_META: True}}
# The host may answer in either version, so both are spoken to at once.
_INITIALIZE: Final[Json] = {
    "info": _INFO,
    "capabilities": _OFFERS,
    "clientInfo": _INFO,
    "clientCapabilities": {
        **_OFFERS,
        "plan": {},
        "session": {"notices": {}, "compaction": {}, "configOptions": {"boolean": {}}},
    },
}


@dataclass(slots=True, eq=False)
class _Prompt:
    text: str
    started: bool = False
    message_id: str | None = None  # v1 never tells


class ChatSession:
    def __init__(self, link: Link, console: Console) -> None:
        self.console = console
        self.id = ""
        self.ready = False
        self.version = LATEST_VERSION
        self.config_options: list[Json] = []
        self.commands: list[Json] = []
        self.pending: list[_Prompt] = []  # our own, until their turns end
        self.queue: list[Json] = []  # every client's held prompts
        self.questions: dict[jsonrpc.RequestId, asyncio.Task[None]] = {}
        self.on_show: jsonrpc.Request | None = None  # the question that the user is being asked
        self.running = False  # v1 never tells
        self.cancelling = False
        self.failed = False  # whether a turn or a command has
        self.fault: Exception | None = None  # what made us leave
        self.leaving = asyncio.Event()
        self.tasks = Tasks()
        self._link = link
        self._renderer = console.renderer
        self._usage: Json = {}
        self._last_prompt_id: str | None = None
        self._one_question = asyncio.Lock()

    @property
    def busy(self) -> bool:
        return self.running or bool(self.pending or self.questions or self.queue)

    def summary(self) -> list[str]:
        """The settings and figures worth keeping in sight."""
        model = next((o for o in self.config_options if o.get("category") == "model"), None)
        facts = [str(o.get("currentValue")) for o in (mode_option(self.config_options), model) if o]
        used, size, cost = map(self._usage.get, ("used", "size", "cost"))
        if isinstance(used, int) and isinstance(size, int) and size:
            facts.append(f"context {used / size:.0%} full")
        if isinstance(cost, dict) and isinstance(cost.get("amount"), int | float):
            facts.append(f"{cost['amount']:.2f} {cost.get('currency')}")
        return facts

    async def initialize(self, highest_version: int) -> None:
        params = _INITIALIZE | {"protocolVersion": highest_version}
        self.version = (await self._link.request("initialize", params))["protocolVersion"]

    async def open(self, cwd: str, session_id: str | None) -> None:
        """Start a session, or reopen one and replay it."""
        params: Json = {"cwd": cwd, "mcpServers": []}
        if session_id is None:
            result = await self._link.request("session/new", params)
        elif self.version == 1:
            result = await self._link.request("session/load", params | {"sessionId": session_id})
        else:
            params |= {"sessionId": session_id, "replayFrom": {"type": "start"}}
            result = await self._link.request("session/resume", params)
        self.id = session_id or result["sessionId"]
        self.commands = objects(result.get("availableCommands")) or self.commands
        self._set_options(result)
        # Commands and open questions follow that response, so this waits for them too.
        await self.request("session/status")
        self.ready = True

    async def request(self, method: str, **params: Any) -> Any:
        return await self._link.request(method, {"sessionId": self.id, **params})

    async def configure(self, config_id: str, value: str | bool) -> None:
        params: Json = {"configId": config_id, "value": value}
        if isinstance(value, bool) or self.version > 1:
            params["type"] = "boolean" if isinstance(value, bool) else "id"
        self._set_options(await self.request("session/set_config_option", **params))

    def prompt(self, text: str, delivery: str = "queue") -> None:
        self.pending.append(prompt := _Prompt(text))
        params = {"sessionId": self.id, "prompt": [text_block(text)]}
        if self.version > 1:
            params["delivery"] = delivery
        self._start_v1_prompt()
        self._link.start("session/prompt", params, partial(self._on_prompt_response, prompt))

    async def steer(self, text: str) -> None:
        if self.version > 1:
            self.prompt(text, "steer")
            return
        meta = {"steering": {"idleBehavior": "promptRequired"}}
        result = await self.request(requests.STEER, prompt=[text_block(text)], _meta=meta)
        if result["outcome"] == "promptRequired":
            self.prompt(text)
        elif self.console.echoes:
            self._renderer.own_prompt(text)

    def cancel(self) -> None:
        self.cancelling = self.busy
        self._link.send(jsonrpc.notification_frame("session/cancel", {"sessionId": self.id}))

    def leave(self) -> None:
        self.leaving.set()

    def settle(self) -> None:
        """Let whatever waits look at the session again."""
        self.cancelling = self.cancelling and self.busy
        self.console.changed.notify()
        self.console.refresh()

    def receive(self, message: jsonrpc.Message) -> None:
        match message:
            case jsonrpc.Notification("session/update", {"sessionId": source, "update": update}):
                self._on_update(update, source if self.id and source != self.id else "")
            case jsonrpc.Notification(requests.QUEUE, {"prompts": prompts}):
                self.queue = prompts
            case jsonrpc.Notification("$/cancel_request", {"requestId": request_id}):
                if asking := self.questions.pop(request_id, None):
                    asking.cancel()
                    if self.on_show and self.on_show.id == request_id:
                        why = "Not answered" if self.cancelling else _WITHDRAWN
                        self._renderer.decision(self.on_show.params, why, "yellow")
                    error = RpcError(errors.CANCELLED, "The question was withdrawn")
                    self._link.send(jsonrpc.error_frame(request_id, error))
            case jsonrpc.Request(request_id, asks.PERMISSION | asks.ELICITATION, dict()):
                self.questions[request_id] = self.tasks.spawn(self._ask_or_leave(message))
            case jsonrpc.Request(request_id, method):
                self._link.send(jsonrpc.error_frame(request_id, errors.method_not_found(method)))

    def _set_options(self, holder: Json) -> None:
        self.config_options = from_v1.config_options(holder.get("configOptions"))

    def _on_update(self, update: Json, child: str) -> None:
        if self.version == 1:
            update = from_v1.upgrade(update, self.config_options)
        match "" if child else update["sessionUpdate"]:
            case "state_update":
                self._on_state(update)
            case "config_option_update":
                self._set_options(update)
            case "available_commands_update":
                self.commands = objects(update.get("availableCommands"))
            case "usage_update":
                patch(self._usage, update)
            case "user_message" | "user_message_chunk":
                message_id, last = update.get("messageId"), self._last_prompt_id
                self._last_prompt_id = message_id
                ours = any(prompt.message_id == message_id for prompt in self.pending)
                if self.id and not ours and message_id != last:
                    self._renderer.note("From another client:", "magenta", joined=True)
                if self.console.echoes or not ours:
                    self._renderer.update(update)
            case _:
                for each in (
                    meta_terminals.with_terminals(update) if self.version == 1 else [update]
                ):
                    self._renderer.update(each, child)

    def _on_state(self, update: Json) -> None:
        self.running = update.get("state") in ("running", "requires_action")
        if update.get("state") == "idle":
            started = [prompt for prompt in self.pending if prompt.started]
            ours = started[0] if started else None
            self.pending = [prompt for prompt in self.pending if prompt not in started[1:]]
            error = RpcError.from_json(update["error"]).message if "error" in update else None
            self._end_turn(ours, update.get("stopReason"), error)

    def _on_prompt_response(self, prompt: _Prompt, response: jsonrpc.Response) -> None:
        if error := response.error:
            if error.code == errors.CANCELLED and not prompt.started:
                self._end_turn(prompt, "cancelled", f"“{prompt.text[:200]}” was not run")
            else:
                self._end_turn(prompt, "error", error.message)
        elif self.version == 1:
            self._end_turn(prompt, response.result.get("stopReason"), None)
        else:
            prompt.started, prompt.message_id = True, response.result["messageId"]

    def _start_v1_prompt(self) -> None:
        """v1 does not send a client its own prompts, so each is shown when it is next to run."""
        if self.version == 1 and self.pending and not (prompt := self.pending[0]).started:
            prompt.started = True
            if self.console.echoes:
                self._renderer.own_prompt(prompt.text)

    def _end_turn(self, ours: _Prompt | None, reason: str | None, error: str | None) -> None:
        self.console.page.end_line()
        if reason not in (None, "end_turn"):
            self.failed |= ours is not None
            self.console.say(*describe.stop(reason, error))
        if ours in self.pending:
            self.pending.remove(ours)
            self._start_v1_prompt()

    async def _ask_or_leave(self, request: jsonrpc.Request) -> None:
        try:
            await self._ask(request)
        except Exception as error:  # such as a closed pipe; the turn would wait for ever
            self.fault = error
            self.leave()

    async def _ask(self, request: jsonrpc.Request) -> None:
        params, console = request.params, self.console
        is_permission = request.method == asks.PERMISSION
        if is_permission and self.version == 1:
            params = from_v1.permission(params)
        async with self._one_question:
            self.on_show = jsonrpc.Request(request.id, request.method, params)
            source = params.get("sessionId", self.id)
            self._renderer.question(params, source if self.id and source != self.id else "")
            try:
                put = questions.permission if is_permission else questions.form
                result = await put(console, params)
            except questions.DismissedError:
                # Input that has run out must not dismiss what was asked in someone else's turn.
                await console.changed.until(lambda: self.pending or not console.exhausted)
                self._renderer.decision(params, "Not answered", "yellow")
                result = asks.no_answer(request.method)
            finally:
                self.on_show = None
                console.end_question()
        del self.questions[request.id]
        self._link.send(jsonrpc.result_frame(request.id, result))
        self.settle()
