"""The viewer as a Starlette application. It works under any prefix, and no GET changes anything."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Final
from urllib.parse import parse_qsl, quote

import anyio
from starlette.applications import Starlette
from starlette.datastructures import ImmutableMultiDict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    RedirectResponse,
    Response,
    StreamingResponse,
)
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from acp_host.codec import dumps
from acp_host.guard import Authenticate, Refusal, Sites, bearer_token
from acp_host.host.api.caller import Caller
from acp_host.host.control.control import Control, ControlError
from acp_host.store.errors import StoreError
from acp_host.store.store import Store
from acp_host.viewer import acting, pages, usage
from acp_host.viewer.login import Logins
from acp_host.viewer.pages import Changes
from acp_host.viewer.rendering import asset, link, templates
from acp_host.viewer.visit import Visit

Refresh = Callable[[int | None, Visit], Changes]
Action = Callable[[Control, Caller, acting.Form], Awaitable[None]]

logger = logging.getLogger(__name__)

HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src data:; media-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # "no-referrer" would blank the login form's Origin
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
}
_ASSETS: Final = {"viewer.css": "text/css", "viewer.js": "text/javascript"}
_OWN_PAGE: Final = re.compile(r"\./(session|message|usage|waiting)?(\?[!-~]*)?")
MAX_STREAMS: Final = 50  # of one user, since each asks the database every second
_MAX_LOGIN: Final = 16 * 1024
_MAX_ACTION: Final = 1024 * 1024
_RECHECK: Final = 1.0  # seconds that a quiet stream goes without asking about its token
_KEEP_ALIVE: Final = 2.0  # a page that hears nothing for much longer says so
_LONGEST_PAUSE: Final = 2.0
_SESSION_PAUSE: Final = 0.1
_LIST_PAUSE: Final = 1.0
_LOGIN_ENDED: Final = "Your login has ended: its token was revoked, or the server was restarted."
_NOT_ACCEPTED: Final = "The credentials that came with this request are unknown, or have expired."


def create_app(
    store: Store, authenticate: Authenticate, control: Control | None = None
) -> Starlette:
    """`store` must be open while requests arrive. `app.state.logins` is its `Logins`."""
    viewer = _Viewer(store, Logins(authenticate), control or Control(store))
    app = Starlette(
        routes=[
            Route("/", partial(viewer.page, pages.index)),
            Route("/session", partial(viewer.page, pages.session)),
            Route("/usage", partial(viewer.page, usage.page)),
            Route("/waiting", partial(viewer.page, acting.page)),
            Route("/live-waiting", partial(viewer.live, pages.waiting_changes, _LIST_PAUSE)),
            *(
                Route(f"/{action.__name__}", partial(viewer.act, action), methods=["POST"])
                for action in (acting.answer, acting.stop, acting.prompt)
            ),
            Route("/who", viewer.who),
            Route("/message", viewer.message),
            Route("/live-list", partial(viewer.live, pages.list_changes, _LIST_PAUSE)),
            Route("/live-session", partial(viewer.live, pages.session_changes, _SESSION_PAUSE)),
            Route("/login", viewer.log_in, methods=["GET", "POST"]),
            Route("/logout", viewer.log_out, methods=["POST"]),
            *(Route(f"/{name}", partial(_asset, name)) for name in _ASSETS),
        ],
        exception_handlers=dict.fromkeys((HTTPException, StoreError), viewer.failure),
    )
    app.router.redirect_slashes = False
    app.state.logins = viewer.logins
    return app


class _Viewer:
    def __init__(self, store: Store, logins: Logins, control: Control) -> None:
        self._control = control
        self._store = store
        self.logins = logins
        self._streams: Counter[str] = Counter()

    async def page(self, render: Callable[[Visit], str], request: Request) -> Response:
        return HTMLResponse(await self._read(request, render), headers=HEADERS)

    async def message(self, request: Request) -> Response:
        address, choice = await self._read(request, pages.message)
        return (
            HTMLResponse(choice, 300, HEADERS)
            if choice
            else RedirectResponse(address, 303, HEADERS)
        )

    async def act(self, action: Action, request: Request) -> Response:
        """The caller is checked first, so that no stranger's form is read."""
        _check_site(request)
        caller = await self._caller(request)
        form = await _form(request, _MAX_ACTION)
        back = (
            f"{link('session', id=form['session'])}#controls"
            if form.get("session")
            else link("waiting")
        )
        try:
            await action(self._control, caller, form)
        except ControlError as error:
            request.state.viewer_typed = form.get("text", "")
            raise pages.NotDone(error.status, f"{str(error).removesuffix('.')}.", back) from None
        return RedirectResponse(back, 303, HEADERS)

    async def who(self, request: Request) -> Response:
        """For an open page, since another tab may have logged in as someone else."""
        return JSONResponse((await self._caller(request)).name, headers=HEADERS)

    async def live(self, refresh: Refresh, pause: float, request: Request) -> Response:
        resumed = request.headers.get("last-event-id", "")
        seen = int(resumed) if re.fullmatch("[0-9]{1,10}", resumed) else None
        name, first = await self._read(request, lambda v: (v.caller.name, refresh(seen, v)))
        if request.query_params.get("as", name) != name:
            raise HTTPException(409, "This page was opened by another user.")
        if self._streams[name] >= MAX_STREAMS:
            raise HTTPException(429, f"One user may watch {MAX_STREAMS} pages at once.")
        headers = HEADERS | {"X-Accel-Buffering": "no"}
        events = self._events(request, name, refresh, pause, first)
        body = events if request.method == "GET" else ()
        return _Events(body, headers=headers, media_type="text/event-stream")

    async def log_in(self, request: Request) -> Response:
        if request.method != "POST":
            return RedirectResponse("./", 303, HEADERS)
        form = await _form(request)
        back = form["next"] if _OWN_PAGE.fullmatch(form.get("next", "")) else "./"
        response = RedirectResponse(back, 303, HEADERS)
        if await self.logins.log_in(request, response, form.get("token", "").strip()):
            return response
        return _login_page(back, "That token is unknown, or has been revoked.")

    async def log_out(self, request: Request) -> Response:
        await _form(request)
        response = RedirectResponse("./", 303, HEADERS)
        self.logins.log_out(request, response)
        return response

    async def _read[T](self, request: Request, read: Callable[[Visit], T]) -> T:
        """The only way to the database, so that nothing is read for an unchecked caller."""
        caller, database = await self._caller(request), self._store.database
        rest = request.query_params, not bearer_token(request), self._control
        return await self._store.reading(lambda conn: read(Visit(database, conn, caller, *rest)))

    async def _caller(self, request: Request) -> Caller:
        if (caller := await self.logins.caller(request)) is None:
            raise HTTPException(401)
        request.state.viewer_caller = caller
        return caller

    async def failure(self, request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            logger.error("The viewer could not read the database: %s", error)
            error = HTTPException(503, "The database could not be read. The host's log says why.")
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        if error.status_code == 401 and not bearer_token(request):
            query = quote(request.scope["query_string"], safe="%&=+")
            ended = _LOGIN_ENDED if self.logins.has_ticket(request) else ""
            return _login_page(f"./{path.rpartition('/')[2]}?{query}".rstrip("?"), ended)
        if error.status_code == 401:  # the form could do nothing about it
            error = HTTPException(401, _NOT_ACCEPTED, {"WWW-Authenticate": "Bearer"})
        caller = getattr(request.state, "viewer_caller", None)
        if caller is None and error.status_code in (404, 405):
            with suppress(HTTPException, StoreError):
                caller = await self.logins.caller(request)
        page = templates.get_template("error.html").render(
            caller=caller,
            may_log_out=not bearer_token(request),
            error=error,
            typed=getattr(request.state, "viewer_typed", None),
            root="../" * (path.count("/") - 1) or "./",
        )
        return HTMLResponse(page, error.status_code, HEADERS | dict(error.headers or {}))

    @contextmanager
    def _counted(self, name: str) -> Iterator[None]:
        self._streams[name] += 1
        try:
            yield
        finally:
            self._streams -= Counter([name])

    async def _events(
        self, request: Request, name: str, refresh: Refresh, pause: float, changes: Changes
    ) -> AsyncIterator[bytes]:
        """Ends without a word once access is gone: the browser then asks again, and is told."""
        sent, last_sent, took = set[str](), monotonic(), 0.0
        with self._counted(name), self._store.watcher.subscribe(own_writes=True) as writes:
            yield b"retry: 1000\n\n"
            while True:
                fresh = [*changes.items, *(html for html in changes.fixtures if html not in sent)]
                if fresh:
                    yield b"id: %d\ndata: %b\n\n" % (changes.seen, dumps("".join(fresh)))
                    sent, last_sent = set(changes.fixtures) or sent, monotonic()
                elif monotonic() - last_sent > _KEEP_ALIVE:
                    yield b"event: alive\ndata:\n\n"
                    last_sent = monotonic()
                # Watching must leave most of the process to the agents that it hosts.
                await anyio.sleep(max(pause, min(4 * took, _LONGEST_PAUSE)))
                started = monotonic()
                while (left := started + _RECHECK - monotonic()) > 0:
                    written = await writes.wait(left)
                    if written is None or changes.session is None or changes.session in written:
                        break
                started = monotonic()
                try:
                    changes = await self._read(request, partial(refresh, changes.seen))
                except HTTPException, StoreError:
                    return
                took = monotonic() - started


class _Events(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except asyncio.CancelledError:
            # A server that is stopping cancels the stream, and would log that as a failure.
            await send({"type": "http.response.body"})


async def _asset(name: str, request: Request) -> Response:
    return Response(asset(name), headers=HEADERS, media_type=_ASSETS[name])


async def _form(request: Request, limit: int = _MAX_LOGIN) -> acting.Form:
    _check_site(request)
    body = await read_body(request, limit)
    return ImmutableMultiDict(parse_qsl(body.decode(errors="replace")))


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"That is over the limit of {limit:,} bytes.")
    return bytes(body)


def _check_site(request: Request) -> None:
    if _from_another_site(request):
        raise HTTPException(403, "Another site may not act for you here.")


def _from_another_site(request: Request) -> bool:
    # The browser's own word holds even behind a proxy, but it gives none over plain HTTP.
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("none", "same-origin")
    try:
        Sites((), ()).check_origin(request)
    except Refusal:
        return True
    return False


def _login_page(back: str, problem: str) -> Response:
    page = templates.get_template("login.html").render(caller=None, back=back, problem=problem)
    return HTMLResponse(page, 401, HEADERS | {"WWW-Authenticate": "Bearer"})
