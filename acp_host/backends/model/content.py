"""Between content blocks, which ACP and MCP share, and what a model is given."""

import re
from base64 import b64decode
from collections.abc import Iterable
from hashlib import sha256
from html import escape
from typing import Any, Final

from pydantic_ai.messages import BinaryContent

from acp_host.toolkit import Json, dumps_text, objects, text_block

Item = str | BinaryContent

_MEDIA: Final = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_IDENTIFIER_LENGTH: Final = 64


class LeftOut(str):
    """Stands for something that a model cannot be given."""


def to_model(blocks: Any, *, media: bool = True) -> list[Item]:
    return [item for block in objects(blocks) for item in _items(block, media) if item]


def simplest(items: list[Item]) -> str | list[Item]:
    """One string if it is all text: some servers take nothing else."""
    texts = [item for item in items if isinstance(item, str)]
    return "\n".join(texts) if len(texts) == len(items) else items


def _items(block: Json, media: bool) -> Iterable[Item]:
    match block:
        case {"type": "text", "text": str(text)}:
            yield text
        case {"type": "resource_link", "uri": uri}:
            yield f"[{block.get('name', 'link')}]({uri})"
        case {"type": "resource", "resource": {"text": str(text)} as file}:
            yield _file(file, text)
        case {"type": "resource", "resource": {"blob": str(data)} as file}:
            yield from _binary(file, data, media)
        case {"data": str(data)}:
            yield from _binary(block, data, media)
        case _:
            yield dumps_text(block)


def _binary(file: Json, encoded: str, media: bool) -> Iterable[Item]:
    media_type = str(file.get("mimeType") or "unknown type").partition(";")[0].strip().lower()
    media_type = media_type.replace("image/jpg", "image/jpeg")
    name = str(file.get("uri") or "An attachment")[:200]
    try:
        data = b64decode("".join(encoded.split()), validate=True)
        if media_type not in _MEDIA:
            yield _file(file, data.decode("utf-8-sig"))
            return
    except ValueError:
        data = b""
    if not data or not media:
        yield LeftOut(f"[{name} ({media_type}) is left out: the model cannot read it.]")
        return
    if "blob" in file:
        yield f"{name}:"
    yield BinaryContent(data, media_type=media_type)


def _file(file: Json, text: str) -> str:
    return f'<file uri="{escape(str(file.get("uri", "")))}">\n{text}\n</file>'


def to_block(item: object) -> Json:
    if not isinstance(item, BinaryContent):
        return text_block(item if isinstance(item, str) else str(getattr(item, "url", item)))
    if item.is_image:
        return {"type": "image", "mimeType": item.media_type, "data": item.base64}
    file = {"uri": f"urn:file:{item.identifier}", "mimeType": item.media_type, "blob": item.base64}
    return {"type": "resource", "resource": file}


def identifier(text: str) -> str:
    """A tool name or call ID that every provider takes. Different texts stay different."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", text)
    if safe == text and 0 < len(safe) <= _IDENTIFIER_LENGTH:
        return safe
    return f"{safe[: _IDENTIFIER_LENGTH - 7]}_{sha256(text.encode()).hexdigest()[:6]}"
