"""How this user has started each backend, so that `chat` can go on with a session's own.

It is kept with the user's private state. A database, which may be shared or imported, holds only
a backend's name, and so can never say what to run.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from acp_host.codec import dumps, loads
from acp_host.locations import about_database, write_privately


class Recipe(NamedTuple):
    arguments: list[str]  # of `stdio`
    directory: str | None  # in which their relative paths and module names were meant
    policy: str | None = None

    @classmethod
    def here(
        cls, backend: str | None, agent_command: tuple[str, ...], policy: str | None
    ) -> Recipe:
        built_in = not agent_command and (backend or "echo").partition(":")[0] in ("echo", "model")
        words = ["--", *agent_command] if agent_command else ["--backend", backend or "echo"]
        policy = policy and os.path.abspath(os.path.expanduser(policy))
        return cls(words, None if built_in else os.getcwd(), policy)


def save(database: str, name: str, recipe: Recipe) -> None:
    with suppress(OSError, TypeError):  # then `chat` says what to type
        if load(database, name) != recipe:
            write_privately(_path(database, name), dumps(recipe._asdict()))


def load(database: str, name: str) -> Recipe | None:
    try:
        return Recipe(**loads(_path(database, name).read_bytes()))
    except OSError, ValueError, TypeError:
        return None


def _path(database: str, name: str) -> Path:
    return about_database("backends", database, name).with_suffix(".json")
