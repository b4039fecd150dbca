"""`acp-host show`."""

from contextlib import suppress
from typing import Any

import click

from acp_host.cli.options import option
from acp_host.cli.reading import make_filter, reading, reading_options


@click.command()
@click.argument("prefix", metavar="ID", required=False)
@reading_options
@option("--follow", "-f", is_flag=True, help="Go on as the session does, until Ctrl-C.")
@option("--raw", is_flag=True, help="Print the log's events, as one line of JSON each.")
@option(
    "--at",
    type=click.IntRange(1),
    metavar="SEQ",
    help="The session as it stood at this sequence number.",
)
def show(
    prefix: str | None,
    db: str | None,
    as_json: bool,
    follow: bool,
    raw: bool,
    at: int | None,
    **given: Any,
) -> None:
    """Show a session: what was said and done, and who allowed it.

    The start of an ID is enough. Without one, --message or --cwd picks the latest session that
    matches.
    """
    wanted = make_filter(**given)
    if prefix is None and wanted.message_id is None and wanted.cwd is None:
        raise click.UsageError("Give a session's ID (see `acp-host list`), --message or --cwd")
    if follow and at is not None:
        raise click.UsageError("Give either --follow or --at, not both")

    from acp_host.cli import show_formats as formats

    with reading(db) as (database, conn):
        subject = formats.Subject.find(database, conn, prefix, wanted, at)
        output: formats.Output
        if raw or (as_json and follow):
            output = formats.EventLines(subject)
        else:
            output = formats.JsonDocument(subject) if as_json else formats.Transcript(subject)
        output.print_history()
        if follow:
            with suppress(KeyboardInterrupt):
                formats.follow(database, subject, output)
        output.finish()
