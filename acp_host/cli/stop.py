"""`acp-host stop`."""

import sys

import click

from acp_host.cli.options import db_option, option


@click.command()
@db_option
@option("--all", "everywhere", is_flag=True, help="Stop those of every database.")
def stop(db: str | None, everywhere: bool) -> None:
    """Stop this machine's background hosts for a database.

    Running turns end with an error, and held prompts are kept.
    """
    from acp_host.cli.status import activity_in
    from acp_host.cli.terminal import counted, safe_line
    from acp_host.transports import background_control as control

    hosts = [] if everywhere else activity_in(db)["hosts"]
    pids = {socket: host["pid"] for host in hosts if (socket := control.socket_of(host))}
    try:
        in_folder = [] if sys.platform == "win32" else control.all_sockets()
    except OSError as error:
        raise click.ClickException(safe_line(error)) from None
    stopped, stuck = control.stop(in_folder if everywhere else pids)
    if stopped:
        click.echo(f"Stopped {counted(stopped, 'background host')}.")
    elif not stuck:
        click.echo("No background host is running" + ("." if everywhere else " on this database."))
    if others := len(hosts) - len(pids):
        click.echo(f"Left {counted(others, 'host')} in the foreground or on another machine.")
    if not everywhere and any(control.describe(s) for s in in_folder if s not in pids):
        click.echo("Other databases have background hosts, which --all would stop.")
    if stuck:
        names = (f"process {pids[socket]}" if socket in pids else socket for socket in stuck)
        raise click.ClickException(safe_line(f"No answer from {', '.join(names)}"))
