"""JSON, and the only module that imports orjson."""

import json
from typing import Any

import orjson

Json = dict[str, Any]

MAX_DEPTH = 200
_ORJSON_DEPTH = 254
_BEGINS_NO_VALUE = bytes(set(range(256)) - set(b",[{"))
_WORTH_COUNTING = 65_536  # bytes; beyond them, serializing again is quicker than counting brackets


def loads(data: bytes | str) -> Any:
    """Parse JSON, raising ValueError. Half a surrogate pair becomes U+FFFD."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
        try:
            lenient = json.loads(data.decode() if isinstance(data, bytes) else data)
            return orjson.loads(dumps(lenient))
        except RecursionError, TypeError:
            raise error from None


def loads_as_javascript(data: bytes) -> Any:
    """Parse what JSON.parse would: half a surrogate pair stays, and so can meet its other half."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            return json.loads(data.decode(errors="replace"))
        except RecursionError as error:
            raise ValueError(error) from None


def dumps(value: Any) -> bytes:
    """Serialize JSON, raising TypeError. Half a surrogate pair becomes U+FFFD."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        if "surrogate" not in str(error):
            raise
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return orjson.dumps(orjson.loads(well_formed(text)))


def dumps_text(value: Any) -> str:
    return dumps(value).decode()


def dumps_each(texts: list[str]) -> list[bytes]:
    """Serialize many strings, repairing in place any that hold half a surrogate pair."""
    try:
        return list(map(orjson.dumps, texts))
    except orjson.JSONEncodeError:
        texts[:] = map(well_formed, texts)
        return list(map(orjson.dumps, texts))


def dumps_within(value: Any, depth: int = MAX_DEPTH) -> bytes:
    """Serialize a value, raising ValueError unless it is JSON nested at most `depth` deep.

    The limit leaves room for the envelopes that the value is later put in.
    """
    data = _checked(value)
    is_long = len(data) > _WORTH_COUNTING
    if is_long or (len(data) > 2 * depth and data.count(b"[") + data.count(b"{") > depth):
        for _ in range(_ORJSON_DEPTH - depth):
            value = [value]
        _checked(value)
    return data


def is_within_depth(value: Any) -> bool:
    try:
        return bool(dumps_within(value))
    except ValueError:
        return False


def _checked(value: Any) -> bytes:
    try:
        return dumps(value)
    except (TypeError, RecursionError) as error:
        deep = "ecursion" in str(error)
        reason = f"nested more than {MAX_DEPTH} levels deep" if deep else f"not JSON: {error}"
        raise ValueError(f"The value is {reason}") from None


def holds_more_values(data: bytes, limit: int) -> bool:
    """Whether JSON has too many values, without parsing it. An empty list or object counts two."""

    def values(structure: bytes) -> int:
        return 1 + len(structure.translate(None, _BEGINS_NO_VALUE))

    if values(data) <= limit:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * limit:  # a name and a string for each
        return True
    return values(b"".join(unescaped.split(b'"')[::2])) > limit


def well_formed(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def storable(value: str) -> str:
    """Text for a column. PostgreSQL refuses NUL; the JSON in the log still has it."""
    return value.replace("\0", "\ufffd")
