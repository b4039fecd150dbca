"""What each page reads. Every function runs on one snapshot, for one caller."""

from dataclasses import dataclass
from typing import Any, Final

from markupsafe import Markup
from starlette.exceptions import HTTPException

from acp_host.conversation.state import ACTIVITIES
from acp_host.store.activity import Standing, abandoned_keys
from acp_host.store.queries.filters import find_text, in_state, session_conditions
from acp_host.store.queries.items import Place, places_of
from acp_host.store.queries.search import matches_in
from acp_host.store.queries.transcript import turn_at, turn_infos, turn_start
from acp_host.store.sessions import (
    Condition,
    SessionPage,
    list_page,
    mentions,
    previous_cursor,
    visible,
)
from acp_host.viewer import acting
from acp_host.viewer.rendering import Renderer, link, link_to_item, macros
from acp_host.viewer.visit import Visit
from acp_host.viewer.window import LIVE_PAGE, Window, last_change

SESSIONS_PER_PAGE: Final = 50
HITS: Final = 50
_MAX_HITS: Final = 1000
_MAX_QUERY: Final = 1000


class NotDone(HTTPException):
    """Its page leads `back` to where the user was."""

    def __init__(self, status: int, detail: str, back: str) -> None:
        super().__init__(status, detail)
        self.back = back


@dataclass(frozen=True, slots=True)
class Changes:
    """Elements for a live page to replace or add, and where to go on from."""

    seen: int
    items: list[Markup]
    fixtures: list[Markup]  # always there, and sent only when they differ
    session: int | None = None


def index(visit: Visit) -> str:
    if words := _words(visit, "q"):
        return _search(visit, words)
    cursor = visit.text("cursor")
    live = None if cursor else link("live-list", **visit.filters)
    return visit.render_filtered("sessions.html", listing=_listing(visit, cursor), live=live)


def _words(visit: Visit, name: str) -> str:
    if len(words := visit.text(name) or "") > _MAX_QUERY:
        raise HTTPException(400, f"A search may have at most {_MAX_QUERY:,} characters.")
    return words


