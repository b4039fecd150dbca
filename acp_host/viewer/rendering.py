"""The templates, which the pages, their live updates and the HTML export all share."""

from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any, Final
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from acp_host.conversation.events import rfc3339
from acp_host.render import usage, wording
from acp_host.render.cards import Card, card_of
from acp_host.store.activity import Standing
from acp_host.store.database import Connection
from acp_host.store.queries.transcript import Item, TurnEnd, TurnInfo, TurnStart, turn_infos
from acp_host.store.queries.usage import of_session
from acp_host.viewer import text, timeline

# How much of one item a page shows, in characters. The rest is a link away.
_TEXT_ROOM: Final = 20_000
_MEDIA_ROOM: Final = 2_000_000
_MAX_PARTS: Final = 200


def link(page: str, **query: object) -> str:
    """A relative address. All pages are siblings, so it holds under any prefix or proxy."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"./{page}?{urlencode(given)}" if given else f"./{page}"


def link_to_item(session_id: str, seq: int, find: str | None = None) -> str:
    return f"{link('session', id=session_id, at=seq, find=find)}#e{seq}"


@cache
def asset(name: str) -> str:
    return files(__package__).joinpath("static", name).read_text("utf-8")


def _shown(value: object) -> object:
    return wording.visible(value) if type(value) is str else value


templates: Final = Environment(
    loader=PackageLoader("acp_host.viewer"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    finalize=_shown,
)
templates.globals.update(
    link=link,
    link_to_item=link_to_item,
    text=text,
    usage=usage,
    wording=wording,
    rfc3339=rfc3339,
    ACTIVITIES=timeline.ACTIVITIES,
    CELLS=timeline.CELLS,
)


def macros() -> Any:
    return templates.get_template("items.html").module


class Renderer:
    """Renders parts of one session. Each is one element, with an ID that never changes."""

    def __init__(
        self, conn: Connection, tip: Standing, *, whole: int | None = None, standalone: bool = False
    ) -> None:
        """Long items are shortened, except the one that is to be `whole`, and in an export."""
        self._conn = conn
        self._tip = tip
        self._whole = whole
        self._linked_id = None if standalone else tip.session_id
        self._macros = macros()

    def item(self, item: Item) -> Markup:
        if isinstance(item, TurnStart):
            return Markup(self._macros.turn_start(item.info, self._linked_id))
        if isinstance(item, TurnEnd):
            return self._turn_end(item.info)
        card = card_of(item)
        shown = card if card.seq == self._whole or not self._linked_id else clipped(card)
        return Markup(self._macros.card(shown, self._linked_id, shown is not card))

    def about(self) -> Markup:
        spent = of_session(self._conn, self._tip.key)
        return Markup(self._macros.about(self._tip, spent, bool(self._linked_id)))

    def running_turn(self) -> Markup:
        state = self._tip.state
        if not self._tip.is_in_turn:
            return Markup()
        return self._turn_end(next(turn_infos(self._conn, self._tip.key, state.head, state.turns)))

    def _turn_end(self, turn: TurnInfo) -> Markup:
        times = timeline.timeline(self._conn, self._tip, turn)
        return Markup(self._macros.turn_end(turn, times, self._linked_id))


def clipped(card: Card) -> Card:
    """The card itself if it fits."""
    parts, text_room, media_room = [], _TEXT_ROOM, _MEDIA_ROOM
    for part in card.parts[:_MAX_PARTS]:
        if part.form == "media":
            if (media_room := media_room - len(part.text)) >= 0:
                parts.append(part)
        elif text_room > 0:
            # Half of what is left, so that a long input leaves room for the output.
            room = text_room if part is card.parts[-1] else text_room // 2
            cut = (
                text.shortened_patch(part.text, room) if part.form == "patch" else part.text[:room]
            )
            parts.append(replace(part, text=cut))
            text_room -= len(cut)
    clipped = replace(card, parts=parts, title=card.title[:_TEXT_ROOM])
    return card if clipped == card else clipped
