"""The options that point a command at a remote host."""

import os
import signal
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, Final

import click
from click.core import ParameterSource

from acp_host.cli.options import Seconds, encrypted_option, option

if TYPE_CHECKING:
    from acp_host.transports.remote_host import RemoteHost

REMOTE_OPTIONS: Final = ("url", "encrypted_elsewhere", "remote_dir", "reconnect")


def url_options[F: Callable[..., Any]](command: F) -> F:
    what = "Use the host that `acp-host serve` runs there. The token goes in ACP_HOST_TOKEN."
    return option("--url", metavar="URL", help=what)(encrypted_option(command))


def remote_options[F: Callable[..., Any]](command: F) -> F:
    directory = option(
        "--remote-dir",
        metavar="PATH",
        help="With --url: the directory to work in on that machine, if it differs from this one.",
    )
    reconnect = option(
        "--reconnect",
        type=Seconds(),
        default=120,
        show_default=True,
        help="With --url: how long to keep trying once the connection is lost.",
    )
    return url_options(directory(reconnect(command)))


def is_typed(name: str) -> bool:
    context = click.get_current_context()
    return context.get_parameter_source(name) is ParameterSource.COMMANDLINE


def remote_host(url: str, encrypted_elsewhere: bool, local_only: Collection[str]) -> RemoteHost:
    from acp_host.transports.remote_host import RemoteHost

    context = click.get_current_context()
    for parameter in context.command.params:
        if (name := parameter.name or "") in local_only and is_typed(name) and context.params[name]:
            what = parameter.get_error_hint(context)
            raise click.UsageError(f"With --url, {what} is for the remote host to choose")
    try:
        return RemoteHost(url, os.environ.get("ACP_HOST_TOKEN", "").strip(), encrypted_elsewhere)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--url") from None


def call_remote(path: str, body: Any = None) -> Any:
    """For a command that has `url_options`, and `--db` in their place."""
    from acp_host.cli.terminal import safe_line
    from acp_host.transports.remote_host import RemoteError

    given = click.get_current_context().params
    try:
        return remote_host(given["url"], given["encrypted_elsewhere"], ["db"]).call(path, body)
    except RemoteError as error:
        raise click.ClickException(safe_line(error)) from None


def is_remote(url: str | None) -> bool:
    """A `--db` that is typed counts for more than a URL in the environment."""
    return bool(url) and (is_typed("url") or not is_typed("db"))


def relay_to(url: str, encrypted_elsewhere: bool, remote_dir: str | None, reconnect: float) -> None:
    from acp_host.cli.terminal import safe_line
    from acp_host.transports import remote
    from acp_host.transports.background_launch import refuse_first_request
    from acp_host.transports.remote_host import RemoteError, UnreachableError
    from acp_host.transports.stdio import run

    context = click.get_current_context()
    host = remote_host(url, encrypted_elsewhere, context.params.keys() - REMOTE_OPTIONS)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the host keeps the session
    try:
        run(remote.relay(host, remote_dir, reconnect))
    except RemoteError as error:
        click.ClickException(safe_line(error)).show()
        if isinstance(error, UnreachableError):
            refuse_first_request(str(error))
        context.exit(1)
