"""From `--backend SPEC` or an agent's command line to a backend."""

import inspect
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Final

from acp_host.backends.errors import SpecError
from acp_host.toolkit import Backend, Reply

ENTRY_POINTS: Final = "acp_host.backends"
# By the package of the object's class, so that no framework is imported to find out.
_ADAPTERS: Final = {
    "langgraph": ("langgraph", "LangGraphBackend"),
    "agents": ("openai_agents", "OpenAIAgentsBackend"),
    "pydantic_ai": ("model", "ModelBackend"),
}


def load_backend(spec: str, agent_command: Sequence[str] = ()) -> Backend | Reply:
    if agent_command:
        from acp_host.backends.agent import WrappedAgent

        return WrappedAgent(agent_command, terminal_login=True)
    if spec == "echo":
        from acp_host.backends.echo import Echo

        return Echo()
    if spec == "model":
        from acp_host.backends.model.login import LoggedIn

        return LoggedIn()
    if spec.startswith("model:"):
        from acp_host.backends.model import from_spec

        return from_spec(spec.removeprefix("model:"))
    found = _attribute(spec) if ":" in spec else _entry_point(spec)
    if isinstance(found, type) and issubclass(found, Backend):
        return found()
    if isinstance(found, type) and hasattr(found, "new_session") and hasattr(found, "prompt"):
        from acp_host.backends.agent import SdkAgent

        return SdkAgent(found)
    if not isinstance(found, Backend):
        packages = {each.__module__.partition(".")[0] for each in type(found).__mro__}
        for module, adapter in (_ADAPTERS[name] for name in packages & _ADAPTERS.keys()):
            make = getattr(import_module(f"{__package__}.{module}"), adapter)
            named = {"default_name": spec} if module == "langgraph" else {}
            try:
                backend: Backend = make(found, **named)
            except ValueError as error:
                raise SpecError(f"Cannot serve {spec}: {error}") from None
            return backend
    if inspect.isfunction(found) and not inspect.signature(found).parameters:
        raise SpecError(
            f"{spec} takes no turn. If it makes a graph or an agent, name what it returns"
        )
    if isinstance(found, Backend) or (callable(found) and not isinstance(found, type)):
        return found
    raise SpecError(
        f"{spec} is neither an async function nor a Backend, nor a framework's agent or graph"
    )


def _attribute(spec: str) -> object:
    module, _, path = spec.partition(":")
    # Last, so that a file in the project at hand cannot stand in for an installed package.
    sys.path.append(os.getcwd())
    try:
        found: object = import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        cause = str(error)
        if module.endswith(".py") and os.path.isfile(module):
            name = os.path.basename(module).removesuffix(".py")
            cause = f"give a module's name, as in {name}:{path}, and run this in its folder"
        raise SpecError(f"Cannot load the backend {spec}: {cause}") from error
    return found


def _entry_point(name: str) -> object:
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        forms = ", ".join(["echo", *sorted(installed.names), "model:PROVIDER:NAME"])
        raise SpecError(f"There is no backend {name!r}. Use {forms} or package.module:attribute")
    return installed[name].load()
