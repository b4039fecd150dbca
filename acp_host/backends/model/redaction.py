"""Keeping credentials out of text that providers and tools send back."""

import os.path
from collections.abc import Iterable
from contextlib import suppress
from typing import Final
from urllib.parse import unquote, urlsplit

from acp_host.backends.agent.redaction import Redactor

_SHORTEST_KEY: Final = 8
_SHORTEST_UNNAMED: Final = 16


class Secrets(Redactor):
    """Masks less than `Redactor` would, because a model acts on the tool results that it cleans.

    A server given `MODE=production` must still be able to return that word.
    """

    def add_settings(self, settings: Iterable[tuple[str, str]]) -> None:
        """Add the variables or headers that could be credentials, by name or by length."""
        for name, value in settings:
            self.add_arguments([f"{name}={value}"])
            if "://" in value:
                with suppress(ValueError):
                    self.add(unquote(urlsplit(value).password or ""))
            elif len(value) >= _SHORTEST_UNNAMED and not os.path.isabs(value):
                self.add(value)

    def add(self, value: object) -> None:
        # A short key is a placeholder for a local server, such as "none" or "ollama".
        if isinstance(value, str) and len(value) >= _SHORTEST_KEY:
            self.add_arguments([f"key={value}"])
