"""Who is on the other end of a connection, and what they may do."""

import getpass
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from acp_host.conversation.fold import checked_id
from acp_host.store.tokens import Role


@dataclass(frozen=True, slots=True)
class Caller:
    """A user sees their own sessions, an auditor reads all, and an admin may change all."""

    name: str  # the `actor` in the log
    role: Role = "user"
    # The directories that it may work in; None is anywhere.
    roots: tuple[Path, ...] | None = None
    # Whether it is the user of this machine, who may name MCP servers for the host to start.
    local: bool = False
    env: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):  # or a misspelt "user" would see every session
            raise ValueError(f"A role is user, auditor or admin, not {self.role!r}")
        checked_id(self.name, "caller's name")

    @classmethod
    def this_user(cls, env: Mapping[str, str] = os.environ) -> Caller:
        try:
            name = getpass.getuser()
        except KeyError, OSError:  # a container's user may have no name
            name = "local"
        return cls(name, "admin", local=True, env=env)

    @property
    def owner(self) -> str | None:
        """The owner of the sessions that it makes. No token owns a local user's."""
        return None if self.local else self.name

    @property
    def read_only(self) -> bool:
        return self.role == "auditor"

    def sees(self, owner: str | None) -> bool:
        return self.role != "user" or owner == self.name

    def may_work_in(self, directory: str) -> bool:
        if self.roots is None:
            return True
        roots = [Path(root).resolve() for root in self.roots]
        # After a symbolic link, ".." leads elsewhere once the path is tidied. Both are used.
        readings = (Path(os.path.realpath(p)) for p in {directory, os.path.normpath(directory)})
        return all(any(p.parts[: len(r.parts)] == r.parts for r in roots) for p in readings)
