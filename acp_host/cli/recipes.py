"""How this user has started each backend, so that `chat` can go on with a session's own.

It is kept with the user's private state. A database, which may be shared or imported, holds only
a backend's name, and so can never say what to run.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from acp_host.codec import Json, dumps, loads
from acp_host.locations import about_database, write_privately


class Recipe(NamedTuple):
    arguments: list[str]  # of `stdio`
    directory: str | None  # in which their relative paths and module names were meant
    options: Mapping[str, str] = {}  # those that say what the agent can do, by name

    @classmethod
    def here(cls, backend: str | None, agent_command: tuple[str, ...], settings: Json) -> Recipe:
        built_in = not agent_command and (backend or "echo").partition(":")[0] in ("echo", "model")
        words = ["--", *agent_command] if agent_command else ["--backend", backend or "echo"]
        files = (name for name in ("policy", "mcp_config") if settings.get(name))
        options = {name: os.path.abspath(os.path.expanduser(settings[name])) for name in files}
        options |= {"tools": settings["tools"]} if settings["tools"] else {}
        return cls(words, None if built_in else os.getcwd(), options)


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
