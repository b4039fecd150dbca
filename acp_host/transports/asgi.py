"""The ASGI app: ACP at /acp, with /health, /metrics and the viewer beside it."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Final

from prometheus_client.exposition import choose_encoder
from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route, Router, WebSocketRoute
from starlette.types import Receive, Scope, Send

from acp_host.guard import (
    Authenticate,
    Credential,
    Guard,
    Limits,
    Refusal,
    Sites,
    bearer_token,
    check_encrypted,
    checked_roots,
    default_root,
)
from acp_host.host.control.control import Control
from acp_host.host.host import Host
from acp_host.store.database import Location
from acp_host.store.errors import StoreError
from acp_host.tasks import logger
from acp_host.transports.api import Api
from acp_host.transports.metrics import Metrics
from acp_host.transports.streamable import CONNECTION_HEADER, SESSION_HEADER, Streamable
from acp_host.transports.websocket import serve_websocket
from acp_host.viewer.app import create_app as create_viewer

_HEALTH_TIMEOUT: Final = 5.0
_NOT_RUNNING: Final = (
    "The host is not running. It may be stopping; if this app is mounted in another, "
    "that one must enter this one's lifespan"
)


class App:
    """Serves a host to remote clients. Run it with an ASGI server, or mount it in your own app.

    A mounted app gets no lifespan events, so give yours `lifespan=app.lifespan`.

    `authenticate` turns a token into a `Caller`, or None to refuse it; the default takes the
    tokens of `acp-host token`. It is asked again about open connections every `recheck` seconds.
    `credential` finds the token in a request. `roots` are the directories that callers may work
    in. `hosts` are the server's names other than localhost, and `origins` the other sites whose
    pages may connect. Beyond loopback it refuses plain HTTP, unless that is `encrypted_elsewhere`.
    """

    def __init__(
        self,
        host: Host,
        *,
        authenticate: Authenticate | None = None,
        credential: Credential = bearer_token,
        recheck: float | None = None,
        roots: Iterable[Location] | None = None,
        hosts: Iterable[str] = (),
        origins: Iterable[str] = (),
        limits: Limits | None = None,
        viewer: bool = True,
        encrypted_elsewhere: bool = False,
    ) -> None:
        self.host, host.backend.is_served = host, True
        self.roots = checked_roots([default_root()] if roots is None else roots)
        self.limits = limits or Limits()
        self._encrypted_elsewhere = encrypted_elsewhere
        control = Control(host.store, host)
        self._sites = Sites(hosts, origins)
        self._guard = Guard(host, authenticate, credential, self.roots, self.limits, recheck)
        self._metrics = Metrics(host)
        self._streamable = Streamable(self._guard, self._metrics)
        acp = CORSMiddleware(
            self._acp,
            allow_origins=sorted(self._sites.origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["Authorization", CONNECTION_HEADER, SESSION_HEADER],
            allow_credentials=True,  # the TypeScript SDK always asks to send them
            expose_headers=[CONNECTION_HEADER],
        )
        routes: list[BaseRoute] = [
            Route("/acp", acp),
            WebSocketRoute("/acp", acp),
            Route("/health", self._health),
            Route("/metrics", self._scrape),
            *Api(self._guard, self._sites, control).routes,
        ]
        if viewer:
            self._viewer = create_viewer(host.store, self._guard.authenticate, control)
            routes.append(Mount("/", self._view))
        self._router = Router(routes, lifespan=self.lifespan)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Run the host. Not needed if you enter the host yourself."""
        async with self.host:
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._router(scope, receive, send)
            return
        async with self._refusing(scope, receive, send):
            self._sites.check_host(HTTPConnection(scope))
            if not (self._encrypted_elsewhere or scope["path"].endswith("/health")):
                check_encrypted(HTTPConnection(scope))
            if self.host.stopping:
                raise Refusal(503, _NOT_RUNNING)
            await self._router(scope, receive, send)

    async def _acp(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        # Here too, inside the CORS middleware, so that an allowed page can read the refusal.
        async with self._refusing(scope, receive, send):
            self._sites.check_origin(request)
            visitor = await self._guard.identify(request)
            if scope["type"] == "websocket":
                await serve_websocket(self._guard, self._metrics, visitor, scope, receive, send)
            else:
                with suppress(ClientDisconnect, OSError):
                    await self._streamable.serve(Request(scope, receive), visitor, send)

    async def _view(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The viewer reads a bearer token, so an embedder's cookie or header becomes one.
        if token := self._guard.credential(HTTPConnection(scope)):
            scope = dict(scope)
            MutableHeaders(scope=scope)["Authorization"] = f"Bearer {token}"
        await self._viewer(scope, receive, send)

    async def _health(self, request: Request) -> Response:
        if self.host.draining:
            return JSONResponse({"status": "draining"}, 503)
        # Not cancelled with the request: a thread that waits for the database cannot be.
        probing = self.host.tasks.spawn(self.host.store.is_reachable())
        await asyncio.wait([probing], timeout=_HEALTH_TIMEOUT)
        if probing.done() and not probing.cancelled() and probing.result():
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "the database is unavailable"}, 503)

    async def _scrape(self, request: Request) -> Response:
        if (await self._guard.identify(request)).caller.role == "user":
            raise Refusal(403, "Metrics need an auditor's or an admin's token")
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), media_type=media_type)

    @asynccontextmanager
    async def _refusing(self, scope: Scope, receive: Receive, send: Send) -> AsyncIterator[None]:
        try:
            yield
            return
        except StoreError as error:
            logger.warning("Refused a request: %s", error)
            status, why = 503, "The database is unavailable"
        except Refusal as refusal:
            status, why = refusal.status, str(refusal)
        self._metrics.refused.labels(status).inc()
        extensions = scope.get("extensions") or ()
        if scope["type"] == "http" or "websocket.http.response" in extensions:
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
            headers |= {"Retry-After": "1"} if status == 503 and self.host.draining else {}
            await PlainTextResponse(f"{why}\n", status, headers)(scope, receive, send)
        else:
            await send({"type": "websocket.close"})
