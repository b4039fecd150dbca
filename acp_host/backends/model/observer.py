"""The hooks through which an agent's run reaches the turn."""

from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Any, Final

from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelAPIError, ModelConnectionError, ToolFailed
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults, ToolDefinition, ToolDenied
from pydantic_ai.usage import RunUsage

from acp_host.backends.model import compaction, context
from acp_host.backends.model.content import to_block
from acp_host.backends.model.resources import Choice
from acp_host.backends.model.tool_calls import REJECTED, ToolCalls
from acp_host.toolkit import DERIVED_META, Json, Redactor, Turn, member, new_id, text_block

ASSUMED_WINDOW: Final = 32_000
_CHUNKS: Final = {"text": "agent_message_chunk", "thinking": "agent_thought_chunk"}
_COUNTS: Final = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "thoughtTokens": "output_reasoning_tokens",
    "cachedReadTokens": "cache_read_tokens",
    "cachedWriteTokens": "cache_write_tokens",
}
_STOP_REASONS: Final = {"length": "max_tokens", "content_filter": "refusal"}


class StoppedError(Exception):
    """The model stopped early, for this stop reason."""


class NearlyFullError(Exception):
    """The context must be compacted before the next request."""


class SteeredError(Exception):
    """The log has a new message of the user's, which the next request must have."""


