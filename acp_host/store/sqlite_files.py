"""The files of a SQLite database, which people move, replace and run out of room for."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

from acp_host.store.errors import StoreError

WAL_BYTES: Final = 4 * 1024 * 1024
# Deleting takes room before it gives any: the WAL must first be copied into the database.
RESERVE_BYTES: Final = 2 * WAL_BYTES
_STEP: Final = WAL_BYTES // 2  # as commits wait while it grows
_RESCUE_WAIT: Final = 2.0

Identity = tuple[int, int]


class Files:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.wal, self.shm = Path(f"{path}-wal"), Path(f"{path}-shm")
        self.folder = Path(f"{path}-hosts")  # of the hosts' locks, and the reserve
        self.wal_bytes = 0  # when they were last looked at
        self.are_lost = False
        self._reserve = self.folder / "reserve"
        self._known: dict[Path, Identity | None] = {}

    def create(self) -> None:
        """Make the database's own file if there is none."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        deadline = time.monotonic() + _RESCUE_WAIT  # for a host to notice, and take its WAL away
        while not self.path.exists() and self.wal.exists() and not self.path.exists():
            if time.monotonic() > deadline:
                raise StoreError(
                    f"{self.path} is gone, but {self.wal.name} may hold its last commits. Put "
                    "that beside the moved file, with -wal after its new name, or else delete it"
                )
            time.sleep(0.02)
        # Exclusive, because closing an existing file would drop this process's locks on it.
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))

    def remember(self, *paths: Path) -> None:
        """These are open now, so they must stay the same files."""
        self._known |= {path: _identity(path) for path in paths}

    def forget_wal(self) -> None:
        """The last connection to close removes it."""
        self._known = {self.path: self._known[self.path]}

    def look(self) -> None:
        """Note whether any has been moved, deleted or replaced, which is then so for good."""
        for path in (self.path, self.wal):
            if known := self._known.get(path):
                try:
                    found = os.stat(path)
                except FileNotFoundError, NotADirectoryError:
                    self.are_lost = True
                    return
                self.are_lost |= (found.st_dev, found.st_ino) != known
                self.wal_bytes = found.st_size if path is self.wal else 0

    def remove_wal(self) -> None:
        """Once it is all in the lost file. SQLite would apply it to any other of that name."""
        for path in (self.shm, self.wal):
            if (known := self._known.pop(path, None)) and _identity(path) == known:
                path.unlink(missing_ok=True)

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path.parent).free

    def keep_reserve(self) -> None:
        """Set room aside, in proportion to the database, for a purge of a full disk."""
        with suppress(OSError):
            wanted = min(RESERVE_BYTES, 2 * self.path.stat().st_size)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with self._reserve.open("ab") as reserve:
                missing = min(wanted - reserve.tell(), self.free_bytes - RESERVE_BYTES, _STEP)
                reserve.write(os.urandom(max(missing, 0)))  # random, or a disk might compress it

    def use_reserve(self) -> bool:
        """Give that room up if the disk is short of it, and return whether it is."""
        if is_short := self.free_bytes < RESERVE_BYTES:
            self._reserve.unlink(missing_ok=True)
        return is_short


def _identity(path: Path) -> Identity | None:
    with suppress(OSError):
        found = os.stat(path)
        return found.st_dev, found.st_ino
    return None
