"""Noticing that a running host is no longer what a new one would be."""

import os
import sys
import sysconfig
from collections.abc import Iterable


class Sources:
    """The files that this process was made from: its code, its settings and its database."""

    def __init__(self, since_ns: int, package: str, files: Iterable[str], database: str) -> None:
        self._since_ns = since_ns
        self._package = package
        self._files = {file: os.path.exists(file) for file in files}  # and whether each was there
        self._seen_modules: set[str] = set()
        self._database = database
        self._database_inode = _inode(database)
        # Installing anything changes the folder itself, which saves a look at thousands of files.
        installed = [path for path in sys.path if path.endswith("-packages")]
        self._files |= {folder: os.path.exists(folder) for folder in installed}
        self._libraries = (*installed, sysconfig.get_path("stdlib"))
        self._add_new_modules()

    def changed(self) -> str | None:
        """A file that has been edited, replaced or removed since the process started."""
        self._add_new_modules()
        for file, existed in self._files.items():
            try:
                # Unlike the modification time, this one cannot be carried over by a copy.
                if os.stat(file).st_ctime_ns > self._since_ns:
                    return file
            except OSError:
                if existed:
                    return file
        return self._database if _inode(self._database) != self._database_inode else None

    def _add_new_modules(self) -> None:
        for name in sys.modules.keys() - self._seen_modules:
            self._seen_modules.add(name)
            # Not `getattr` of the name itself, which would wake a module that loads lazily.
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            is_backend = name.partition(".")[0] == self._package
            if isinstance(file, str) and (is_backend or not file.startswith(self._libraries)):
                self._files[file] = os.path.exists(file)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:  # a database server, or a file that has been removed
        return None
