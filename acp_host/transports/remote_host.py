"""Reaching a host elsewhere. Its token goes to that address alone, and never in the clear."""

import asyncio
import random
from time import monotonic
from typing import Any, Final
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from acp_host.codec import dumps, loads
from acp_host.locations import is_loopback
from acp_host.protocol import reconnecting

_SCHEMES: Final = {"http": "", "https": "s", "ws": "", "wss": "s"}
_LONGEST_PAUSE: Final = 1.0
_TIMEOUT: Final = 60.0


class RemoteError(Exception):
    """The host could not be reached, or the connection ended early."""


class UnreachableError(RemoteError):
    """Nothing was sent."""


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class RemoteHost:
    def __init__(self, text: str, token: str, encrypted_elsewhere: bool) -> None:
        """Raises ValueError for a URL that is unfit, and never repeats it."""
        try:
            url = urlsplit(text.strip())
            usable = url.scheme in _SCHEMES and url.hostname and url.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise ValueError("give the host's URL, such as https://agents.example.com/acp")
        if "@" in url.netloc or url.query:
            raise ValueError("the URL takes no password or query; put the token in ACP_HOST_TOKEN")
        self._is_nearby = is_loopback(url.hostname)
        self._is_safe = bool(_SCHEMES[url.scheme]) or self._is_nearby or encrypted_elsewhere
        self._rest = f"{_SCHEMES[url.scheme]}://{url.netloc}{url.path.rstrip('/') or '/acp'}"
        self._token = token

    def _headers(self) -> dict[str, str]:
        if not self._is_safe:
            raise UnreachableError(
                "With that URL the token would travel in the clear. Use https, or give "
                "--encrypted-elsewhere if a VPN or a tunnel protects it"
            )
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            raise UnreachableError("Set ACP_HOST_TOKEN to a token from `acp-host token create`")
        return {"Authorization": f"Bearer {self._token}"}

    async def connect(self, deadline: float, is_first: bool) -> ClientConnection:
        """Tries until the `deadline`. At first only a host that asks for it is waited for."""
        url, pause = f"ws{self._rest}", 0.05
        while True:
            try:
                return await _Connect(
                    url,
                    additional_headers=self._headers() | {reconnecting.HEADER: "1"},
                    compression=None,
                    max_size=None,
                    ping_timeout=120,
                    close_timeout=2,
                    proxy=None if self._is_nearby else True,
                )
            except InvalidStatus as error:
                response = error.response
                why = _refusal(url, response.status_code, bytes(response.body))
                may_pass = (
                    "Retry-After" in response.headers
                    if is_first
                    else response.status_code not in (401, 403)
                )
            except (OSError, ImportError, ValueError, WebSocketException) as error:
                why, may_pass = f"Cannot connect to {url}: {error}", not is_first
            if not may_pass or monotonic() >= deadline:
                raise UnreachableError(why)
            is_first, pause = False, min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(random.uniform(pause / 2, pause))  # or all would return at once

    def call(self, path: str, body: Any = None) -> Any:
        """One request of the HTTP API, which is beside the ACP endpoint."""
        from http.client import HTTPException
        from urllib import request as http

        url = f"http{self._rest.removesuffix('/acp')}/api/{path}"
        opener = http.OpenerDirector()  # with no handler that follows a redirect
        proxies = http.ProxyHandler({} if self._is_nearby else None)
        for handler in (proxies, http.HTTPHandler(), http.HTTPSHandler()):
            opener.add_handler(handler)
        headers = self._headers() | {"Content-Type": "application/json"}
        try:
            sent = http.Request(url, None if body is None else dumps(body), headers)
            with opener.open(sent, timeout=_TIMEOUT) as response:
                if response.status != 200:
                    raise RemoteError(_refusal(url, response.status, response.read()))
                return loads(response.read())
        except (OSError, ValueError, HTTPException) as error:
            raise RemoteError(f"Cannot use {url}: {getattr(error, 'reason', error)}") from None


def _refusal(url: str, status: int, body: bytes) -> str:
    return f"{url} answered {status}: {body[:400].decode(errors='replace').strip()}"
