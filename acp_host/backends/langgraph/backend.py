"""`LangGraphBackend`: one run of the graph for each turn, and another after each interrupt."""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Final

from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphRecursionError
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt
from pydantic_core import to_json

from acp_host.backends.langgraph import interrupts, values
from acp_host.backends.langgraph.saver import LogSaver
from acp_host.backends.langgraph.stream import Stream
from acp_host.toolkit import NO_RESULT, Backend, Turn

Graph = Pregel[Any, Any, Any, Any]

_SEEN: Final = "langgraph/seen"  # the last turn that the graph was given
_WAITING: Final = "langgraph/waiting"  # the turn that is stopped at interrupts, and their answers


class LangGraphBackend(Backend):
    """Serves a graph, in place of any checkpointer of its own.

    `input` makes the graph's input for a turn, if that is not `{"messages": ...}`, and `context`
    its runtime context. `on_interrupt` returns the value with which an interrupt is resumed.
    A graph that has no name gets `default_name`, or else that of the file which serves it.
    """

    def __init__(
        self,
        graph: Graph | StateGraph[Any, Any, Any, Any],
        *,
        input: Callable[[Turn], Any] | None = None,
        context: Callable[[Turn], Any] | None = None,
        on_interrupt: Callable[[Turn, Interrupt[Any]], Awaitable[Any]] = interrupts.answer,
        default_name: str = "",
    ) -> None:
        self._graph = graph.compile() if isinstance(graph, StateGraph) else graph
        self._default_name = default_name or Path(sys._getframe(1).f_code.co_filename).stem
        self._input = input
        self._context = context
        self._on_interrupt = on_interrupt
        if input is None and "messages" not in self._graph.channels:
            raise ValueError(
                "The graph's state has no `messages`. Give LangGraphBackend an `input`"
            )

    @property
    def name(self) -> str:
        # Or unrelated graphs would list, and go on with, each other's sessions.
        return self._default_name if (own := self._graph.get_name()) == "LangGraph" else own

    async def reply(self, turn: Turn) -> str | None:
        graph = self._graph.copy({"checkpointer": await LogSaver.load(turn)})
        given = self._input(turn) if self._input else await _new_messages(graph, turn)
        await turn.remember(_SEEN, turn.number)
        return await self._run(graph, turn, given, None)

    async def resume(self, turn: Turn) -> str | None:
        """Only from an interrupt: anywhere else, a node that has already acted would run again."""
        waiting = await turn.recall(_WAITING)
        if not waiting or waiting["turn"] != turn.number:
            return await super().resume(turn)
        graph = self._graph.copy({"checkpointer": await LogSaver.load(turn)})
        return await self._run(graph, turn, None, values.decode(waiting["answers"]))

    async def _run(
        self, graph: Graph, turn: Turn, given: Any, answers: dict[str, Any] | None
    ) -> str | None:
        """With `answers`, the graph is already stopped at interrupts."""
        config = _config(turn)
        stream = Stream(turn, (await graph.aget_state(config)).values)
        options: dict[str, Any] = {
            "stream_mode": ["messages", "values"],
            "subgraphs": True,
            "durability": "sync",
        }
        options["context"] = self._context(turn) if self._context else None
        try:
            while True:
                if answers is None:
                    events: Any = graph.astream(given, config, **options)
                    async for within, mode, data in events:
                        if mode == "messages":
                            await stream.show(data[0])
                        elif not within:
                            await stream.show_new(data)
                state = await graph.aget_state(config)
                if not (state.interrupts or state.next):
                    break
                given, answers = (
                    await self._answers(turn, state.interrupts, state.next, answers or {}),
                    None,
                )
        except GraphRecursionError:
            return "max_turn_requests"
        except interrupts.UnansweredError:
            return "cancelled"
        is_chat = "messages" in graph.channels
        result = state.values.get("structured_response") if is_chat else state.values
        if result is not None and not stream.has_spoken:
            await turn.say(to_json(result, indent=2, fallback=str).decode())
        return None

    async def _answers(
        self,
        turn: Turn,
        stops: tuple[Interrupt[Any], ...],
        nodes: tuple[str, ...],
        answers: dict[str, Any],
    ) -> Command[Any] | None:
        async def note() -> None:
            await turn.remember(_WAITING, {"turn": turn.number, "answers": values.encode(answers)})

        await note()
        for stop in (each for each in stops if each.id not in answers):
            answers[stop.id] = await self._on_interrupt(turn, stop)
            await note()
        if not stops and not await turn.approve(f"Go on to {', '.join(nodes)}?"):  # a breakpoint
            raise interrupts.UnansweredError
        await turn.remember(_WAITING, None)
        await turn.flush()
        return Command(resume=answers) if stops else None


def _config(turn: Turn) -> RunnableConfig:
    return {"configurable": {"thread_id": turn.session.id}}


async def _new_messages(graph: Graph, turn: Turn) -> dict[str, Any]:
    """The prompt, after results for calls that were cut short and any other backend's turns."""
    # The first has the results of a step that was cut short, which new input would discard.
    latest = await graph.aget_state(_config(turn))
    saved = await graph.aget_state(latest.config)
    results = {
        getattr(each, "tool_call_id", None): each for each in latest.values.get("messages", ())
    }
    unanswered: dict[str | None, None] = {}
    for message in saved.values.get("messages", ()):
        if isinstance(message, ToolMessage):
            unanswered.pop(message.tool_call_id, None)
        else:
            unanswered = (
                dict.fromkeys(c["id"] for c in message.tool_calls)
                if isinstance(message, AIMessage)
                else {}
            )
    closing = [
        results.get(each) or ToolMessage(NO_RESULT, tool_call_id=each, status="error")
        for each in unanswered
    ]
    new = await turn.chat_messages(after_turn=await turn.recall(_SEEN) or 0)
    return {"messages": [*closing, *convert_to_messages(new)]}
