"""One request for a page: who is asking, for what, and on which snapshot."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any, Final

from starlette.exceptions import HTTPException

from acp_host.codec import storable
from acp_host.conversation.events import MAX_SEQ
from acp_host.conversation.state import ACTIVITIES
from acp_host.host.api.caller import Caller
from acp_host.host.control.control import Control
from acp_host.render.wording import moment
from acp_host.store.activity import Standing, standing
from acp_host.store.database import Connection, Database
from acp_host.store.errors import UnknownSessionError
from acp_host.store.queries import usage
from acp_host.store.queries.filters import Filter
from acp_host.store.queries.lookup import AmbiguousSessionError, purge_of, resolve
from acp_host.store.sessions import visible
from acp_host.viewer.rendering import templates

_FILTERS: Final = ("since", "until", "user", "agent", "model", "cwd", "state")


@dataclass(frozen=True, slots=True)
class Visit:
    database: Database
    conn: Connection
    caller: Caller
    query: Mapping[str, str]
    may_log_out: bool = True  # not if a header or the embedding application says who it is
    control: Control | None = None  # with none, the pages only read

    @property
    def owner(self) -> str | None:
        """Whose sessions the caller is limited to, if anyone's."""
        return None if self.caller.sees(None) else self.caller.name

    @property
    def may_see_deleted(self) -> bool:
        return self.caller.role in ("auditor", "admin")

    @property
    def deleted(self) -> bool:
        return self.may_see_deleted and self.query.get("deleted") == "1"

    @property
    def filters(self) -> dict[str, object]:
        """What links from a list keep."""
        return {name: self.text(name) for name in _FILTERS} | {
            "deleted": (self.deleted and 1) or None
        }

    @property
    def wanted(self) -> Filter:
        since, until = self._day("since", 0), self._day("until", 1)
        if since and until and since >= until:
            raise HTTPException(400, "The first day must not be after the last.")
        agent, model = self.text("agent"), self.text("model")
        return Filter(self.text("cwd"), since, until, self.text("user"), agent=agent, model=model)

    def text(self, name: str) -> str | None:
        return storable(self.query.get(name, "")).strip() or None

    def choice(self, name: str, among: tuple[str, ...]) -> str | None:
        if (given := (self.text(name) or "").lower()) and given not in among:
            raise HTTPException(400, f"“{name}” must be one of {', '.join(among)}.")
        return given or None

    def number(self, name: str) -> int | None:
        if not (given := self.query.get(name, "").strip()):
            return None
        if not (given.isascii() and given.isdigit() and len(given) <= 20):
            raise HTTPException(400, f"“{name}” must be a whole number.")
        return min(int(given), MAX_SEQ - 1)

    def _day(self, name: str, later: int) -> datetime | None:
        if (given := self.text(name)) is None:
            return None
        try:
            return datetime.combine(
                date.fromisoformat(given) + timedelta(later), time()
            ).astimezone()
        except ValueError, OverflowError:
            raise HTTPException(400, f"“{name}” must be a date, such as 2027-01-02.") from None

    def session(self) -> Standing:
        """The session that the address names, which counts as asking for it if it is deleted."""
        given = self.query.get("id", "")
        try:
            session_id = resolve(self.conn, given, *visible(self.owner, self.may_see_deleted))
            return standing(self.database, self.conn, session_id)
        except AmbiguousSessionError as error:
            raise HTTPException(404, f"{error}.") from None
        except UnknownSessionError:
            if self.may_see_deleted and (purge := purge_of(self.conn, given)):
                by = f" by {purge.actor}" if purge.actor else ""
                said = f"This session was purged{by} at {moment(purge.purged_at)}."
                raise HTTPException(410, said) from None
            raise HTTPException(
                404, "There is no such session, or this token may not see it."
            ) from None

    def render(self, template: str, **context: Any) -> str:
        who = {"caller": self.caller, "may_log_out": self.may_log_out}
        return templates.get_template(template).render(who | context)

    def render_filtered(self, template: str, **context: Any) -> str:
        """A page that has the form of filters."""
        scope = self.owner, self.may_see_deleted
        form = {
            "filters": self.filters,
            "may_see_deleted": self.may_see_deleted,
            "suggested": {by: usage.names(self.conn, by, *scope) for by in ("user", "agent")},
            "states": ACTIVITIES,
            "zone": datetime.now().astimezone().tzname(),
        }
        return self.render(template, **form, **context)
