"""`acp-host usage`."""

from typing import Any

import click

from acp_host.cli.options import option
from acp_host.cli.page import standard_page
from acp_host.cli.reading import make_filter, reading, reading_options
from acp_host.cli.terminal import print_json, safe_line


@click.command()
@option(
    "--by",
    type=click.Choice(["day", "week", "user", "project", "agent", "model"], case_sensitive=False),
    default="day",
    show_default=True,
    help="What each row stands for.",
)
@reading_options
def usage(by: str, db: str | None, as_json: bool, **given: Any) -> None:
    """Add up tokens and cost. Deleted sessions count, and a fork's copies do not."""
    from rich.cells import cell_len

    from acp_host.render import usage as words
    from acp_host.store.queries.usage import report

    wanted = make_filter(**given)
    with reading(db) as (_, conn):
        groups, total = report(conn, by, wanted)
        if as_json:
            listed = [{by: name or None, **words.as_json(each)} for name, each in groups.items()]
            print_json({"by": by, "rows": listed, "total": words.as_json(total)})
            return
        if not groups:
            click.echo("No turn matches.", err=True)
            return
        rows = [[heading.upper() for heading in (by, *words.HEADINGS)]]
        rows += ([safe_line(name or "(unknown)"), *words.columns(n)] for name, n in groups.items())
        rows.append(["Total", *words.columns(total)])
        widths, page = (
            [max(map(cell_len, each)) for each in zip(*rows, strict=True)],
            standard_page(),
        )
        for row in rows:
            cells = (cell.rjust(width + 2) for cell, width in zip(row[1:], widths[1:], strict=True))
            line = row[0] + " " * (widths[0] - cell_len(row[0])) + "".join(cells)
            page.line((line, "bold" if row is rows[0] or row is rows[-1] else ""))
        if any(each.estimated_cost for each in groups.values()):
            page.line((words.ESTIMATES, "dim"))