class Observer(AbstractCapability[Any]):
    def __init__(self, turn: Turn, calls: ToolCalls, secrets: Redactor, choice: Choice) -> None:
        self.model: Model | None = None  # of the latest request
        self.just_compacted = False
        self.output_by_tool = False  # whether the latest response called an output tool
        self._turn = turn
        self._calls = calls
        self._secrets = secrets
        self._window = choice.window
        self._server_cuts = choice.server_cuts
        self._cost = 0.0  # not yet reported
        self._usage = RunUsage()
        # The response under way: each message's kind and chunks, and each part's message.
        self._streamed: dict[str, tuple[str, list[str]]] = {}
        self._message_ids: dict[int, str] = {}

    @property
    def window(self) -> int:
        return self._window or (self.model and self.model.context_window) or ASSUMED_WINDOW

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        await self._turn.checkpoint()
        if await self._turn.steers():
            raise SteeredError
        self.model, messages = request_context.model, request_context.messages
        for model in getattr(self.model, "models", [self.model]):  # fallbacks too
            client = getattr(model.provider, "client", None)
            for name in ("api_key", "auth_token"):
                self._secrets.add_key(getattr(client, name, None))
        if not self.just_compacted and (
            compaction.tokens_in(messages) > self.window * compaction.NEARLY_FULL
            # Where instructions, tools or the prompt take up the room, a summary frees none.
            and compaction.estimate(messages) - self._prompt_tokens(ctx) > self.window // 4
        ):
            raise NearlyFullError
        if self._server_cuts and compaction.whole_request(request_context) > self.window:
            why = f"The request exceeds the server's context of {self.window:,} tokens, so Ollama "
            raise ModelAPIError(
                self.model.model_name, f"{why}would cut it. Raise OLLAMA_CONTEXT_LENGTH"
            )
        return request_context

    @staticmethod
    def _prompt_tokens(ctx: RunContext[Any]) -> int:
        return compaction.estimate([ai.ModelRequest([ai.UserPromptPart(ctx.prompt or "")])])

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._streamed, self._message_ids = {}, {}
        return request_context

    async def relay(self, ctx: RunContext[Any], events: AsyncIterable[ai.AgentStreamEvent]) -> None:
        async for event in events:
            match event:
                case ai.PartDeltaEvent(delta=ai.TextPartDelta() | ai.ThinkingPartDelta() as delta):
                    await self._chunk(event.index, delta.part_delta_kind, delta.content_delta)
                case ai.PartStartEvent(part=ai.TextPart() | ai.ThinkingPart() as part):
                    self._message_ids.pop(event.index, None)
                    await self._chunk(event.index, part.part_kind, part.content)
                case ai.PartStartEvent(part=ai.FilePart(content=file)):
                    chunk = {"sessionUpdate": _CHUNKS["text"], "messageId": new_id("msg")}
                    await self._turn.emit(chunk | {"content": to_block(file)})
                case ai.PartEndEvent(part=ai.NativeToolCallPart() as call):
                    await self._calls.announce(call, None)  # the provider runs it
                case ai.PartStartEvent(part=ai.NativeToolReturnPart() as result):
                    await self._calls.finish(result)
                case ai.FunctionToolResultEvent():
                    await self._calls.finish(event.part, event.content)

    async def _chunk(self, index: int, kind: str, text: str | None) -> None:
        if not text:
            return
        if index not in self._message_ids:
            self._message_ids[index] = new_id("msg")
            self._streamed[self._message_ids[index]] = kind, []
        message_id = self._message_ids[index]
        self._streamed[message_id][1].append(text)
        chunk = {"sessionUpdate": _CHUNKS[kind], "messageId": message_id}
        await self._turn.emit(chunk | {"content": text_block(text)})

    async def after_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        response: ai.ModelResponse,
    ) -> ai.ModelResponse:
        self.account(response)
        self.just_compacted = False
        parameters = request_context.model_request_parameters
        tools = {tool.name: tool for tool in parameters.function_tools}
        outputs = {tool.name for tool in parameters.output_tools}
        self.output_by_tool = any(call.tool_name in outputs for call in response.tool_calls)
        stop = _STOP_REASONS.get(response.finish_reason or "")
        # A call that was cut short is never run.
        calls = [] if stop else [c for c in response.tool_calls if c.tool_name not in outputs]
        _make_ids_unique(calls, request_context.messages)
        ids = {call.tool_call_id: new_id("call") for call in calls}
        streamed = {key: (kind, "".join(texts)) for key, (kind, texts) in self._streamed.items()}
        # The note goes first, so that no crash leaves a call without the thought that led to it.
        note = context.response_note(response, streamed, ids) | {"spent": self._turn.usage}
        await self._turn.remember(context.RESPONSE_NOTE + new_id("r"), note)
        for call in calls:
            await self._calls.announce(call, tools.get(call.tool_name), ids[call.tool_call_id])
        used = compaction.tokens_in([*request_context.messages, response])
        await self._turn.emit(
            {"sessionUpdate": "usage_update", "used": used, "size": self.window}
            | self._total_cost()
        )
        if stop:
            raise StoppedError(stop)
        return response

    def account(self, response: ai.ModelResponse) -> None:
        """Add a response to the turn's usage, and refuse it if its stream ended too soon."""
        self._usage.incr(response.usage)
        self._report_usage(response.model_name)
        with suppress(LookupError, ValueError, AssertionError):  # it has no list price
            self._cost += float(response.cost().total_price)
        reason = response.finish_reason
        always_gives_reason = response.provider_name in ("anthropic", "openai")
        if reason is None and always_gives_reason and response.state != "suspended":
            raise ModelConnectionError(response.model_name or "", "The answer broke off")

    def count_in(self, spent: Json) -> None:
        """What the turn had used in another host."""
        self._usage.incr(RunUsage(**{ours: spent.get(name, 0) for name, ours in _COUNTS.items()}))
        self._report_usage(spent.get("model"))

    def _total_cost(self) -> Json:
        """The session's, at list prices. It is marked, so that the audit calls it an estimate."""
        cost, self._cost, earlier = self._cost, 0, self._turn.session.usage.get("cost")
        if member(earlier, "currency") == "USD" and type(amount := member(earlier, "amount")) in (
            int,
            float,
        ):
            cost += amount
        total = {"amount": round(cost, 9), "currency": "USD", "_meta": {DERIVED_META: True}}
        return {"cost": total} if cost else {}

    def _report_usage(self, model: str | None) -> None:
        counts = {name: getattr(self._usage, ours) for name, ours in _COUNTS.items()}
        self._turn.usage = {"totalTokens": self._usage.total_tokens, "model": model} | counts

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ai.ToolCallPart, tool_def: ToolDefinition, args: Any
    ) -> Any:
        if workspace := (tool_def.metadata or {}).get("workspace"):
            await self._calls.plan(call, workspace)
        if not await self._calls.allows(call):
            raise ToolFailed(REJECTED)
        await self._calls.start(call)
        return args

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        results = DeferredToolResults()
        for call in requests.approvals:
            allowed = await self._calls.allows(call, required=True)
            results.approvals[call.tool_call_id] = allowed or ToolDenied(REJECTED)
        return results if requests.approvals else None


def _make_ids_unique(calls: list[ai.ToolCallPart], earlier: list[ai.ModelMessage]) -> None:
    """Some servers number their calls afresh in each response."""
    responses = (message for message in earlier if isinstance(message, ai.ModelResponse))
    taken = {call.tool_call_id for response in responses for call in response.tool_calls}
    for call in calls:
        if call.tool_call_id in taken:
            call.tool_call_id = new_id("call")
        taken.add(call.tool_call_id)
