"""Who is looking. A browser keeps a ticket, never the token.

Browsers send a cookie to every port of its host, and a token would also let its finder prompt.
"""

import secrets
from traceback import format_exception
from typing import Final
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from acp_host.guard import Authenticate, bearer_token
from acp_host.host.api.caller import Caller
from acp_host.store.errors import StoreError
from acp_host.tasks import logger

_TICKETS_PER_TOKEN: Final = 32


def login_link(address: str, token: str) -> str:
    """A link that logs in. Browsers keep a fragment out of requests, and so out of logs."""
    return f"{address}#token={quote(token, safe='')}"


class Logins:
    def __init__(self, authenticate: Authenticate) -> None:
        self._check = authenticate
        self._tokens: dict[str, str] = {}  # by ticket, oldest first
        self._invitations: dict[str, str] = {}

    async def caller(self, request: Request) -> Caller | None:
        """Asks about the token every time, so that revoking one takes effect at once."""
        token = bearer_token(request) or self._tokens.get(_ticket(request))
        return await self._authenticate(token) if token else None

    def has_ticket(self, request: Request) -> bool:
        return bool(_ticket(request))

    async def _authenticate(self, token: str) -> Caller | None:
        try:
            return await self._check(token)
        except StoreError:
            raise
        except Exception as error:  # an embedder's
            trace = "".join(format_exception(error)).replace(token, "[token]")
            logger.error("Could not check a token:\n%s", trace)
            why = f"Your login could not be checked ({type(error).__name__}). The log says why."
            raise HTTPException(500, why) from None

    def invite(self, token: str) -> str:
        """A stand-in that logs in once, for a browser's command line, which others can read."""
        self._invitations[invitation := secrets.token_urlsafe(32)] = token
        return invitation

    async def log_in(self, request: Request, response: Response, token: str) -> bool:
        token = self._invitations.pop(token, token)
        if not token or await self._authenticate(token) is None:
            return False
        self._tokens.pop(_ticket(request), None)
        self._tokens[ticket := secrets.token_urlsafe(32)] = token
        for old in [t for t, held in self._tokens.items() if held == token][:-_TICKETS_PER_TOKEN]:
            del self._tokens[old]
        _set_cookie(request, response, ticket)
        return True

    def log_out(self, request: Request, response: Response) -> None:
        self._tokens.pop(_ticket(request), None)
        _set_cookie(request, response, "")


def _ticket(request: Request) -> str:
    return request.cookies.get(_cookie(request), "")


def _cookie(request: Request) -> str:
    """Named for the port, so that two viewers on one machine do not log each other out."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"acp_host_{port if port.isascii() and port.isdigit() else 'viewer'}"


def _set_cookie(request: Request, response: Response, ticket: str) -> None:
    response.set_cookie(
        _cookie(request),
        ticket,
        max_age=None if ticket else 0,
        path=None,  # so the browser uses the prefix that it sees, whatever a proxy strips
        secure=request.url.scheme == "https" or request.headers.get("origin", "")[:6] == "https:",
        httponly=True,
        samesite="lax",  # a link from a chat or a ticket must open; no GET changes anything
    )
