"""The viewer on its own, for the user of this machine."""

import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Final

import uvicorn
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Router
from starlette.types import Receive, Scope, Send

from acp_host.guard import Refusal, Sites
from acp_host.host.api.caller import Caller
from acp_host.host.control.control import Control, Wake
from acp_host.locations import viewer_address, write_privately
from acp_host.store.store import Store
from acp_host.viewer.app import create_app
from acp_host.viewer.login import login_link

_CLOSING: Final = 5  # seconds


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ctrl-C is the normal way to stop, so it is not raised again."""
        self.force_exit, self.should_exit = self.should_exit, True


async def serve(
    db: str | None, listener: socket.socket, wake: Wake, ready: Callable[[str, str], None]
) -> None:
    """Serve until a signal. `ready` is given a link that logs in, and one that does so once."""
    token, user, sites = secrets.token_urlsafe(32), Caller.this_user(), Sites((), ())
    # A cookie goes to every port of its host, but only to paths that begin with its own.
    prefix = f"/{secrets.token_urlsafe(9)}"

    async def authenticate(given: str) -> Caller | None:
        # Refusing everyone at the end is what closes the live streams.
        right = secrets.compare_digest(given.encode(), token.encode())
        return user if right and not server.should_exit else None

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            sites.check_host(HTTPConnection(scope))
        except Refusal as refusal:
            why = "Open the link that acp-host view printed.\n"
            await PlainTextResponse(why, refusal.status)(scope, receive, send)
        else:
            await router(scope, receive, send)

    async with Store(db, create=False) as store:
        viewer = create_app(store, authenticate, Control(store, wake=wake))
        router = Router([Mount(prefix, viewer)])
        config = uvicorn.Config(
            guarded,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_CLOSING,
        )
        server = _Server(config)
        address = "http://{}:{}{}/".format(*listener.getsockname(), prefix)
        invitation = viewer.state.logins.invite(token)
        with server.capture_signals(), _published(viewer_address(store.database.name), address):
            ready(login_link(address, token), login_link(address, invitation))
            await server.serve([listener])


@contextmanager
def _published(file: Path, address: str) -> Iterator[None]:
    """For the links in this user's notifications. The address alone logs nobody in."""
    with suppress(OSError):
        write_privately(file, address.encode())
    try:
        yield
    finally:
        with suppress(OSError):
            if file.read_text() == address:
                file.unlink()
