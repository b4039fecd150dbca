"""JSON over HTTP, for `pending`, `answer` and `list` with `--url`, and for an operator's bots."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final

from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from acp_host.codec import Json, dumps
from acp_host.conversation.parts import as_text
from acp_host.guard import Guard, Refusal, Sites
from acp_host.host.api.caller import Caller
from acp_host.host.control.control import Control, ControlError
from acp_host.store.database import Connection
from acp_host.store.queries.filters import Filter, sessions_page
from acp_host.viewer.app import read_body

_MAX_BODY: Final = 1024 * 1024


class _Answer(BaseModel):
    model_config = ConfigDict(extra="forbid")
    id: str
    answer: str
    fields: dict[str, Any] = {}


class _Listing(BaseModel):
    model_config = ConfigDict(extra="forbid")
    cwd: str | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    actor: str | None = None
    agent: str | None = None
    model: str | None = None
    message_id: str | None = None
    turns: tuple[int, int] | None = None  # the first, and one past the last
    state: str | None = None
    deleted: bool = False
    cursor: str | None = None


class Api:
    def __init__(self, guard: Guard, sites: Sites, control: Control) -> None:
        self._guard = guard
        self._sites = sites
        self._control = control
        self.routes = [
            Route("/api/pending", partial(self._serve, self._pending)),
            Route("/api/answer", partial(self._serve, self._answer), methods=["POST"]),
            Route("/api/sessions", partial(self._serve, self._sessions), methods=["POST"]),
        ]

    async def _serve(
        self, handle: Callable[[Caller, bytes], Awaitable[Any]], request: Request
    ) -> Response:
        self._sites.check_origin(request)  # an embedder's credential may be a cookie
        caller = (await self._guard.identify(request)).caller
        try:
            result = await handle(caller, await read_body(request, _MAX_BODY))
        except ControlError as error:
            raise Refusal(error.status, str(error)) from None
        except HTTPException as error:
            raise Refusal(error.status_code, error.detail) from None
        except ValidationError as error:
            first = error.errors()[0]
            raise Refusal(400, ": ".join([*map(str, first["loc"][:1]), first["msg"]])) from None
        except ValueError as error:
            raise Refusal(400, str(error)) from None
        return Response(
            dumps(result), headers={"Cache-Control": "no-store"}, media_type="application/json"
        )

    async def _pending(self, caller: Caller, body: bytes) -> list[Json]:
        return await self._control.pending(caller)

    async def _answer(self, caller: Caller, body: bytes) -> Json:
        given = _Answer.model_validate_json(body)
        fields = {
            name: [*map(as_text, v if isinstance(v, list) else [v])]
            for name, v in given.fields.items()
        }
        return {"chosen": await self._control.answer(caller, given.id, given.answer, fields)}

    async def _sessions(self, caller: Caller, body: bytes) -> Any:
        given, store = _Listing.model_validate_json(body), self._guard.host.store
        turns = given.turns and range(*(min(max(each, 0), 2**31 - 1) for each in given.turns))
        wanted = Filter(
            **given.model_dump(exclude={"turns", "state", "deleted", "cursor"}), turns=turns
        )
        owner = None if caller.sees(None) else caller.name

        def read(conn: Connection) -> Any:
            deleted = given.deleted and owner is None
            return sessions_page(
                store.database, conn, wanted, given.state, deleted, given.cursor, owner
            )

        return await store.reading(read)
