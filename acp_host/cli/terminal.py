"""What the commands for people share: safe output, progress, and the database to read."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Final

from acp_host.codec import dumps
from acp_host.render.wording import CONTROLS_BEYOND_C0, visible

if TYPE_CHECKING:
    from acp_host.store.database import Database

_UNSAFE_IN_JSON: Final = re.compile(f"[{CONTROLS_BEYOND_C0}]")
_PROGRESS_DELAY: Final = 0.5


def safe_line(text: object) -> str:
    """Like `visible`, on one line: for titles, names and table cells."""
    return visible(re.sub(r"[\t\r\n]+", " ", str(text)))


def safe_json(data: bytes) -> bytes:
    """Serialized JSON with the same value, and no character that a terminal would act on."""
    if data.isascii() and b"\x7f" not in data:
        return data
    return _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", data.decode()).encode()


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(safe_json(dumps(value)) + b"\n")


def write_json_array(items: Iterable[Any]) -> None:
    """Write an array an item at a time, each on its own line."""
    out, separator = sys.stdout.buffer, b"\n"
    out.write(b"[")
    for item in items:
        out.write(separator + safe_json(dumps(item)))
        separator = b",\n"
    out.write(b"]" if separator == b"\n" else b"\n]")


@contextmanager
def quiet_in_closed_pipe() -> Iterator[None]:
    """Count it a success when the reader, such as `head`, has had enough."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        discard_output()


def discard_output() -> None:
    """Python flushes once more as it exits, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done.

    A bar appears on stderr if that is a terminal and the work lasts.
    """
    if not sys.stderr.isatty():
        yield lambda _: None
        return

    from threading import Timer

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(escape(safe_line(description)), total=total)
    delay = Timer(_PROGRESS_DELAY, bar.start)
    delay.start()
    try:
        yield lambda amount: bar.advance(task, amount)
    finally:
        delay.cancel()
        delay.join()
        if bar.live.is_started:
            bar.stop()


def open_existing(db: str | None, to_erase: bool = False) -> Database:
    """Open the database that `--db` names, never creating one. Use it in a `with` block."""
    from acp_host.locations import default_database
    from acp_host.store.opening import open_database

    return open_database(default_database() if db is None else db, create=False, to_erase=to_erase)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
