"""The parts of the pages that act: open questions, Stop, and the box for a prompt."""

import secrets
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Final

from markupsafe import Markup
from starlette.datastructures import ImmutableMultiDict
from starlette.exceptions import HTTPException

from acp_host.conversation import forms, queue
from acp_host.conversation.events import objects
from acp_host.host.api.caller import Caller
from acp_host.host.control.control import Control, refusal
from acp_host.render.cards import card_of
from acp_host.store.activity import Standing
from acp_host.store.queries import questions
from acp_host.store.queries.questions import Question
from acp_host.store.queries.transcript import Ask
from acp_host.store.sessions import load_tip
from acp_host.viewer.rendering import clipped, link, templates
from acp_host.viewer.visit import Visit

Form = ImmutableMultiDict[str, str]

_SHOWN: Final = 50
_FIELD: Final = "field:"
_SAID_ELSEWHERE: Final = ("Offered", "Tool call", "Form")


def _macros() -> Any:
    return templates.get_template("acting.html").module


def page(visit: Visit) -> str:
    return visit.render("waiting.html", listing=listing(visit), live=link("live-waiting"))


def listing(visit: Visit) -> Markup:
    found = visit.control.waiting(visit.conn, visit.caller) if visit.control else []
    return Markup(_macros().waiting(_cards(visit, found[:_SHOWN], True), len(found) - _SHOWN))


def new_key() -> str:
    """For one page's box, so that sending it twice runs the prompt once."""
    return secrets.token_hex(8)


def in_session(visit: Visit, standing: Standing, key: str) -> list[Markup]:
    """What follows a session's last item."""
    conn, state, asked = visit.conn, standing.state, []
    stoppable, promptable = False, False
    if visit.control and state.deleted_at is None and not refusal(visit.caller, state):
        tip = load_tip(conn, standing.session_id)
        promptable = bool(visit.control.host_for(conn, visit.caller, tip))
        if stoppable := bool(state.busy and tip.holder and not standing.died_at):
            asked = questions.in_session(conn, tip.session_id, tip.key, state)
    queued = queue.listing(state, visit.caller.name) if stoppable else []
    return [
        Markup(_macros().asked(_cards(visit, asked[:_SHOWN], False))),
        Markup(_macros().controls(standing, stoppable, promptable, key, queued)),
    ]


def _cards(visit: Visit, found: Iterable[Question], in_list: bool) -> list[Markup]:
    cards = []
    for each in found:
        card = card_of(Ask(each.seq, None, each.at, each.method, each.params, None))
        card = replace(card, parts=[p for p in card.parts if p.label not in _SAID_ELSEWHERE])
        shown, why = clipped(card), refusal(visit.caller, each.state)
        choices = objects(each.params.get("options")), forms.fields_of(each.params)
        cards.append(_macros().question(each, shown, shown is not card, *choices, why, in_list))
    return cards


async def answer(control: Control, caller: Caller, form: Form) -> None:
    named = (name for name in form if name.startswith(_FIELD))
    fields = {name.removeprefix(_FIELD): [*map(_as_typed, form.getlist(name))] for name in named}
    choice, is_option = form.get("option", form.get("choice", "")), "option" in form
    await control.answer(caller, form.get("id", ""), choice, fields, is_option=is_option)


async def stop(control: Control, caller: Caller, form: Form) -> None:
    turn = form.get("turn", "")
    if not (turn.isascii() and turn.isdigit() and len(turn) < 11):
        raise HTTPException(400, "“turn” must be a whole number.")
    await control.stop(caller, form.get("session", ""), int(turn))


async def prompt(control: Control, caller: Caller, form: Form) -> None:
    text, key = _as_typed(form.get("text", "")), form.get("key") or new_key()
    await control.prompt(caller, form.get("session", ""), text, key, "steer" in form)


def _as_typed(text: str) -> str:
    """Browsers send each line's end as CRLF."""
    return text.replace("\r\n", "\n")
