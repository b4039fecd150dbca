"""A session's files: the editor's, with their unsaved changes, if it offers them, or the disk's."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import Final
from urllib.request import url2pathname

from acp_host.toolkit import (
    MAX_FILE_BYTES,
    NOT_FOUND,
    Json,
    RpcError,
    Turn,
    path_inside,
    serve_file,
)

_INSTRUCTIONS: Final = "AGENTS.md"
_SKIPPED: Final = ("node_modules", "__pycache__", "venv")
_MAX_HITS: Final = 200
_MAX_FILES: Final = 100_000
_MAX_SEARCHED_BYTES: Final = 2 * 1024 * 1024
_LINE: Final = 300


class Project:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._roots = [turn.cwd, *turn.session.additional_directories]

    def path(self, given: str) -> str:
        """Absolute, and spelled as the editor spells it. Raises RpcError if it is out of bounds."""
        whole = os.path.normpath(os.path.join(self._turn.cwd, os.path.expanduser(given)))
        path_inside(whole, self._roots)
        return whole

    async def read(self, path: str) -> str | None:
        """None if there is no such file."""
        try:
            return str((await self._request("fs/read_text_file", {"path": path}))["content"])
        except RpcError as error:
            # Editors differ in how they say that a file is missing.
            if error.code == NOT_FOUND or not os.path.lexists(path):
                return None
            raise

    async def write(self, path: str, content: str) -> None:
        await self._request("fs/write_text_file", {"path": path, "content": content})

    async def _request(self, method: str, params: Json) -> Json:
        if self._turn.offers(method):
            result: Json = await self._turn.request(method, params)
            return result
        return await asyncio.to_thread(serve_file, method, params, self._roots)

    def search(self, folder: str, text: str, names: str) -> str:
        """On disk, so use a thread."""
        found = [*islice(self._hits(folder, text.casefold(), names), _MAX_HITS + 1)]
        more = ["(There are more. Narrow the search.)"] if found[_MAX_HITS:] else []
        return "\n".join([*found[:_MAX_HITS], *more]) or "Nothing matches."

    def _hits(self, folder: str, text: str, names: str) -> Iterator[str]:
        pattern = names if "/" in names else f"**/{names or '*'}"
        for number, path in enumerate(_walk(folder)):
            if number == _MAX_FILES:
                yield f"(Stopped after {_MAX_FILES:,} files. Search a smaller directory.)"
                return
            if path != folder and not PurePath(os.path.relpath(path, folder)).full_match(pattern):
                continue
            shown = os.path.relpath(path, self._turn.cwd)
            if not text:
                yield shown
                continue
            with suppress(RpcError, OSError):  # it is not text, or a link leads out
                path_inside(path, self._roots)
                if os.path.getsize(path) > (
                    MAX_FILE_BYTES if path == folder else _MAX_SEARCHED_BYTES
                ):
                    yield f"({shown} is large, and was not searched.)"
                    continue
                content = serve_file("fs/read_text_file", {"path": path}, self._roots)["content"]
                for n, line in enumerate(
                    content.split("\n") if text in content.casefold() else (), 1
                ):
                    if (at := line.casefold().find(text)) >= 0:
                        yield f"{shown}:{n}: {line[max(at - _LINE // 2, 0) :][:_LINE].strip()}"

    async def instructions(self) -> dict[str, str]:
        """Each AGENTS.md from the top of the repository down to the session's directories."""
        here = Path(self._turn.cwd)
        top = next((p for p in (here, *here.parents) if os.path.exists(p / ".git")), here)
        above = [str(each) for each in reversed(here.parents) if each.is_relative_to(top)]
        found = {}
        for folder in (*above, *self._roots):
            path, roots = os.path.join(folder, _INSTRUCTIONS), [str(top), *self._roots]
            try:
                read = await asyncio.to_thread(
                    serve_file, "fs/read_text_file", {"path": path}, roots
                )
                found[path] = read["content"].removeprefix("\ufeff").replace("\r\n", "\n")
            except RpcError as error:
                if error.code != NOT_FOUND:
                    await self._turn.tell(
                        f"The model was not given {_INSTRUCTIONS}. {error.message}."
                    )
        return found

    async def linked(self) -> dict[str, str]:
        """The text of the files that the prompt links to, by address."""
        found, links = {}, (b for b in self._turn.blocks if b.get("type") == "resource_link")
        for uri in dict.fromkeys(str(link.get("uri")) for link in links):
            try:
                path = (
                    self.path(url2pathname(uri, require_scheme=True))
                    if uri.startswith("file:")
                    else ""
                )
                if os.path.isfile(path) and (text := await self.read(path)) is not None:
                    found[uri] = text
            except (RpcError, OSError) as error:
                await self._turn.tell(f"The model was given only the link to {uri}. {error}.")
        return found


def _walk(folder: str) -> Iterator[str]:
    if os.path.isfile(folder):
        yield folder
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f not in _SKIPPED)
        yield from (os.path.join(parent, name) for name in sorted(names))
