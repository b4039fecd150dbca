"""`acp-host stdio`."""

import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any, Final

import click

from acp_host.cli.options import host_options, make_host, option
from acp_host.cli.remote import REMOTE_OPTIONS, relay_to, remote_options

_NAMES_CREDENTIALS: Final = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|CERT")


@click.command()
@host_options
@remote_options
@option("--in-process", is_flag=True, help="Serve in this process, not in a background host.")
@option(
    "--idle",
    type=click.FloatRange(0),
    default=300,
    metavar="SECONDS",
    show_default=True,
    help="How long the background host stays with no client and no work.",
)
@option(
    "--log-file",
    type=click.Path(dir_okay=False, readable=False),
    help="The background host's log. The default is in your log directory.",
)
def stdio(in_process: bool, idle: float, log_file: str | None, **settings: Any) -> None:
    """Speak ACP on standard input and output. Editors run this.

    The work is done by a background host, so that it goes on while an editor restarts.
    """
    if os.environ.pop("ACP_HOST_AGENT_LOGIN", "") and (agent := settings["agent_command"]):
        # For a terminal login, an editor runs this command line with the agent's own arguments.
        try:
            os.execvp(agent[0], agent)
        except OSError as error:
            raise click.ClickException(f"Cannot run {agent[0]}: {error.strerror}") from None
    remote = {name: settings.pop(name) for name in REMOTE_OPTIONS}
    if remote["url"]:
        relay_to(**remote)
    elif in_process or sys.platform == "win32":
        from acp_host.transports.stdio import take_stdio

        take_stdio()  # before the backend is imported, as that may print
        make_host(**settings).run_stdio()
    else:
        _relay(idle, log_file, settings)


def _relay(idle: float, log_file: str | None, settings: dict[str, Any]) -> None:
    from acp_host.locations import default_log
    from acp_host.transports import background_launch as launch

    backend, agent = settings["backend"] or "echo", settings["agent_command"]
    is_built_in = not agent and backend.partition(":")[0] in ("echo", "model")
    log = Path(log_file or default_log()).expanduser()
    # Any setting may name a file. The database and the log change by themselves.
    words = [*agent, *(v for k, v in settings.items() if k != "db" and isinstance(v, str | Path))]
    words += [value for name, value in os.environ.items() if _NAMES_CREDENTIALS.search(name)]
    files = [os.fspath(word) for word in words if os.path.isfile(word)]
    paths = [*files, str(log), *filter(os.path.isfile, os.environ.values())]
    paths += os.environ.get("PATH", "").split(os.pathsep)
    if settings["db"] and "://" not in (db := settings["db"].removeprefix("sqlite:///")):
        paths.append(os.path.expanduser(db))
    named = [os.path.expanduser(settings[n]) for n in ("policy", "mcp_config") if settings[n]]
    paths, files = paths + named, files + named
    plan = launch.Plan(
        partial(make_host, **settings),
        idle,
        log.absolute(),
        needs_directory=not is_built_in
        or bool(settings["notify"])
        or not all(map(os.path.isabs, paths)),
        package=backend.partition(":")[0].partition(".")[0],
        files=files if is_built_in else [*files, ".env"],
    )
    try:
        launch.launch_and_relay(plan)
    except launch.LaunchError as error:
        reason = f"The background host could not start: {error}"
        click.ClickException(reason).show()
        launch.refuse_first_request(reason)
        sys.exit(error.exit_code)
