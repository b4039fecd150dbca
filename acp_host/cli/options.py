"""Options that several commands share. Each has an `ACP_HOST_*` variable."""

import gc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from acp_host.host.host import Host


def option[F: Callable[..., Any]](flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    variable = "ACP_HOST_" + flag.removeprefix("--").upper().replace("-", "_")
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


class Seconds(click.FloatRange):
    name = "seconds"

    def __init__(self, least: float = 0) -> None:
        super().__init__(least)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if (seconds := super().convert(value, param, ctx)) != seconds:
            self.fail("give a number", param, ctx)
        return min(seconds, 1e9)  # the most that every timer takes


def encrypted_option[F: Callable[..., Any]](command: F) -> F:
    what = "Use plain HTTP beyond loopback, as a TLS proxy or a VPN encrypts it."
    return option("--encrypted-elsewhere", is_flag=True, help=what)(command)


def db_option[F: Callable[..., Any]](command: F) -> F:
    what = "A SQLite file or a postgresql:// URL. `acp-host status` prints the default."
    return option("--db", metavar="PATH_OR_URL", help=what)(command)


def host_options[F: Callable[..., Any]](command: F) -> F:
    """The options of `make_host`."""
    decorators: list[Callable[[F], F]] = [
        db_option,
        option(
            "--backend",
            metavar="SPEC",
            help="echo (the default), model (see `login`), model:PROVIDER:NAME, "
            "package.module:attribute or an entry point's name.",
        ),
        option(
            "--tools",
            type=click.Choice(["on", "off"], case_sensitive=False),
            help="Whether the model backend can read, edit and run. Under `serve` it is off.",
        ),
        option("--mcp-config", metavar="FILE", help="MCP servers for every session, as JSON."),
        option(
            "--max-protocol",
            type=click.IntRange(1, 2),
            default=2,
            help="The highest ACP version to speak.",
        ),
        option(
            "--unattended",
            type=Seconds(),
            default=600,
            show_default=True,
            help="How long work goes on with no client.",
        ),
        option(
            "--wait",
            type=Seconds(),
            default=86_400,
            show_default=True,
            help="How long a question waits for an answer with no client.",
        ),
        option("--policy", metavar="FILE", help="Rules that allow or deny permission requests."),
        option(
            "--notify",
            metavar="COMMAND",
            help="A shell command that gets JSON on its input when a question waits, "
            "or a turn ends with no client.",
        ),
        option(
            "--notify-after",
            type=Seconds(),
            default=15,
            show_default=True,
            help="How long a question waits before that.",
        ),
        option("--link", metavar="URL", help="The address of the web pages, for notifications."),
        option(
            "--lease",
            type=Seconds(1),
            default=15,
            show_default=True,
            help="How long a paused process keeps a running turn before this one takes over.",
        ),
        click.argument("agent_command", nargs=-1, metavar="[-- AGENT COMMAND...]"),
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def make_host(
    db: str | None,
    backend: str | None,
    agent_command: tuple[str, ...],
    tools: str | None = None,
    **settings: Any,
) -> Host:
    import logging

    from acp_host.backends.errors import SpecError
    from acp_host.backends.spec import load_backend
    from acp_host.cli import recipes
    from acp_host.host.api.mcp_config import McpConfigError
    from acp_host.host.api.validation import DeclarationError
    from acp_host.host.host import Host
    from acp_host.host.policy.file import PolicyError
    from acp_host.transports import stdio

    if backend and agent_command:
        raise click.UsageError("Give either --backend or an agent's command, not both")
    logging.basicConfig(format="%(asctime)s %(name)s %(levelname)s %(message)s")
    try:
        with stdio.reserved():
            loaded = load_backend(backend or "echo", agent_command)
        if tools:
            from acp_host.backends.model import ModelBackend

            if not isinstance(loaded, ModelBackend):
                raise click.UsageError("--tools is for the model backend")
            loaded.tools = tools == "on"
        host = Host(loaded, db, **settings)
    except (SpecError, DeclarationError, McpConfigError, PolicyError, stdio.ReservedError) as error:
        raise click.UsageError(str(error)) from None
    recipe = recipes.Recipe.here(backend, agent_command, settings | {"tools": tools})
    host.on_named = lambda name: recipes.save(host.store.database.name, name, recipe)
    gc.freeze()  # so that no collection stalls a stream to look through every module
    return host
