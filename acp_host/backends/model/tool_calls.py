"""A turn's tool calls: reporting them, and asking before they run."""

import asyncio
from collections.abc import Collection
from typing import Any, Final

from pydantic_ai.messages import BaseToolCallPart, BaseToolReturnPart
from pydantic_ai.tools import ToolDefinition

from acp_host.backends.model.content import identifier, to_block
from acp_host.backends.model.workspace.tools import Plan, Workspace
from acp_host.toolkit import Entity, Json, Redactor, ToolCall, Turn, new_id, omit

REJECTED: Final = "The user or the host's policy did not allow this call, so it was not run."
_ALLOWED_NOTE: Final = "model/allowed/"
_COMMAND_ARGUMENTS: Final = frozenset({"command", "commands", "cmd", "argv", "script", "code"})


def _options(is_command: bool) -> list[Json]:
    always = "Always allow this command" if is_command else "Always allow in this session"
    return [
        {"optionId": "allow", "name": "Allow once", "kind": "allow_once"},
        {"optionId": "always", "name": always, "kind": "allow_always"},
        {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
    ]


def _command(arguments: Json) -> Json | None:
    """All that an "always" covers, for a tool that runs whatever it is given."""
    is_command = arguments.keys() & _COMMAND_ARGUMENTS
    return omit(arguments, "timeout", "description") if is_command else None


class ToolCalls:
    def __init__(self, turn: Turn, trusted: Collection[str], secrets: Redactor) -> None:
        self._turn = turn
        self._trusted = trusted
        self._secrets = secrets
        # Each open call and its title, by the provider's ID.
        self._calls: dict[str, tuple[ToolCall, str]] = {}
        self._plans: dict[str, Plan] = {}
        self._approved: set[str] = set()
        self._refused: set[str] = set()  # before the turn was resumed
        self._asking = asyncio.Lock()  # one at a time, so that "always" covers those that wait

    async def announce(
        self, part: BaseToolCallPart[Any], tool: ToolDefinition | None, call_id: str | None = None
    ) -> None:
        display = {"title": part.tool_name, "kind": "other"}
        display |= (tool and tool.metadata and tool.metadata.get("acp")) or {}
        call = ToolCall(self._turn, call_id or new_id("call"))
        self._calls[part.tool_call_id] = call, display["title"]
        arguments = self._secrets.clean(part.args_as_dict())
        await call.update(**display, name=part.tool_name, status="pending", raw_input=arguments)

    def inherit(self, provider_id: str, call: Entity) -> None:
        """Take up a call that another host announced, with any answer that it got."""
        self._calls[provider_id] = ToolCall(self._turn, call.id), call.update["title"]
        if call.permission in ("allow_once", "allow_always"):
            self._approved.add(call.id)
        elif call.permission in ("reject_once", "reject_always"):
            self._refused.add(call.id)

    async def plan(self, part: BaseToolCallPart[Any], workspace: Workspace) -> None:
        """Show what one of our own tools is about to do."""
        call, _ = self._calls[part.tool_call_id]
        plan = await workspace.plan(part.tool_name, part.args_as_dict(), call)
        workspace.plans[part.tool_call_id] = self._plans[part.tool_call_id] = plan
        self._calls[part.tool_call_id] = call, (title := self._secrets.clean(plan.title))
        places = [{"path": plan.path}] if plan.path else []
        await call.update(title=title, locations=places, content=self._secrets.clean(plan.content))

    async def allows(self, part: BaseToolCallPart[Any], *, required: bool = False) -> bool:
        """Ask, unless that is settled. A tool that itself requires approval ignores the mode."""
        if part.tool_call_id not in self._calls:  # a call that a tool or a hook made
            await self.announce(part, None)
        call, title = self._calls[part.tool_call_id]
        turn, note = self._turn, _ALLOWED_NOTE + identifier(part.tool_name)
        if call.id in self._refused:
            return False
        if (plan := self._plans.get(part.tool_call_id)) and not plan.asks:
            return True
        command = _command(self._secrets.clean(part.args_as_dict()))
        async with self._asking:
            waived = turn.config.get("mode") == "auto" or part.tool_name in self._trusted
            if (waived and not required) or call.id in self._approved:
                return True
            granted = await turn.recall(note)  # True, or the commands that are allowed
            commands = granted if isinstance(granted, list) else []
            if command in commands if command else granted is True:
                return True
            choice = await turn.request_permission(title, _options(bool(command)), tool_call=call)
            if choice == "always":
                await turn.remember(note, [*commands, command] if command else True)
        if choice in ("allow", "always"):
            self._approved.add(call.id)
        return call.id in self._approved

    async def start(self, part: BaseToolCallPart[Any]) -> None:
        await self._calls[part.tool_call_id][0].update(status="in_progress")
        await self._turn.flush()  # a tool runs only once the log shows that it may have

    async def finish(self, result: BaseToolReturnPart[Any, Any], extra: Any = None) -> None:
        if result.tool_call_id not in self._calls:
            return
        call, _ = self._calls.pop(result.tool_call_id)
        text = result.model_response_str(wrap_if_error=False)
        items = [text, *result.files, *([extra] if isinstance(extra, str) else extra or ())]
        cleaned = (self._secrets.clean(item) if isinstance(item, str) else item for item in items)
        is_data = not isinstance(result.content, str) and not result.files
        raw = (is_data and result.structured_content()) or text
        shown = [{"type": "content", "content": to_block(item)} for item in cleaned if item]
        if (plan := self._plans.pop(result.tool_call_id, None)) and plan.content:
            is_said = result.outcome == "success" or plan.content[0]["type"] == "terminal"
            shown = self._secrets.clean(plan.content) + ([] if is_said else shown)
        await call.update(
            status="completed" if result.outcome == "success" else "failed",
            content=shown,
            raw_output=self._secrets.clean(raw),
        )
