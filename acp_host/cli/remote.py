"""The options that point `stdio` at a remote host."""

import os
import signal
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from acp_host.cli.options import option

_OWN: tuple[str, ...] = ("url", "remote_dir")


def remote_options[F: Callable[..., Any]](command: F) -> F:
    url = option(
        "--url",
        metavar="URL",
        help="Use the host that `acp-host serve` runs there. The token goes in ACP_HOST_TOKEN.",
    )
    directory = option(
        "--remote-dir",
        metavar="PATH",
        help="With --url: the directory to work in on that machine, if it differs from this one.",
    )
    return url(directory(command))


def relay_to(url: str, directory: str | None) -> None:
    from acp_host.cli.terminal import safe_line
    from acp_host.transports import remote
    from acp_host.transports.background_launch import refuse_first_request
    from acp_host.transports.stdio import run

    context = click.get_current_context()
    for parameter in context.command.params:
        name = parameter.name or ""
        typed = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if typed and context.params[name] and name not in _OWN:
            what = parameter.get_error_hint(context)
            raise click.UsageError(f"With --url, {what} is for the remote host to choose")
    try:
        url = remote.endpoint(url)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--url") from None
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the host keeps the session
    try:
        run(remote.relay(url, os.environ.get("ACP_HOST_TOKEN", "").strip(), directory))
    except remote.RemoteError as error:
        click.ClickException(safe_line(error)).show()
        if isinstance(error, remote.UnreachableError):
            refuse_first_request(str(error))
        context.exit(1)
