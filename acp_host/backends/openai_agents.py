"""An agent of the OpenAI Agents SDK as a backend, with its session in the log."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Final

import agents
from agents import Agent, RunConfig, RunContextWrapper, Runner, StreamEvent
from pydantic_core import to_jsonable_python

from acp_host.toolkit import NO_RESULT, Backend, Entity, Json, ToolCall, Turn

_ITEMS: Final = "openai-agents"
_SEEN: Final = "openai-agents/seen"  # the last turn that the agent was given
_TOOL_ERROR: Final = "An error occurred while "  # the SDK has no other sign of one
_TOKENS: Final = ("input_tokens", "output_tokens")
_THOUGHTS: Final = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class OpenAIAgentsBackend(Backend):
    """`context` makes the run's context for a turn. The rest is as for `Runner.run`."""

    def __init__(
        self,
        agent: Agent[Any],
        *,
        context: Callable[[Turn], Any] | None = None,
        run_config: RunConfig | None = None,
        max_turns: int = 100,
    ) -> None:
        self._agent = agent
        self._context = context
        # The SDK would send OpenAI a copy of each turn, even of one that another provider answers.
        run_config = run_config or RunConfig(tracing_disabled=True)
        self._options: Json = {"run_config": run_config, "max_turns": max_turns}

    @property
    def name(self) -> str:
        return self._agent.name

    async def reply(self, turn: Turn) -> str | None:
        session, observer = await LogSession.load(turn), _Observer(turn)
        seen = await turn.recall(_SEEN) or 0
        *missed, prompt = _as_items(await turn.chat_messages(after_turn=seen))
        calls = [e for e in await turn.history() if e.type == "tool_call" and e.turn == seen]
        await session.add_items([*_closing(await session.get_items(), calls), *missed])
        await turn.remember(_SEEN, turn.number)
        given: Any = [prompt]
        options: Json = self._options | {"session": session, "hooks": observer}
        context = self._context(turn) if self._context else None
        try:
            while True:
                result = Runner.run_streamed(self._agent, given, context, **options)
                try:
                    async for event in result.stream_events():
                        await observer.show(event)
                except BaseException:
                    result.cancel()
                    raise
                if not result.interruptions:
                    break
                given, context = result.to_state(), None
                for item in result.interruptions:
                    call = await observer.announce(item.raw_item)
                    allowed = await turn.approve(item.name or "Run this tool?", tool_call=call)
                    (given.approve if allowed else given.reject)(item)
                    if not allowed:
                        await call.update(status="failed")
        except agents.MaxTurnsExceeded:
            return "max_turn_requests"
        except agents.InputGuardrailTripwireTriggered, agents.OutputGuardrailTripwireTriggered:
            return "refusal"
        await observer.count_rest(result.context_wrapper.usage)
        if not observer.has_spoken and result.final_output:  # a tool's result was the answer
            await turn.say(str(result.final_output))
        return None


class LogSession:
    """The SDK's `Session` for one turn. It is kept as notes, and so follows forks and rewinds."""

    session_settings = None

    def __init__(self, turn: Turn) -> None:
        self.session_id = turn.session.id
        self._turn = turn
        self._items: list[Any] = []

    @classmethod
    async def load(cls, turn: Turn) -> LogSession:
        session = cls(turn)
        for change in await turn.recall_all(_ITEMS):
            session._items[change["from"] :] = change["items"]
        return session

    async def get_items(self, limit: int | None = None) -> list[Any]:
        return self._items[0 if limit is None else max(len(self._items) - limit, 0) :]

    async def add_items(self, items: list[Any]) -> None:
        if items:
            await self._replace(len(self._items), to_jsonable_python(items))

    async def pop_item(self) -> Any:
        last = self._items[-1] if self._items else None
        await self._replace(max(len(self._items) - 1, 0), [])
        return last

    async def clear_session(self) -> None:
        await self._replace(0, [])

    async def _replace(self, start: int, items: list[Any]) -> None:
        self._items[start:] = items
        await self._turn.remember_more(_ITEMS, {"from": start, "items": items})
        await self._turn.flush()


