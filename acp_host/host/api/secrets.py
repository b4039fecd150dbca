"""Keeping what agents, tools and providers were given in confidence out of what they send back."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Final
from urllib.parse import quote, unquote

from acp_host.codec import Json
from acp_host.conversation.events import objects
from acp_host.host.api.relay_session import MASK, SECRET_NAME
from acp_host.protocol.errors import RpcError

_PUBLIC_NAME: Final = re.compile("USER|LOGNAME|HOSTNAME|LANG|LANGUAGE|LC_.*|.*TERM|.*PATH")
_IN_URL: Final = re.compile(r"://[^/@:\s]*:([^/\s]+)@|[?&][\w-]+=([^&#\s]{8,})")
# A shorter value would hide ordinary words and numbers.
_SHORTEST_SECRET: Final = 4
_SHORTEST_VALUE: Final = 8
_SHORTEST_UNNAMED: Final = 16


def server_settings(servers: Iterable[Json]) -> Iterator[tuple[str, str]]:
    """MCP servers' variables and headers. Some clients give them as an object, not as a list."""
    for server in objects([*servers]):
        for given in (server.get("env"), server.get("headers")):
            pairs = [(pair.get("name"), pair.get("value")) for pair in objects(given)]
            for name, value in given.items() if isinstance(given, dict) else pairs:
                yield str(name), str(value)


class Redactor:
    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._pattern: re.Pattern[str] | None = None

    def add_environment(self, env: Mapping[str, str]) -> None:
        """A key can have any name, so every long value is hidden unless it is plainly none."""
        for name, value in env.items():
            if SECRET_NAME.search(name):
                self._add(value)
            elif not _PUBLIC_NAME.fullmatch(name) and not os.path.isabs(value):
                self._add(value, _SHORTEST_VALUE)
            self._add_from_url(value)

    def add_arguments(self, arguments: Sequence[str]) -> None:
        for before, argument in pairwise(["", *arguments]):
            name, _, value = argument.replace(": ", "=", 1).partition("=")
            if before.startswith("-") and "=" not in before and SECRET_NAME.search(before):
                self._add(argument)
            elif SECRET_NAME.search(name):
                self._add(value)
            self._add_from_url(argument)

    def add_servers(self, servers: Iterable[Json]) -> None:
        for server in objects([*servers]):
            for _, value in server_settings([server]):
                self._add(value)
                self._add_from_url(value)
            arguments = server.get("args")
            self.add_arguments(list(map(str, arguments)) if isinstance(arguments, list) else [])
            self._add_from_url(str(server.get("url")))

    def add_credentials(self, settings: Iterable[tuple[str, str]]) -> None:
        """Add only the variables or headers that could be credentials, by name or by length.

        For text that a model acts on: a server given `MODE=production` may return that word.
        """
        for name, value in settings:
            self.add_arguments([f"{name}={value}"])
            if "://" not in value and not os.path.isabs(value):
                self._add(value, _SHORTEST_UNNAMED)

    def add_payload(self, value: Any) -> None:
        """Every text in what a login or a provider's settings carry."""
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self.add_payload(item)
        elif isinstance(value, str):
            self._add_from_url(value)
            self.add_key(value)

    def add_key(self, value: object) -> None:
        # A short key is a placeholder for a local server, such as "none" or "ollama".
        if isinstance(value, str):
            self._add(value, _SHORTEST_VALUE)

    def clean(self, value: Any) -> Any:
        """A text or JSON value, with every secret in it masked."""
        if isinstance(value, dict):
            return {name: self.clean(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self.clean, value))
        if not isinstance(value, str) or not self._secrets:
            return value
        if self._pattern is None:
            longest_first = sorted(self._secrets, key=len, reverse=True)
            self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        return self._pattern.sub(MASK, value)

    def _add_from_url(self, text: str) -> None:
        for password, parameter in _IN_URL.findall(text):
            self._add(password or parameter)
            self._add(unquote(password or parameter))

    def _add(self, value: str, shortest: int = _SHORTEST_SECRET) -> None:
        # Its parts too: the token of "Bearer TOKEN", or one line of a private key.
        parts = [part for part in value.split() if len(part) >= _SHORTEST_VALUE]
        for secret in (value, *parts) if len(value) >= shortest else ():
            quoted = quote(secret, safe="", errors="replace")
            self._secrets |= {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quoted}
            self._pattern = None


def described(error: BaseException, env: Mapping[str, str] | None = None) -> RpcError:
    """An error for clients and the log. A library's message may quote the key that it was given."""
    if (result := RpcError.describing(error)) is error:
        return result
    secrets = Redactor()
    for name, value in {*os.environ.items(), *(env or {}).items()}:
        secrets.add_key(value if SECRET_NAME.search(name) and not os.path.isabs(value) else None)
        secrets.add_arguments([value] if "://" in value else [])
    return RpcError(result.code, secrets.clean(result.message), result.data)
