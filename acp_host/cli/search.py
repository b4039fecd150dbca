"""`acp-host search`."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any, Final

import click

from acp_host.cli.options import option
from acp_host.cli.page import Span, standard_page
from acp_host.cli.reading import make_filter, reading, reading_options, record
from acp_host.cli.terminal import print_json, progress
from acp_host.cli.times import local_time

if TYPE_CHECKING:
    from acp_host.store.queries.search import Hit

_KINDS: Final = {
    "user_message": "prompt",
    "agent_message": "answer",
    "agent_thought": "thought",
    "tool_call": "tool call",
}


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="TEXT...")
@reading_options
@option("--session", metavar="ID", help="Only this session.")
@option("--deleted", is_flag=True, help="Include deleted sessions.")
@option(
    "--limit",
    type=click.IntRange(1, 2**31),
    default=20,
    metavar="N",
    show_default=True,
    help="At most this many matches.",
)
def search(
    words: tuple[str, ...],
    db: str | None,
    as_json: bool,
    session: str | None,
    deleted: bool,
    limit: int,
    **given: Any,
) -> None:
    """Search messages, tool calls, terminals, questions and errors.

    Every word must occur. Put `--` before text that begins with a dash.
    """
    from acp_host.store.queries.filters import find_text
    from acp_host.store.queries.lookup import resolve

    wanted, text = make_filter(**given), " ".join(words)
    with reading(db) as (database, conn):
        session_id = None if session is None else resolve(conn, session)
        with progress("Searching"):
            hits = find_text(
                database,
                conn,
                text,
                wanted,
                session_id=session_id,
                deleted=deleted,
                limit=limit + 1,
            )
        if as_json:
            print_json([record(hit) for hit in hits[:limit]])
        else:
            _print(hits[:limit])
    if len(hits) > limit:
        click.echo(f"There are more than {limit:,} matches; --limit shows more.", err=True)
    elif not hits and not as_json:
        click.echo("Nothing matches.", err=True)


def _print(hits: list[Hit]) -> None:
    page = standard_page()
    for _, of_session in groupby(hits, lambda hit: hit.session_id):
        page.gap()
        for number, hit in enumerate(of_session):
            if not number:
                title = f"{'[deleted] ' * hit.deleted}{hit.title or '(untitled)'}"
                about = "  ".join(filter(None, [hit.cwd, hit.owner]))
                page.line((hit.session_id, "cyan"), (f"  {title}", "bold"), (f"  {about}", "dim"))
            turn = [] if hit.turn is None else [f"turn {hit.turn}"]
            where = [*turn, _KINDS.get(hit.type, hit.type), local_time(hit.time), hit.id]
            where += ["copied by the fork"] * hit.inherited + ["rewound"] * hit.rewound
            page.line((f"  {' · '.join(where)}", "dim"))
            page.line(("    ", ""), *_highlighted(hit))


def _highlighted(hit: Hit) -> Iterator[Span]:
    done = 0
    for start, end in hit.matches:
        yield hit.snippet[done:start], ""
        yield hit.snippet[start:end], "bold yellow"
        done = end
    yield hit.snippet[done:], ""
