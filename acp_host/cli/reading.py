"""What `list`, `show`, `search` and `usage` share: their filters, and a session's JSON."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from datetime import datetime
from typing import TYPE_CHECKING, Any, Final

import click

from acp_host.cli.options import db_option, option
from acp_host.cli.terminal import open_existing, quiet_in_closed_pipe
from acp_host.cli.times import When

if TYPE_CHECKING:
    from acp_host.store.database import Connection, Database
    from acp_host.store.queries.filters import Filter

_LAST_TURN: Final = 2**31 - 2


class _Turns(click.ParamType[range]):
    name = "turns"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> range:
        if found := re.fullmatch(r"(\d{1,9})(?:(-|\.\.)(\d{1,9})?)?", value.replace(" ", "")):
            first = int(found[1])
            last = int(found[3] or _LAST_TURN) if found[2] else first
            if 1 <= first <= last:
                return range(first, last + 1)
        raise click.BadParameter(f"{value!r} is not a turn or a range, such as 3, 2-5 or 4-")


def reading_options[F: Callable[..., Any]](command: F) -> F:
    """`--db`, `--json`, and the options of `make_filter`."""
    decorators: list[Callable[[F], F]] = [
        option("--cwd", metavar="DIR", help="Only sessions in this directory, or inside it."),
        option("--since", type=When(), help="From a time or age: 2027-01-02, yesterday, 7d."),
        option("--until", type=When(end=True), help="Up to a time or age; a day is included."),
        option("--actor", metavar="NAME", help="Only what this user prompted or decided."),
        option("--agent", metavar="NAME", help="Only the turns of this agent or backend."),
        option("--model", metavar="NAME", help="Only the turns that used this model."),
        option("--turn", "turns", type=_Turns(), metavar="N[-M]", help="Only these turns."),
        option(
            "--message",
            "message_id",
            metavar="ID",
            help="Only this message or tool call. A prompt's ID stands for its whole turn.",
        ),
        db_option,
        option("--json", "as_json", is_flag=True, help="Print JSON."),
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def make_filter(message_id: str | None, **given: Any) -> Filter:
    from acp_host.store.queries.filters import Filter

    wanted = Filter(message_id=message_id and message_id.strip(), **given)
    if wanted.since and wanted.until and wanted.since >= wanted.until:
        raise click.UsageError("--since must be earlier than --until")
    return wanted


@contextmanager
def reading(db: str | None) -> Iterator[tuple[Database, Connection]]:
    with quiet_in_closed_pipe(), open_existing(db) as database, unhurried(database) as conn:
        yield database, conn


@contextmanager
def unhurried(database: Database) -> Iterator[Connection]:
    """A connection with no transaction: output may wait in a pager for hours.

    A snapshot held that long would keep SQLite's WAL growing, and `purge` from emptying it.
    """
    with database.explained(), database.engine.connect() as conn:
        yield conn


def record(instance: Any) -> dict[str, Any]:
    """A dataclass as JSON, with its times in RFC 3339."""
    from acp_host.conversation.events import rfc3339

    values = {each.name: getattr(instance, each.name) for each in fields(instance)}
    for name, value in values.items():
        if isinstance(value, datetime):
            values[name] = rfc3339(round(value.timestamp() * 1000))
        elif isinstance(value, int) and (name == "at" or name.endswith("_at")):
            values[name] = rfc3339(value)
    return values