def _search(visit: Visit, words: str) -> str:
    within, limit = visit.text("session"), min(visit.number("limit") or HITS, _MAX_HITS)
    dead = abandoned_keys(visit.database, visit.conn)
    hits = find_text(
        visit.database,
        visit.conn,
        words,
        visit.wanted,
        owner=visit.owner,
        of_session=in_state(visit.choice("state", ACTIVITIES), dead),
        session_id=within,
        deleted=visit.deleted,
        limit=limit + 1,
    )
    named, exact = SessionPage([], None), _places(visit, words, visit.deleted)
    if not within:
        named = _page(
            visit,
            dead,
            [*_conditions(visit, dead), mentions(words)],
            limit=min(limit // 5 + 1, 200),
        )
    return visit.render_filtered(
        "search.html",
        words=words,
        within=within,
        hits=hits[:limit],
        more=len(hits) > limit,
        next_limit=min(limit * 4, _MAX_HITS) if limit < _MAX_HITS else None,
        named=named,
        exact=_address(exact[0]) if len(exact) == 1 else exact and link("message", id=words),
    )


def list_changes(seen: int | None, visit: Visit) -> Changes:
    return Changes(0, [], [_listing(visit, None)])


def waiting_changes(seen: int | None, visit: Visit) -> Changes:
    return Changes(0, [], [acting.listing(visit)])


def _listing(visit: Visit, cursor: str | None) -> Markup:
    dead = abandoned_keys(visit.database, visit.conn)
    conditions, newer = _conditions(visit, dead), None
    page = _page(visit, dead, conditions, cursor=cursor, limit=SESSIONS_PER_PAGE)
    if cursor:
        before = previous_cursor(visit.conn, conditions, cursor, SESSIONS_PER_PAGE)
        newer = link("", cursor=before, **visit.filters)
    return Markup(macros().session_list(page, visit.filters, newer))


def _conditions(visit: Visit, dead: set[int]) -> list[Condition]:
    return [
        *visible(visit.owner, visit.deleted),
        *session_conditions(visit.conn, visit.wanted),
        *in_state(visit.choice("state", ACTIVITIES), dead),
    ]


def _page(visit: Visit, dead: set[int], conditions: list[Condition], **paging: Any) -> SessionPage:
    try:
        return list_page(
            visit.conn, *conditions, archived="include", deleted=True, abandoned=dead, **paging
        )
    except ValueError as error:
        raise HTTPException(400, f"{error}.") from None


def session(visit: Visit) -> str:
    conn, tip = visit.conn, visit.session()
    target, whole, matches = None, visit.number("only"), []
    if whole is not None:
        window, target = Window(max(whole - 1, 0), whole), f"e{whole}"
    elif (seq := visit.number("at")) is not None:
        window, target = Window.around(conn, tip, seq), f"e{seq}"
        if words := _words(visit, "find"):
            whole, matches = seq, matches_in(conn, tip.key, seq, words)
        its_turn = next(turn_infos(conn, tip.key, seq, turn_at(conn, tip.key, seq)), None)
        if its_turn and its_turn.last_seq == seq:
            target = f"end-{its_turn.turn}"
    elif (turn := visit.number("turn")) is not None:
        if (seq := turn_start(conn, tip.key, turn)) is None:
            said = f"This session has no turn {turn}. It has had {tip.state.turns:,}."
            raise NotDone(404, said, link("session", id=tip.session_id))
        window, target = Window.around(conn, tip, seq), f"turn-{max(turn, 1)}"
    elif (after := visit.number("after")) is not None:
        window = Window.starting(conn, tip, after)
    else:
        window = Window.ending(conn, tip, until := visit.number("until"))
        if until is not None or window.after or tip.state.in_turn:
            target = "tail"
    renderer = Renderer(conn, tip, whole=whole)
    where: dict[str, Any] = {
        "after": window.after,
        "until": window.until,
        "seen": tip.state.head,
        "whole": whole,
    }
    key = where["key"] = acting.new_key()
    return visit.render(
        "session.html",
        tip=tip,
        about=renderer.about(),
        window=window,
        first_turn=turn_at(conn, tip.key, window.after + 1),
        target=target,
        matches=matches,
        items=[renderer.item(item) for item in window.items(conn, tip)],
        tail=_tail(renderer, tip, window),
        controls=acting.in_session(visit, tip, key) if window.until is None else [],
        live=None if visit.text("only") else link("live-session", id=tip.session_id, **where),
    )


def session_changes(seen: int | None, visit: Visit) -> Changes:
    conn, tip = visit.conn, visit.session()
    head = tip.state.head
    seen = (visit.number("seen") or 0) if seen is None else seen
    if seen == head and not tip.died_at:
        return Changes(seen, [], [], tip.key)
    window = Window.starting(conn, tip, visit.number("after") or 0, LIVE_PAGE)
    if (until := visit.number("until")) is not None:
        window = Window(window.after, min(until, window.until or until))
    renderer = Renderer(conn, tip, whole=visit.number("whole"))
    # A host's death is no event. What it changes counts as part of the last.
    after = min(seen, head - 1) if tip.died_at else seen
    items = [renderer.item(item) for item in window.items(conn, tip) if last_change(item) > after]
    fixtures = [macros().heading(tip), renderer.about(), _tail(renderer, tip, window)]
    if window.until is None:
        fixtures += acting.in_session(visit, tip, visit.text("key") or "")
    if tip.died_at:
        items, fixtures = [], [*items, *fixtures]
    return Changes(head, items, fixtures, tip.key)


def _tail(renderer: Renderer, tip: Standing, window: Window) -> Markup:
    running = renderer.running_turn() if window.until is None else ""
    return Markup(macros().tail(tip, window.until, running))


def message(visit: Visit) -> tuple[str, str | None]:
    """Given only a message's or tool call's ID: its address, or else a page to choose one."""
    places = _places(visit, given := visit.text("id") or "", visit.may_see_deleted)
    if not places:
        raise HTTPException(404, "There is no such message, or this token may not see it.")
    addresses = [*map(_address, places)]
    if len(places) == 1:
        return addresses[0], None
    return "", visit.render("choice.html", id=given, places=zip(places, addresses, strict=True))


def _places(visit: Visit, item_id: str, deleted: bool) -> list[Place]:
    within = visit.text("session")
    return places_of(visit.conn, item_id, owner=visit.owner, session_id=within, deleted=deleted)


def _address(place: Place) -> str:
    if place.is_turn:
        return link("session", id=place.session_id, turn=place.turn)
    return link_to_item(place.session_id, place.seq)
