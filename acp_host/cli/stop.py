"""`acp-host stop`."""

import sys

import click

from acp_host.cli.options import db_option


@click.command()
@db_option
@click.option("--all", "everywhere", is_flag=True, help="Stop those of every database.")
def stop(db: str | None, everywhere: bool) -> None:
    """Stop this machine's background hosts for a database.

    Running turns are left to be resumed, or else end with an error. Held prompts are kept.
    """
    from acp_host.cli.status import activity_in
    from acp_host.cli.terminal import counted, safe_line
    from acp_host.store.errors import StoreError
    from acp_host.transports import background_control as control

    try:
        report = activity_in(db)
    except StoreError:  # a host on a database that is broken must be stoppable too
        if not everywhere:
            raise
        report = {"hosts": [], "database": None}
    pids = {socket: host["pid"] for host in report["hosts"] if (socket := control.socket_of(host))}
    try:
        in_folder = [] if sys.platform == "win32" else control.all_sockets()
    except OSError as error:
        raise click.ClickException(safe_line(error)) from None
    # A database that was restored or moved does not list the hosts that were started on it.
    unlisted = {s: {} if everywhere else control.describe(s) for s in in_folder if s not in pids}
    answering = {socket: about for socket, about in unlisted.items() if about is not None}
    ours = [
        s
        for s, about in answering.items()
        if everywhere or about.get("database") == report["database"]
    ]
    stopped, stuck = control.stop([*pids, *ours])
    if pids:  # one whose socket is gone cannot be asked, and only its lock says that it runs
        running = {control.socket_of(host) for host in activity_in(db)["hosts"]}
        stuck += (socket for socket in pids if socket in running and socket not in stuck)
    if stopped:
        click.echo(f"Stopped {counted(stopped, 'background host')}.")
    elif not stuck:
        click.echo("No background host is running" + ("." if everywhere else " on this database."))
    if others := len(report["hosts"]) - len(pids):
        click.echo(f"Left {counted(others, 'host')} in the foreground or on another machine.")
    if len(answering) > len(ours):
        click.echo("Other databases have background hosts, which --all would stop.")
    if stuck:
        names = (f"process {pids[socket]}" if socket in pids else socket for socket in stuck)
        raise click.ClickException(safe_line(f"No answer from {', '.join(names)}, still running"))
