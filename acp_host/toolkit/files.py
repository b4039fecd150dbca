"""`fs/*` from the disk, for when no attached client serves it."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Final

from acp_host.codec import Json
from acp_host.protocol.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    NOT_FOUND,
    RpcError,
    method_not_found,
)
from acp_host.store.sqlite import is_database_file

MAX_FILE_BYTES: Final = 32 * 1024 * 1024


def serve_file(method: str, params: Json, roots: Sequence[str]) -> Json:
    if method not in ("fs/read_text_file", "fs/write_text_file"):
        raise method_not_found(method)
    path = path_inside(params.get("path"), roots)
    try:
        if path.exists() and not path.is_file():
            raise RpcError(INVALID_PARAMS, f"{path} is not a regular file")
        return _read(path, params) if method == "fs/read_text_file" else _write(path, params)
    except FileNotFoundError:
        raise RpcError(NOT_FOUND, f"There is no file {path}", {"uri": path.as_uri()}) from None
    except UnicodeDecodeError:
        raise RpcError(INVALID_PARAMS, f"{path} is not UTF-8 text") from None
    except OSError as error:
        raise RpcError(INTERNAL_ERROR, f"Cannot use {path}: {error.strerror}") from None


def path_inside(given: object, roots: Sequence[str]) -> Path:
    """The real path, if a session with these directories may use it."""
    if isinstance(roots, str):  # one of its characters would be "/"
        raise TypeError("The roots must be a list of directories")
    given = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(given, str) or not os.path.isabs(given) or "\0" in given:
        raise RpcError(INVALID_PARAMS, "The path must be absolute")
    path = Path(os.path.realpath(given))
    if not any(
        path.is_relative_to(os.path.realpath(root)) for root in filter(os.path.isabs, roots)
    ):
        raise RpcError(INVALID_PARAMS, f"{given} is outside the session's directories")
    if is_database_file(path):
        raise RpcError(INVALID_PARAMS, f"{path} belongs to the host's own database")
    return path


def _read(path: Path, params: Json) -> Json:
    line, limit = params.get("line") or 1, params.get("limit")
    if not all(type(number) is int and number >= 0 for number in (line, limit or 0)):
        raise RpcError(INVALID_PARAMS, "The line and the limit must be whole numbers")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise RpcError(INVALID_PARAMS, f"{path} is over the {MAX_FILE_BYTES}-byte limit")
    with path.open(encoding="utf-8", newline="") as file:
        end = None if limit is None else line - 1 + limit
        return {"content": "".join(islice(file, line - 1, end))}


def _write(path: Path, params: Json) -> Json:
    if not isinstance(params.get("content"), str):
        raise RpcError(INVALID_PARAMS, "The content must be a string")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(params["content"].encode())
    return {}
