"""What each page reads. Every function runs on one snapshot, for one caller."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

from markupsafe import Markup
from starlette.exceptions import HTTPException

from acp_host.codec import storable
from acp_host.conversation.events import MAX_SEQ
from acp_host.host.api.caller import Caller
from acp_host.store.append import Tip
from acp_host.store.database import Connection, Database
from acp_host.store.errors import UnknownSessionError
from acp_host.store.queries.items import place_of
from acp_host.store.queries.search import search
from acp_host.store.queries.transcript import turn_at, turn_start
from acp_host.store.sessions import Condition, SessionPage, list_page, load_tip, mentions
from acp_host.viewer.rendering import Renderer, link, link_to_item, macros, templates
from acp_host.viewer.window import LIVE_PAGE, Window, last_change

SESSIONS_PER_PAGE: Final = 50
HITS: Final = 50
_MAX_HITS: Final = 1000
_MAX_QUERY: Final = 1000
_NO_SESSION: Final = "There is no such session, or this token may not see it."


@dataclass(frozen=True, slots=True)
class Visit:
    database: Database
    conn: Connection
    caller: Caller
    query: Mapping[str, str]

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
        return {"cwd": self.text("cwd"), "deleted": 1 if self.deleted else None}

    def text(self, name: str) -> str | None:
        return storable(self.query.get(name, "")) or None

    def number(self, name: str) -> int | None:
        if not (given := self.query.get(name, "").strip()):
            return None
        if not (given.isascii() and given.isdigit() and len(given) <= 20):
            raise HTTPException(400, f"“{name}” must be a whole number.")
        return min(int(given), MAX_SEQ - 1)

    def session(self) -> Tip:
        """The session that the address names, which counts as asking for it if it is deleted."""
        try:
            tip = load_tip(self.conn, self.query.get("id", ""))
        except UnknownSessionError:
            raise HTTPException(404, _NO_SESSION) from None
        hidden = tip.state.deleted_at is not None and not self.may_see_deleted
        if hidden or not self.caller.sees(tip.state.owner):
            raise HTTPException(404, _NO_SESSION)
        return tip

    def render(self, template: str, **context: Any) -> str:
        return templates.get_template(template).render(caller=self.caller, **context)


@dataclass(frozen=True, slots=True)
class Changes:
    """Elements for a live page to replace or add, and where to go on from."""

    seen: int
    items: list[Markup]
    fixtures: list[Markup]  # always there, and sent only when they differ
    session: int | None = None


def index(visit: Visit) -> str:
    words = (visit.text("q") or "").strip()
    if len(words) > _MAX_QUERY:
        raise HTTPException(400, f"A search may have at most {_MAX_QUERY:,} characters.")
    filters = visit.filters
    context = {"words": words, "filters": filters, "may_see_deleted": visit.may_see_deleted}
    if not words:
        cursor = visit.text("cursor")
        listing = macros().session_list(_listed(visit, cursor=cursor), filters)
        live = None if cursor else link("live-list", **filters)
        return visit.render("sessions.html", **context, listing=listing, live=live)
    within = visit.text("session")
    limit = min(visit.number("limit") or HITS, _MAX_HITS)
    hits = search(
        visit.database,
        visit.conn,
        words,
        owner=visit.owner,
        cwd=visit.text("cwd"),
        session_id=within,
        deleted=visit.deleted,
        limit=limit + 1,
    )
    return visit.render(
        "search.html",
        **context,
        within=within,
        hits=hits[:limit],
        more=len(hits) > limit,
        next_limit=min(limit * 4, _MAX_HITS) if limit < _MAX_HITS else None,
        named=SessionPage([], None)
        if within
        else _listed(visit, mentions(words), limit=min(limit // 5 + 1, 200)),
        exact=_place_of(visit, words, visit.deleted),
    )


def list_changes(seen: int | None, visit: Visit) -> Changes:
    return Changes(0, [], [macros().session_list(_listed(visit), visit.filters)])


def _listed(visit: Visit, *conditions: Condition, **paging: Any) -> SessionPage:
    try:
        return list_page(
            visit.conn,
            *conditions,
            cwd=visit.text("cwd"),
            owner=visit.owner,
            archived="include",
            deleted=visit.deleted,
            **{"limit": SESSIONS_PER_PAGE, **paging},
        )
    except ValueError as error:
        raise HTTPException(400, f"{error}.") from None


def session(visit: Visit) -> str:
    conn, tip = visit.conn, visit.session()
    target, whole = None, False
    if (seq := visit.number("only")) is not None:
        window, target, whole = Window(max(seq - 1, 0), seq), f"e{seq}", True
    elif (seq := visit.number("at")) is not None:
        window, target = Window.around(conn, tip, seq), f"e{seq}"
    elif (turn := visit.number("turn")) is not None:
        if (seq := turn_start(conn, tip.key, turn)) is None:
            raise HTTPException(404, f"This session has no turn {turn}.")
        window, target = Window.around(conn, tip, seq), f"turn-{max(turn, 1)}"
    elif (after := visit.number("after")) is not None:
        window = Window.starting(conn, tip, after)
    else:
        window = Window.ending(conn, tip, until := visit.number("until"))
        if until is not None or window.after or tip.state.in_turn:
            target = "tail"
    renderer = Renderer(conn, tip, whole=whole)
    where = {"after": window.after, "until": window.until, "seen": tip.state.head}
    return visit.render(
        "session.html",
        tip=tip,
        window=window,
        first_turn=turn_at(conn, tip.key, window.after + 1),
        target=target,
        items=[renderer.item(item) for item in window.items(conn, tip)],
        tail=_tail(renderer, tip, window),
        live=None if whole else link("live-session", id=tip.session_id, **where),
    )


def session_changes(seen: int | None, visit: Visit) -> Changes:
    conn, tip = visit.conn, visit.session()
    seen = (visit.number("seen") or 0) if seen is None else seen
    if seen == tip.state.head:
        return Changes(seen, [], [], tip.key)
    window = Window.starting(conn, tip, visit.number("after") or 0, LIVE_PAGE)
    if (until := visit.number("until")) is not None:
        window = Window(window.after, min(until, window.until or until))
    renderer = Renderer(conn, tip)
    items = [renderer.item(item) for item in window.items(conn, tip) if last_change(item) > seen]
    fixtures = [macros().heading(tip), macros().about(tip, True), _tail(renderer, tip, window)]
    return Changes(tip.state.head, items, fixtures, tip.key)


def _tail(renderer: Renderer, tip: Tip, window: Window) -> Markup:
    running = renderer.running_turn() if window.until is None else ""
    return Markup(macros().tail(tip, window.until, running))


def message(visit: Visit) -> str:
    """The address of a message or tool call, given only its ID."""
    if address := _place_of(visit, visit.text("id") or "", visit.may_see_deleted):
        return address
    raise HTTPException(404, "There is no such message, or this token may not see it.")


def _place_of(visit: Visit, entity_id: str, deleted: bool) -> str | None:
    """Forks share IDs with their source, which comes first."""
    within = visit.text("session")
    place = place_of(visit.conn, entity_id, owner=visit.owner, session_id=within, deleted=deleted)
    if place is None:
        return None
    if place.seq is None:
        return link("session", id=place.session_id, turn=place.turn)
    return link_to_item(place.session_id, place.seq)
