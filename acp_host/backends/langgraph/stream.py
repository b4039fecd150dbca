"""A graph's messages, as a turn's updates."""

from collections import defaultdict
from typing import Any, Final
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.messages.ai import add_ai_message_chunks

from acp_host.toolkit import ToolCall, Turn

_CHUNKS: Final = {"text": "agent_message_chunk", "reasoning": "agent_thought_chunk"}


class Stream:
    """A call stays pending until its result, as a tool may stop for a question and begin again."""

    def __init__(self, turn: Turn, state: Any) -> None:
        """`state` is the graph's before it runs."""
        self._seen = {name for name, _ in _since_prompt(state)}
        self._texts: defaultdict[str | None, list[str]] = defaultdict(list)  # by message
        self.has_spoken = False
        self._turn = turn
        self._chunks: dict[str | None, list[AIMessageChunk]] = {}  # by message, less the text
        self._ids: defaultdict[object, str] = defaultdict(lambda: f"msg_{uuid4().hex}")

    async def show_new(self, state: Any) -> None:
        """LangGraph does not stream a message that a node returns as a dictionary or a tuple."""
        for name, message in _since_prompt(state):
            if name not in self._seen:
                self._seen.add(name)
                await self.show(message)

    async def show(self, message: BaseMessage) -> None:
        self._seen.add(message.id or "")
        if isinstance(message, ToolMessage):
            status = "completed" if message.status == "success" else "failed"
            await ToolCall(self._turn, message.tool_call_id).update(message.text, status=status)
        elif isinstance(message, AIMessage):
            if not isinstance(message, AIMessageChunk):
                # A node may wrap what its model has just streamed in a new message.
                if message.text not in map("".join, self._texts.values()):
                    await self._say(message)
                await self._finish(message)
                return
            await self._say(message)
            self._texts[message.id].append(message.text)
            if message.tool_call_chunks or message.usage_metadata or message.response_metadata:
                self._chunks.setdefault(message.id, []).append(
                    message.model_copy(update={"content": ""})
                )
            if message.chunk_position == "last" and (chunks := self._chunks.pop(message.id, None)):
                await self._finish(add_ai_message_chunks(*chunks))

    async def _say(self, message: AIMessage) -> None:
        for block in message.content_blocks:
            if (kind := _CHUNKS.get(block["type"])) and (text := block.get(block["type"])):
                # By ID, as parallel nodes stream at once.
                named = {"sessionUpdate": kind, "messageId": self._ids[message.id or uuid4(), kind]}
                await self._turn.emit(named | {"content": {"type": "text", "text": text}})
                self.has_spoken |= block["type"] == "text"

    async def _finish(self, message: AIMessage) -> None:
        if used := message.usage_metadata:
            cached = used.get("input_token_details", {})
            await self._turn.add_usage(
                {
                    **{name: used.get(name) for name in ("input_tokens", "output_tokens")},
                    "cached_read_tokens": cached.get("cache_read"),
                    "cached_write_tokens": cached.get("cache_creation"),
                    "thought_tokens": used.get("output_token_details", {}).get("reasoning"),
                    "model": message.response_metadata.get("model_name"),
                }
            )
        for call in (each for each in message.tool_calls if each["id"]):
            named = {"title": call["name"], "name": call["name"], "raw_input": call["args"]}
            await ToolCall(self._turn, str(call["id"])).update(None, status="pending", **named)
        await self._turn.flush()  # before the graph's next step can run them


def _since_prompt(state: Any) -> list[tuple[str, BaseMessage]]:
    """The messages after the user's last, each with its ID or else its place."""
    listed = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", None)
    found = []
    for place, given in reversed([*enumerate(listed or ())]):
        (message,) = convert_to_messages([given])
        if message.type == "human":
            break
        found.append((message.id or str(place), message))
    return found[::-1]
