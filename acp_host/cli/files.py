"""The files that commands read and write."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

if TYPE_CHECKING:
    from acp_host.store.database import Database

# What is not UTF-8 then fails on its own line, and not wherever a read happened to end.
JSON_LINES = click.File("r", encoding="utf-8", errors="replace")
OUTPUT = click.Path(dir_okay=False, path_type=Path)


@contextmanager
def replacing(path: Path, database: Database) -> Iterator[IO[bytes]]:
    """A private file that takes the place of `path` only once it is complete."""
    target = path.resolve()
    if str(target) in (database.name, f"{database.name}-wal", f"{database.name}-shm"):
        raise click.UsageError(f"{path} is the database itself")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as stream:
                yield stream
            return
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".acp-host-") as folder:
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, target)
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}") from None