class _Observer(agents.RunHooks[Any]):
    def __init__(self, turn: Turn) -> None:
        self.has_spoken = False
        self._turn = turn
        self._announced: set[str] = set()
        self._counted: Counter[str] = Counter()

    async def show(self, event: StreamEvent) -> None:
        turn = self._turn
        if event.type == "raw_response_event":
            data: Any = event.data
            if data.type in ("response.output_text.delta", "response.refusal.delta"):
                await turn.say(data.delta)
                self.has_spoken = True
            elif data.type in _THOUGHTS:
                await turn.think(data.delta)
            elif data.type == "response.completed":
                await self._count(data.response)
        elif event.type == "run_item_stream_event":
            if event.name in ("tool_called", "handoff_requested"):
                await self.announce(event.item.raw_item)
            elif event.name in ("tool_output", "handoff_occured"):
                raw = to_jsonable_python(event.item.raw_item, fallback=str)
                output = getattr(event.item, "output", raw.get("output"))
                status = "failed" if str(output).startswith(_TOOL_ERROR) else "completed"
                await (await self.announce(raw)).update(str(output), status=status)

    async def announce(self, item: Any) -> ToolCall:
        raw = to_jsonable_python(item, fallback=str)
        call = ToolCall(self._turn, raw.get("call_id") or raw["id"])
        if call.id not in self._announced:
            self._announced.add(call.id)
            name, given = raw.get("name") or raw["type"], raw.get("arguments", raw.get("action"))
            with suppress(TypeError, ValueError):
                given = json.loads(given)
            # One with no ID for its result was run by the provider.
            is_over = "call_id" not in raw and raw.get("status") in ("completed", "failed")
            status = raw["status"] if is_over else "pending"
            await call.update(title=name, name=name, raw_input=given, status=status)
        return call

    async def on_tool_start(self, context: RunContextWrapper[Any], agent: Any, tool: Any) -> None:
        if item := getattr(context, "tool_call", None):
            await (await self.announce(item)).update(status="in_progress")
        await self._turn.flush()  # a tool runs only once the log shows that it may have

    async def count_rest(self, total: agents.Usage) -> None:
        """What agents used as tools have spent, whose responses are not streamed."""
        rest = {name: getattr(total, name) - self._counted[name] for name in _TOKENS}
        if min(rest.values()) >= 0 and any(rest.values()):
            await self._turn.add_usage(rest)

    async def _count(self, response: Any) -> None:
        self._turn.end_message()
        if used := response.usage:
            self._counted.update(counts := {name: getattr(used, name) for name in _TOKENS})
            await self._turn.add_usage(
                {
                    **counts,
                    "cached_read_tokens": getattr(used.input_tokens_details, "cached_tokens", None),
                    "thought_tokens": getattr(used.output_tokens_details, "reasoning_tokens", None),
                    "model": response.model,
                }
            )


def _closing(items: list[Json], calls: list[Entity]) -> Iterator[Json]:
    """The last turn's calls that were cut short. The SDK forgets them, but they may have run."""
    made, answered = (
        {i.get("call_id") for i in items if name in i} for name in ("arguments", "output")
    )
    for call in calls:
        if call.id.partition("~")[0] not in answered and (
            call.id in made or call.status != "completed"
        ):
            if call.id not in made:
                named = {
                    "name": call.update["name"],
                    "arguments": json.dumps(call.update.get("rawInput")),
                }
                yield {"type": "function_call", "call_id": call.id, **named}
            yield _output(call.id, NO_RESULT)


def _output(call_id: str, text: str) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": text}


def _as_items(messages: list[Json]) -> Iterator[Json]:
    """Chat messages in the shape of the Responses API."""
    for message in messages:
        content = message["content"]
        if message["role"] == "tool":
            yield _output(message["tool_call_id"], content)
        elif isinstance(content, list):
            yield {"role": message["role"], "content": [*map(_as_input, content)]}
        elif content is not None:
            yield {"role": message["role"], "content": content}
        for call in message.get("tool_calls", ()):
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _as_input(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
