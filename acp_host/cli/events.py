"""`acp-host events`."""

import os
import stat
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import click

from acp_host.cli import terminal
from acp_host.cli.files import OUTPUT, replacing
from acp_host.cli.options import db_option, option
from acp_host.codec import dumps
from acp_host.conversation.events import rfc3339

if TYPE_CHECKING:
    from acp_host.store.feed import FeedItem


@click.command()
@db_option
@option("--after", metavar="CURSOR", help="Start behind the event that has this cursor.")
@option("--follow", "-f", is_flag=True, help="Go on with new events as they are committed.")
@option(
    "--cursor-file",
    type=OUTPUT,
    help="Keep the last printed cursor in this file. If it has one, start there, not at --after.",
)
def events(db: str | None, after: str | None, follow: bool, cursor_file: Path | None) -> None:
    """Print every session's events in the order of their commits, as JSON Lines."""
    from acp_host.store.feed import CursorError, FeedReader
    from acp_host.store.watcher import TICK

    with terminal.quiet_in_closed_pipe(), terminal.open_existing(db) as database:
        saved = _saved(cursor_file) if cursor_file else None
        try:
            reader = FeedReader(database, saved or after or None)
            while (items := reader.page()) or follow:
                if not items:
                    database.changes(TICK, threading.Event())
                    continue
                _print(terminal.safe_json(b"".join(map(_line, items))))
                if cursor_file:  # only now, so that a crash can repeat events but never skip one
                    with replacing(cursor_file, database) as file:
                        file.write(f"{items[-1].cursor}\n".encode())
        except CursorError as error:
            where = f"{cursor_file}: " if saved else ""
            raise click.ClickException(terminal.safe_line(f"{where}{error}")) from None


def _print(lines: bytes) -> None:
    """A file gets all of the lines, on disk, or none: the next run would add to half a line."""
    out = sys.stdout.buffer
    before = os.fstat(out.fileno())
    is_file = stat.S_ISREG(before.st_mode)
    try:
        out.write(lines)
        out.flush()
    except OSError:
        if is_file:
            os.ftruncate(out.fileno(), before.st_size)
        raise
    if is_file:
        os.fsync(out.fileno())


def _saved(path: Path) -> str | None:
    try:
        return path.read_text("utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        if not path.parent.is_dir():
            raise click.FileError(str(path), "its folder does not exist") from None
        return None
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None


def _line(item: FeedItem) -> bytes:
    event = item.event
    header = {
        "cursor": item.cursor,
        "session_id": item.session_id,
        "seq": event.seq,
        "at": rfc3339(event.at),
        "turn": event.turn,
        "message_id": event.message_id,
        "actor": event.actor,
        "kind": event.kind,
    }
    return b'%b,"update":%b}\n' % (dumps(header)[:-1], event.raw)
