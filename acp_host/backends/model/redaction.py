"""Keeping credentials out of text that providers and tools send back."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath
from typing import Any, Final
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_MASK: Final = "[redacted]"
_SECRET_NAME: Final = re.compile("key|token|secret|pass|auth|cred|cookie", re.IGNORECASE)
# Anything shorter is too likely to be an ordinary word, which must reach the model unchanged.
_SHORTEST: Final = 6
_SHORTEST_UNNAMED: Final = 16


class Secrets:
    def __init__(self) -> None:
        self._values: set[str] = set()

    def add(self, value: object) -> None:
        if isinstance(value, str) and len(value := value.strip()) >= _SHORTEST:
            self._values |= {value, quote(value, safe=""), json.dumps(value)[1:-1]}

    def add_settings(self, settings: Iterable[tuple[str, str]]) -> None:
        """Add the variables or headers that could be credentials, by name or by length."""
        for name, value in settings:
            is_path = PurePath(value).is_absolute()
            if "://" in value and not _SECRET_NAME.search(name):
                self.add_url(value)
            elif _SECRET_NAME.search(name) or (len(value) >= _SHORTEST_UNNAMED and not is_path):
                self.add(value)
                self.add(re.sub(r"(?i)^(bearer|basic|token) ", "", value))

    def add_url(self, url: str) -> None:
        with suppress(ValueError):
            parts = urlsplit(url)
            self.add(parts.password)
            self.add(unquote(parts.password or ""))
            self.add_settings(parse_qsl(parts.query))

    def scrub(self, text: str) -> str:
        for value in sorted(self._values, key=len, reverse=True):
            text = text.replace(value, _MASK)
        return text

    def scrub_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.scrub(name): self.scrub_json(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self.scrub_json, value))
        return self.scrub(value) if isinstance(value, str) else value
