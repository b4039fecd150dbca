"""One turn: the context from the log, a run of the agent, and a stop reason."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, Protocol

from pydantic_ai import Agent, UsageLimits
from pydantic_ai import exceptions as ai
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.messages import ModelMessage, UserPromptPart
from pydantic_ai.toolsets import FunctionToolset
from pydantic_ai.usage import RunUsage
from pydantic_core import to_json

from acp_host.backends.model import compaction, content, context, failures, resuming
from acp_host.backends.model.observer import NearlyFullError, Observer, SteeredError, StoppedError
from acp_host.backends.model.resources import Choice, Resources
from acp_host.backends.model.tool_calls import ToolCalls
from acp_host.backends.model.workspace.tools import Workspace
from acp_host.toolkit import EndedError, Entity, StoreError, ToolCall, Turn, new_id, text_block

if TYPE_CHECKING:
    from acp_host.backends.model.mcp_servers import McpServer

_START_NOTE: Final = "model/start"  # the sequence number before which all is summarised
_NOT_RUN: Final = "The host restarted before this call began, so it was not run."
_INSTRUCTIONS: Final = "You are a helpful assistant in the user's editor. Answer in Markdown."
_PLAIN_AGENT: Final[Agent[Any, str]] = Agent(name="model", retries=3)


class Settings(Protocol):
    """As given to `ModelBackend`."""

    agent: AbstractAgent[Any, Any] | None
    deps: Callable[[Turn], Any] | None
    trusted_tools: frozenset[str]
    max_requests: int

    @property
    def has_tools(self) -> bool: ...


class Answer:
    def __init__(
        self, backend: Settings, turn: Turn, choice: Choice, servers: list[McpServer]
    ) -> None:
        self._backend = backend
        self._turn = turn
        self._choice = choice
        self._servers = servers
        self._resources: Resources = turn.session.resource
        self._calls = ToolCalls(turn, backend.trusted_tools, self._resources.secrets)
        self._observer = Observer(turn, self._calls, self._resources.secrets, choice)
        self._workspace = Workspace(turn, self._resources.secrets, lambda: self._observer.window)
        self._project_rules: list[str] = []
        self._usage = RunUsage()
        self._model_key = str(turn.config.get("model"))

    async def run(self, resumed: bool) -> str | None:
        try:
            if resumed:
                await self._resume()
            else:
                for item in content.to_model(self._turn.blocks):
                    if isinstance(item, content.LeftOut):
                        await self._turn.tell(item[1:-1])
                await self._read_links()
                await self._converse({})
        except StoppedError as stop:
            return str(stop)
        except ai.ContentFilterError:
            return "refusal"
        except ai.OutputTokenLimitExceeded:
            return "max_tokens"
        except ai.UsageLimitExceeded:
            return "max_turn_requests"
        except StoreError, EndedError:
            raise
        except Exception as error:
            name = self._observer.model.model_name if self._observer.model else "The model"
            secrets = self._resources.secrets
            raise failures.explain(error, name, self._choice.endpoint, secrets) from None
        return None

    async def _read_links(self) -> None:
        linked = await self._workspace.project.linked() if self._backend.has_tools else {}
        files = [
            {"uri": uri, "text": await self._fitted(uri, text)} for uri, text in linked.items()
        ]
        if blocks := [{"type": "resource", "resource": file} for file in files]:
            await self._turn.remember(context.LINKED_NOTE + self._turn.message_id, blocks)

    async def _fitted(self, name: str, text: str) -> str:
        text, room = str(self._resources.secrets.clean(text)), self._workspace.room
        if len(text) <= room:
            return text
        await self._turn.tell(f"The model was given the first {room:,} characters of {name}.")
        return f"{text[:room]}\n(The rest is left out. Use read_file for it.)"

    async def _resume(self) -> None:
        turn = self._turn
        start = await turn.recall(_START_NOTE) or 0
        logged = await turn.session.history(after=start, notes=True)
        own = [entity for entity in logged if entity.turn == turn.number]
        note, waiting = resuming.latest_note(own), resuming.runnable(own)
        if note:
            self._observer.count_in(note.get("spent") or {})
        self._usage.requests = sum(1 for entity in own if context.note_in(entity))
        for entity in own:
            is_pending = entity.type == "tool_call" and entity.status == "pending"
            if is_pending and entity not in waiting.values():
                await ToolCall(turn, entity.id).update(_NOT_RUN, status="failed")
        for provider_id, call in waiting.items():
            self._calls.inherit(provider_id, call)
        if note.get("refused"):
            raise StoppedError("refusal")
        if not resuming.is_answered(own) or await turn.steers():
            await self._converse(waiting)

    async def _converse(self, waiting: dict[str, Entity]) -> None:
        """`waiting` are the calls that another host left to be run."""
        turn, observer = self._turn, self._observer
        listed = await asyncio.gather(*(server.tools(turn) for server in self._servers))
        if self._backend.has_tools:
            listed.append(self._workspace.tools())
            for path, text in (await self._workspace.project.instructions()).items():
                self._project_rules.append(f"Follow {path}:\n\n{await self._fitted(path, text)}")
        toolset = FunctionToolset[Any](list({t.name: t for ts in listed for t in ts}.values()))
        refusals = self._resources.media_refused_until
        media_after = refusals.get(self._model_key, 0)
        # Each attempt starts from the log, which has all that the one before it did.
        while True:
            entities = await self._context()
            messages, waiting = (
                resuming.continued(context.rebuild(entities, media_after), waiting),
                {},
            )
            try:
                await self._attempt(messages, toolset)
                if not await turn.steers():
                    break
            except SteeredError:
                continue
            except (NearlyFullError, ai.ModelAPIError) as error:
                if isinstance(error, NearlyFullError) or failures.is_overflow(error):
                    if observer.just_compacted or not await self._compact():
                        raise
                    continue
                # One picture that a model cannot take must not fail every later prompt.
                earlier = [entity for entity in entities if entity.turn != turn.number]
                if not failures.may_be_about_media(error) or not compaction.has_media(
                    context.rebuild(earlier, media_after)
                ):
                    raise
                media_after = max(entity.seq for entity in earlier)
        if media_after != refusals.get(self._model_key, 0):
            refusals[self._model_key] = media_after
            await turn.tell("The model refused earlier images or files, so they were left out.")

    async def _context(self) -> list[Entity]:
        start = await self._turn.recall(_START_NOTE) or 0
        return context.in_context(await self._turn.session.history(after=start, notes=True))

    async def _attempt(self, messages: list[ModelMessage], toolset: FunctionToolset[Any]) -> None:
        backend, turn, observer = self._backend, self._turn, self._observer
        last = messages[-1].parts[-1]
        prompt = last.content if isinstance(last, UserPromptPart) else None
        thinking = turn.config.get("thinking", "default")
        result = await (backend.agent or _PLAIN_AGENT).run(
            prompt,
            message_history=messages if prompt is None else messages[:-1],
            conversation_id=turn.session.id,
            model=self._choice.model,
            model_settings={}
            if thinking == "default"
            else {"thinking": thinking != "off" and thinking},
            instructions=self._instructions(),
            deps=backend.deps(turn) if backend.deps else None,
            toolsets=[toolset],
            capabilities=[ReinjectSystemPrompt(), observer],
            event_stream_handler=observer.relay,
            usage=self._usage,
            usage_limits=UsageLimits(request_limit=backend.max_requests),
            infer_name=False,
        )
        output = result.output
        if output is not None and observer.output_by_tool:
            turn.end_message()
            await turn.say(
                output if isinstance(output, str) else to_json(output, fallback=str).decode()
            )

    def _instructions(self) -> str:
        session = self._turn.session
        given = session.system_prompt or {}
        own = [f"The working directory is {session.cwd}."]
        if session.additional_directories:
            own.append(f"You may also work in {', '.join(session.additional_directories)}.")
        if self._backend.agent is None:
            own = [] if given.get("mode") == "override" else [_INSTRUCTIONS, *own]
        added = content.to_model(given.get("content"), media=False)
        return "\n\n".join([*own, *self._project_rules, *map(str, added)])

    async def _compact(self) -> bool:
        """Summarise the context into the log. False if the prompt is all that there is."""
        turn, observer = self._turn, self._observer
        entities = await self._context()
        prompt = next(e for e in entities if e.type == "user_message" and e.id == turn.message_id)
        messages = context.rebuild(entities)
        if len(messages) == 1 or observer.model is None:
            return False
        if isinstance(messages[-1].parts[-1], UserPromptPart):
            messages.pop()  # nothing has been done about it yet, and it stays in the context
        update = {"sessionUpdate": "compaction_update", "compactionId": new_id("compaction")}
        await turn.emit(update | {"status": "in_progress"})
        summary = await compaction.summarise(
            observer.model, messages, observer.window, observer.account
        )
        await turn.emit(update | {"status": "completed", "summary": [text_block(summary)]})
        await turn.remember(_START_NOTE, prompt.seq - 1)
        if "compaction" not in turn.session.client.features:
            await turn.tell("The context was nearly full, so the model goes on from a summary.")
        observer.just_compacted = True
        return True
