"""`ModelBackend`: its settings, and what it keeps while a session is open."""

import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Final

from acp_host.backends.errors import SpecError
from acp_host.backends.model.providers import PROVIDERS, parse_models
from acp_host.backends.model.resources import LOADER, Choice, Resources, off_loop
from acp_host.toolkit import Backend, Capabilities, Json, Session, Turn

if TYPE_CHECKING:
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.models import Model


WINDOW_VARIABLE: Final = "ACP_HOST_CONTEXT_WINDOW"
_SMALLEST_WINDOW: Final = 512
_MODES: Final = {"ask": "Ask before tools act", "auto": "Run tools without asking"}
_THINKING: Final = {name: name.title() for name in ("default", "off", "low", "medium", "high")}


def from_spec(spec: str) -> ModelBackend:
    """The backend for `PROVIDER:NAME`, or for several of those with commas between."""
    models = parse_models(spec)
    check_installed()
    return ModelBackend(models=models)


def check_installed() -> None:
    if not all(map(find_spec, ("pydantic_ai", "mcp", "openai", "anthropic"))):
        raise SpecError("Models need the `model` extra: pip install 'acp-host[model]'")


def _window_in_environment() -> int | None:
    window = os.environ.get(WINDOW_VARIABLE, "").strip().replace(",", "").replace("_", "")
    if window and not (window.isdecimal() and int(window) >= _SMALLEST_WINDOW):
        raise SpecError(f"{WINDOW_VARIABLE} must be a number of tokens, from {_SMALLEST_WINDOW}")
    return int(window) if window else None


class ModelBackend(Backend):
    """Answers with a pydantic-ai agent: yours, or a plain one with the client's MCP tools.

    `models` are what the user can choose from, as `PROVIDER:NAME` or pydantic-ai models. The
    first is the default; with none, the agent's own is used. `deps` makes the agent's
    dependencies for each turn. The tools named in `trusted_tools` run without asking.
    `context_window` is in tokens, and `max_requests` limits the model requests in one turn.
    `tools` says whether it can read, search, edit and run. By default only a plain agent can, and
    not under `App`.
    """

    may_lack_models = False

    def __init__(
        self,
        agent: AbstractAgent[Any, Any] | None = None,
        *,
        models: Sequence[str | Model] = (),
        deps: Callable[[Turn], Any] | None = None,
        trusted_tools: Collection[str] = (),
        context_window: int | None = None,
        max_requests: int = 100,
        tools: bool | None = None,
    ) -> None:
        self.agent = agent
        self.deps = deps
        self.trusted_tools = frozenset(trusted_tools)
        self.context_window = context_window or _window_in_environment()
        self.max_requests = max_requests
        self.tools = tools
        if agent is None and not models and not self.may_lack_models:
            raise ValueError("A ModelBackend needs an agent, or at least one model")
        self.offer(models)
        self.capabilities = Capabilities(
            mcp=frozenset({"stdio", "http"}),
            # A client may add to an embedder's instructions, but not remove them.
            system_prompt=frozenset({"append"} if agent else {"append", "override"}),
        )

    def offer(self, models: Sequence[str | Model]) -> None:
        self.models: dict[str, Model | None] = {}  # None where each session connects for itself
        for model in models:
            if isinstance(model, str):
                self.models |= dict.fromkeys(parse_models(model))
            else:
                self.models[model.model_id] = model
        options = [
            _select("mode", "Tools", "mode", _MODES),
            _select("thinking", "Thinking", "thought_level", _THINKING),
        ]
        if self.models:
            options.insert(1, _select("model", "Model", "model", {m: m for m in self.models}))
        self.config_options = options

    @property
    def has_tools(self) -> bool:
        return not (self.agent or self.is_served) if self.tools is None else self.tools

    @property
    def resume_key(self) -> str:  # type: ignore[override]
        """Or a turn could go on with tools, or at a provider, that its user never had."""
        env = self.environment(os.environ)
        addresses = (env.get(f"{each.prefix}_BASE_URL", "") for each in PROVIDERS.values())
        return " ".join([*addresses, str(self.has_tools)])

    def environment(self, given: Mapping[str, str]) -> Mapping[str, str]:
        """Where the providers' keys and addresses are."""
        return given

    @property
    def name(self) -> str:
        return (self.agent and self.agent.name) or "model"

    @asynccontextmanager
    async def open(self, session: Session) -> AsyncIterator[Resources]:
        LOADER.submit(_load)  # while the user types
        async with AsyncExitStack() as stack:
            yield Resources(session, stack, self.environment(session.env))

    async def reply(self, turn: Turn) -> str | None:
        return await self._answer(turn, resumed=False)

    async def resume(self, turn: Turn) -> str | None:
        return await self._answer(turn, resumed=True)

    async def _answer(self, turn: Turn, resumed: bool) -> str | None:
        turn.steerable = True
        resources: Resources = turn.session.resource
        choice = Choice(None, self.context_window)
        if self.models:
            name = turn.config.get("model")
            name = name if name in self.models else next(iter(self.models))
            choice.model = self.models[name]
            if choice.model is None:
                choice = await resources.connect(name, self.context_window)
        await off_loop(_load)
        from acp_host.backends.model.answer import Answer

        return await Answer(self, turn, choice, await resources.mcp_servers()).run(resumed)


def _load() -> None:
    import pydantic_ai

    pydantic_ai.BANNER_ENABLED = False  # its banner also asks pydantic.dev for news
    import_module(f"{__package__}.answer")


def _select(config_id: str, name: str, category: str, values: dict[str, str]) -> Json:
    return {
        "configId": config_id,
        "name": name,
        "category": category,
        "type": "select",
        "currentValue": next(iter(values)),
        "options": [{"value": value, "name": label} for value, label in values.items()],
    }
