"""Who gets in: the Host, Origin and token checks, and the limits on connections."""

import asyncio
import ipaddress
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from acp_host.host.api.caller import Caller
from acp_host.host.host import Host
from acp_host.locations import default_database, is_loopback
from acp_host.store import tokens
from acp_host.store.database import Location
from acp_host.store.errors import StoreError
from acp_host.tasks import logger

Authenticate = Callable[[str], Awaitable[Caller | None]]
Credential = Callable[[HTTPConnection], str | None]

# A browser cannot set a WebSocket's headers, so it offers its token as a subprotocol.
BEARER_SUBPROTOCOL: Final = "bearer."
_RECHECK_TIMEOUT: Final = 10.0
_DEFAULT_PORTS: Final = {"http": ":80", "https": ":443"}


class Refusal(Exception):
    """Answered with this HTTP status. The message never repeats what the client sent."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Limits:
    """What one server allows."""

    max_message_bytes: int = 16 * 1024 * 1024
    max_connections: int = 2000
    max_user_connections: int = 200


@dataclass(eq=False, slots=True)
class Visitor:
    """An authenticated caller, on one request or connection."""

    caller: Caller
    token: str = field(repr=False)
    revoked: asyncio.Event = field(default_factory=asyncio.Event)


def bearer_token(request: HTTPConnection) -> str | None:
    """From the Authorization header or a WebSocket subprotocol. Not from the URL: logs keep it."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    offered = (p for p in request.scope.get("subprotocols", ()) if p.startswith(BEARER_SUBPROTOCOL))
    return next(offered, "").removeprefix(BEARER_SUBPROTOCOL)


def default_root() -> Path:
    """The current directory, unless that would lay open the whole of the user's home."""
    here = Path.cwd()
    if not Path.home().resolve().is_relative_to(here):
        return here
    workspace = default_database().with_name("workspace")
    workspace.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    workspace.mkdir(mode=0o700, exist_ok=True)
    return workspace


def checked_roots(roots: Iterable[Location]) -> tuple[Path, ...]:
    if isinstance(roots, str | os.PathLike):  # a string's "/" would be a root of its own
        roots = [roots]
    found = tuple(Path(root).expanduser().resolve() for root in roots)
    for root in found:
        if not root.is_dir():
            raise ValueError(f"The root {root} is not a directory")
    return found


def host_name(authority: str) -> str:
    """The name in a Host header, in a URL or alone. Empty if there is none."""
    try:
        name = urlsplit(authority if "://" in authority else f"//{authority}").hostname
    except ValueError:
        return ""
    return (name or "").removesuffix(".")


def checked_origin(text: str) -> str:
    """An origin as a browser spells it."""
    url = urlsplit(text.strip().lower())
    if not (url.scheme and url.hostname) or url.path.strip("/") or "*" in text:
        raise ValueError(f"{text!r} is not an origin, such as https://app.example.com")
    return f"{url.scheme}://{url.netloc.removesuffix(_DEFAULT_PORTS.get(url.scheme, ''))}"


def check_encrypted(request: HTTPConnection) -> None:
    address = (request.scope.get("server") or [""])[0]
    with suppress(ValueError):  # a unix socket, or a test's client
        ipaddress.ip_address(address)
        if request.scope["scheme"] not in ("https", "wss") and not is_loopback(address):
            raise Refusal(403, "This server takes plain HTTP only on loopback. Use HTTPS")


class Sites:
    """The names that this server answers to, and the web pages that may use it."""

    def __init__(self, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._hosts = {"localhost", *(host_name(host.strip()) for host in hosts)} - {""}
        self.origins = {checked_origin(origin) for origin in origins}

    def check_host(self, request: HTTPConnection) -> None:
        name = host_name(request.headers.get("host", ""))
        if name not in self._hosts and "*" not in self._hosts:
            try:
                ipaddress.ip_address(name)  # DNS rebinding needs a name
            except ValueError:
                why = "This server does not answer to that host name. Its operator can allow it"
                raise Refusal(403, why) from None

    def check_origin(self, request: HTTPConnection) -> None:
        origin = request.headers.get("origin")
        if origin is None or origin in self.origins:
            return
        scheme = "https" if request.scope["scheme"] in ("https", "wss") else "http"
        if origin != f"{scheme}://{request.headers['host']}":
            raise Refusal(403, "Pages from that origin may not use this server")


class Guard:
    def __init__(
        self,
        host: Host,
        authenticate: Authenticate | None,
        credential: Credential,
        roots: tuple[Path, ...],
        limits: Limits,
        recheck: float | None,
    ) -> None:
        self.host = host
        self.credential = credential
        self.roots = roots
        self.limits = limits
        self._custom = authenticate
        self._recheck = recheck or (60.0 if authenticate else 1.0)
        self._connected: set[Visitor] = set()
        self._by_name: Counter[str] = Counter()
        self._watching: asyncio.Task[None] | None = None

    async def authenticate(self, token: str) -> Caller | None:
        if self.host.stopping:  # which also ends the viewer's live pages
            raise StoreError("The host is stopping")
        if self._custom is None:
            found = await self.host.store.reading(lambda conn: tokens.find(conn, token))
            return None if found is None else Caller(found.name, found.role, self.roots)
        caller = await self._custom(token)
        if not caller:
            return None
        roots = self.roots if caller.roots is None else caller.roots
        return replace(caller, roots=roots, local=False)

    async def identify(self, request: HTTPConnection) -> Visitor:
        token = self.credential(request)
        if not token:
            raise Refusal(401, "Send a token, as the header Authorization: Bearer TOKEN")
        caller = await self.authenticate(token)
        if caller is None:
            raise Refusal(401, "The token is unknown or has been revoked")
        return Visitor(caller, token)

    @contextmanager
    def admitted(self, visitor: Visitor) -> Iterator[None]:
        """Count a connection against the limits, and watch for its token to be revoked."""
        name, limits = visitor.caller.name, self.limits
        if self.host.stopping or self.host.draining:
            raise Refusal(503, "The host is stopping")
        if self._by_name[name] >= limits.max_user_connections:
            raise Refusal(429, f"One user may have {limits.max_user_connections} connections")
        if len(self._connected) >= limits.max_connections:
            raise Refusal(
                503, f"This server is at its limit of {limits.max_connections} connections"
            )
        self._connected.add(visitor)
        self._by_name[name] += 1
        if self._watching is None or self._watching.done():
            self._watching = self.host.tasks.spawn(self._watch())
        try:
            yield
        finally:
            self._connected.discard(visitor)
            self._by_name[name] -= 1
            if not self._by_name[name]:
                del self._by_name[name]

    async def _watch(self) -> None:
        while self._connected:
            await asyncio.sleep(self._recheck)
            latest = await self._ask_again({visitor.token for visitor in self._connected})
            for visitor in self._connected:
                # A change of role or roots counts too, since a connection keeps its first caller.
                if latest.get(visitor.token, visitor.caller) != visitor.caller:
                    visitor.revoked.set()

    async def _ask_again(self, given: Collection[str]) -> dict[str, Caller | None]:
        """News of these tokens. An outage is none: clients stay while a database restarts."""
        latest: dict[str, Caller | None] = {}
        if self._custom is None:
            with suppress(StoreError):
                invalid = await self.host.store.reading(lambda c: tokens.invalid_among(c, given))
                latest = dict.fromkeys(invalid)
            return latest
        for token in given:
            try:
                async with asyncio.timeout(_RECHECK_TIMEOUT):
                    latest[token] = await self.authenticate(token)
            except Exception as error:  # its message may quote the token
                logger.warning("Could not check a token again: %s", type(error).__name__)
        return latest
