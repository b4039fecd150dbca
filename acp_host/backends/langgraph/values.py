"""LangGraph's values as JSON. Its own format is binary, in which `redact` would find nothing."""

import dataclasses
import math
import sys
from base64 import b64decode, b64encode
from enum import Enum
from typing import Any, Final

import ormsgpack
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel

# Strict, as a log may have been imported, and so must never say what to import or call.
_SERIALIZER: Final = JsonPlusSerializer(allowed_msgpack_modules=None)
_KEYS: Final = ormsgpack.OPT_NON_STR_KEYS


@dataclasses.dataclass(frozen=True)
class _Extension:
    code: int
    data: bytes


def encode(value: Any) -> Any:
    return _from_bytes(_SERIALIZER.dumps_typed([value])[1])[0]


def decode(encoded: Any) -> Any:
    classes: set[tuple[str, str]] = set()
    data = ormsgpack.packb(_packable(encoded, classes), option=_KEYS)
    return _SERIALIZER.with_msgpack_allowlist(classes).loads_typed(("msgpack", data))


def _from_bytes(data: bytes) -> Any:
    return _plain(ormsgpack.unpackb(data, ext_hook=_Extension, option=_KEYS))


def _plain(value: Any) -> Any:
    match value:
        case _Extension(code, data):
            return {"$": code, "of": _from_bytes(data)}
        case bytes():
            return {"$": "bytes", "blob": b64encode(value).decode()}
        case float() if not math.isfinite(value):
            return {"$": "float", "of": str(value)}
        case list() | tuple():
            return [*map(_plain, value)]
        case dict() if all(type(name) is str and name not in ("$", "blob") for name in value):
            return {name: _plain(item) for name, item in value.items()}
        case dict():
            return {"$": "pairs", "of": _plain([*value.items()])}
    return value


def _packable(value: Any, classes: set[tuple[str, str]]) -> Any:
    """Adds the data classes that it names to `classes`."""
    match value:
        case {"$": int(code), "of": inner}:
            match inner:
                case [str(module), str(name), *_] if _is_data_class(module, name):
                    classes.add((module, name))
            return ormsgpack.Ext(code, ormsgpack.packb(_packable(inner, classes), option=_KEYS))
        case {"$": "bytes", "blob": blob}:
            return b64decode(blob)
        case {"$": "float", "of": text}:
            return float(text)
        case {"$": "pairs", "of": pairs}:
            return {_hashable(name): item for name, item in _packable(pairs, classes)}
        case list():
            return [_packable(item, classes) for item in value]
        case dict():
            return {name: _packable(item, classes) for name, item in value.items()}
    return value


def _hashable(name: Any) -> Any:
    return tuple(map(_hashable, name)) if isinstance(name, list) else name


def _is_data_class(module: str, name: str) -> bool:
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return isinstance(found, type) and (
        issubclass(found, BaseModel | Enum | tuple) or dataclasses.is_dataclass(found)
    )
