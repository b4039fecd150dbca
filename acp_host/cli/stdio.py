"""`acp-host stdio`."""

from typing import Any

import click

from acp_host.cli.options import host_options, make_host, option


@click.command()
@host_options
@option("--in-process", is_flag=True, help="Serve in this process, not in a background host.")
def stdio(in_process: bool, **settings: Any) -> None:
    """Speak ACP on standard input and output. Editors run this."""
    from acp_host.transports.stdio import take_stdio

    take_stdio()  # before the backend is imported, as that may print
    make_host(**settings).run_stdio()
