"""`acp-host list`."""

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import click

from acp_host.cli.options import option
from acp_host.cli.page import is_screen, standard_page
from acp_host.cli.reading import make_filter, reading, reading_options, record
from acp_host.cli.remote import call_remote, is_remote, url_options
from acp_host.cli.terminal import quiet_in_closed_pipe, safe_line, write_json_array
from acp_host.cli.times import local_time
from acp_host.conversation.state import ACTIVITIES

if TYPE_CHECKING:
    from acp_host.store.queries.filters import Filter
    from acp_host.store.sessions import SessionInfo

type Sessions = Iterator[SessionInfo]

_HEADINGS: Final = ("SESSION", "UPDATED", "TURNS", "AGENT", "DIRECTORY", "TITLE")
_STYLES: Final = ("cyan", "dim", "", "dim", "dim", "")
_MINTED_ID: Final = re.compile(r"sess_[0-9a-f]{20}|[0-9a-f-]{36}|ses_\w{26}")
_SHORT_ID: Final = 13
_MEASURED_ROWS: Final = 200
_SHORTEST_DIRECTORY: Final = 10
_SHORTEST_TITLE: Final = 16


@click.command("list")
@reading_options
@url_options
@option("--archived", is_flag=True, help="Include archived sessions.")
@option("--deleted", is_flag=True, help="Include deleted sessions.")
@option("--state", type=click.Choice(ACTIVITIES, case_sensitive=False), help="Only these.")
@option("--limit", type=click.IntRange(1, 2**31), metavar="N", help="At most this many sessions.")
def list_sessions(
    db: str | None,
    url: str | None,
    encrypted_elsewhere: bool,
    as_json: bool,
    archived: bool,
    deleted: bool,
    state: str | None,
    limit: int | None,
    **given: Any,
) -> None:
    """List sessions, most recently active first."""
    wanted = make_filter(**given)
    with (
        _remote(wanted, state, deleted)
        if is_remote(url)
        else _local(db, wanted, state, deleted) as found
    ):
        # A session that was archived and then deleted is one of the deleted.
        shown = (info for info in found if archived or not info.archived_at or info.deleted_at)
        if as_json:
            write_json_array(map(record, islice(shown, limit)))
            sys.stdout.buffer.write(b"\n")
        elif not _print_table(map(_cells, islice(shown, limit))):
            narrowed = any(value is not None for value in (state, *given.values()))
            click.echo("No session matches." if narrowed else "No sessions to list.", err=True)


@contextmanager
def _local(db: str | None, wanted: Filter, state: str | None, deleted: bool) -> Iterator[Sessions]:
    from acp_host.store.queries.filters import find_sessions

    with reading(db) as (database, conn):
        yield find_sessions(database, conn, wanted, state=state, deleted=deleted)


@contextmanager
def _remote(wanted: Filter, state: str | None, deleted: bool) -> Iterator[Sessions]:
    from pydantic import TypeAdapter

    from acp_host.store.sessions import SessionPage

    def found() -> Sessions:
        turns = wanted.turns and (wanted.turns.start, wanted.turns.stop)
        asked = record(wanted) | {"turns": turns, "state": state, "deleted": deleted}
        page, pages = SessionPage([], ""), TypeAdapter(SessionPage)
        while (cursor := page.next_cursor) is not None:
            page = pages.validate_python(
                call_remote("sessions", asked | {"cursor": cursor or None})
            )
            yield from page.sessions

    with quiet_in_closed_pipe():
        first = list(islice(rest := found(), 1))  # so that an error comes before any output
        yield chain(first, rest)


def session_marks(info: SessionInfo) -> list[str]:
    marks = {"deleted": info.deleted_at, "archived": info.archived_at, "busy": info.busy}
    marks |= {"interrupted": info.state == "interrupted", "waiting": info.state == "waiting"}
    marks |= {"adopted": info.adopted, "fork": bool(info.forked_from)}
    return [name for name, holds in marks.items() if holds]


def _cells(info: SessionInfo) -> list[str]:
    title = "".join(f"[{mark}] " for mark in session_marks(info)) + (info.title or "(untitled)")
    directory, name = Path(info.cwd), info.session_id
    if is_screen() and _MINTED_ID.fullmatch(name):
        name = name[:_SHORT_ID]  # a prefix is enough, and leaves room for the title
    if is_screen() and directory.is_relative_to(Path.home()):
        directory = "~" / directory.relative_to(Path.home())
    agent = (info.agent or "").rpartition("/")[2] if is_screen() else info.agent or ""
    if info.agent_session_id not in (None, info.session_id):
        agent += f" ({info.agent_session_id})"
    values = name, local_time(info.updated_at), info.turns, agent, directory, title
    return list(map(safe_line, values))


def _print_table(rows: Iterator[list[str]]) -> bool:
    """The first rows set the columns, so that the rest need not be held."""
    from rich.cells import cell_len, set_cell_size

    first = list(islice(rows, _MEASURED_ROWS))
    if not first:
        return False
    widths = [max(map(cell_len, column)) for column in zip(_HEADINGS, *first, strict=True)]
    shown = [0, 1, 2, *([3] if any(row[3] for row in first) else []), 4, 5]
    if fitted := is_screen():
        room = shutil.get_terminal_size().columns - sum(widths[c] + 2 for c in shown[:-2]) - 2
        widths[4] = min(widths[4], max(_SHORTEST_DIRECTORY, room // 3, room - widths[5]))
        widths[5] = max(_SHORTEST_TITLE, room - widths[4])
    page = standard_page()
    for number, row in enumerate(chain([list(_HEADINGS)], first, rows)):
        if fitted and cell_len(row[4]) > widths[4]:
            row[4] = "…" + set_cell_size(row[4][::-1], widths[4] - 1)[::-1]
        if fitted and cell_len(row[5]) > widths[5]:
            row[5] = set_cell_size(row[5], widths[5] - 1) + "…"
        row[2] = row[2].rjust(widths[2])
        for column in range(5):
            row[column] += " " * max(2, widths[column] + 2 - cell_len(row[column]))
        page.line(*((row[c], _STYLES[c] if number else "bold") for c in shown))
    return True
