"""`acp-host status`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from acp_host.cli.options import db_option, option

if TYPE_CHECKING:
    from acp_host.codec import Json


@click.command()
@db_option
@option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(db: str | None, as_json: bool) -> None:
    """Show the running hosts, and their sessions, clients and queues."""
    from acp_host.cli.terminal import print_json
    from acp_host.transports import background_control as control

    report = activity_in(db)
    for host in report["hosts"]:
        if socket := control.socket_of(host):
            description = control.describe(socket)
            host |= {"answering": description is not None, **(description or {})}
    if as_json:
        print_json(report)
    else:
        _show(report)


def activity_in(db: str | None) -> Json:
    from acp_host.cli.terminal import open_existing
    from acp_host.locations import default_log
    from acp_host.store import activity
    from acp_host.store.errors import NoDatabaseError

    name, hosts, sessions = "", [], []
    try:
        with open_existing(db) as database, database.read() as conn:
            name, hosts = database.name, activity.running_hosts(database, conn)
            sessions = activity.live_sessions(conn, [host["id"] for host in hosts])
    except NoDatabaseError as error:
        name = error.database
    return {"database": name, "log": str(default_log()), "hosts": hosts, "sessions": sessions}


def _show(report: Json) -> None:
    from datetime import UTC, datetime

    from acp_host.cli.times import local_time

    hosts, sessions = report["hosts"], report["sessions"]
    _line(f"Database: {report['database']}")
    for log in sorted({host["log"] for host in hosts if "log" in host} or [report["log"]]):
        _line(f"Log: {log}")
    if not hosts:
        _line("No host is running.")
    pids = {host["id"]: host["pid"] for host in hosts}
    _table(
        {
            "PID": host["pid"],
            "MACHINE": host["machine"],
            "KIND": host.get("kind", "foreground"),
            "BACKEND": host["backend"],
            "VERSION": host["version"],
            "STARTED": local_time(datetime.fromtimestamp(host["startedAt"] / 1000, UTC)),
            "CLIENTS": host.get("clients", "-") if host.get("answering", True) else "no answer",
        }
        for host in hosts
    )
    _table(
        {
            "SESSION": session["sessionId"],
            "STATE": session["state"],
            "OWNER": pids.get(session["owner"], "-"),
            "CLIENTS": sum(session["clients"].values()),
            "HELD": session["heldPrompts"],
            "TITLE": session["title"] or "",
        }
        for session in sessions
    )


def _line(text: str) -> None:
    from acp_host.cli.terminal import safe_line

    click.echo(safe_line(text).rstrip())


def _table(records: Iterable[dict[str, Any]]) -> None:
    if found := list(records):
        rows = [list(found[0]), *([*map(str, record.values())] for record in found)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        click.echo()
        for row in rows:
            _line("  ".join(map(str.ljust, row, widths, strict=True)))
