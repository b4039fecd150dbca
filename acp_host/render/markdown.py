"""A session as Markdown. Stored text cannot add HTML or images, or pose as the host's own lines."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from markdown_it import MarkdownIt
from markdown_it.token import Token

from acp_host.conversation.parts import Part
from acp_host.render.cards import Card, card_of
from acp_host.render.usage import cost_phrase, token_phrases, usage_phrases
from acp_host.render.wording import duration, ending, lines_changed, moment, visible
from acp_host.store.activity import standing
from acp_host.store.database import Connection, Database
from acp_host.store.queries.transcript import TurnEnd, TurnInfo, TurnStart, turn_infos, walk
from acp_host.store.queries.usage import of_session

MAX_PARSED: Final = 200_000  # characters; longer text is shown as it is
SAFE_LINK: Final = re.compile("https?://|mailto:", re.IGNORECASE)

_SPECIAL: Final = re.compile(r"[\\`*\[\]<>&#|~$]|(?<![^\W_])_|_(?![^\W_])")
_MAY_BE_ACTIVE: Final = re.compile(r"[<\[]")


class _Lenient(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return True  # as some other renderer may


_PARSER: Final = _Lenient("commonmark", {"maxNesting": 20})
_TABLE_PARSER: Final = _Lenient("commonmark", {"maxNesting": 20}).enable("table")


def render(database: Database, conn: Connection, session_id: str) -> Iterator[str]:
    """The document, in pieces. Raises UnknownSessionError before the first."""
    tip = standing(database, conn, session_id)
    state, spent = tip.state, of_session(conn, tip.key)
    yield f"# {_inline(state.title or session_id)}\n\n"
    about = {
        "Session": session_id,
        "Directory": state.cwd,
        "Owner": state.owner,
        "Backend": state.settings.get("backend"),
        "Forked from": state.forked_from,
        "Logged since" if state.settings.get("adopted") else "Started": moment(state.created_at),
        "Used": ", ".join(token_phrases(spent)),
        "Cost": (spent.cost or spent.estimated_cost) and cost_phrase(spent),
        "Deleted": state.deleted_at and moment(state.deleted_at),
    }
    yield "".join(f"- {name}: {_inline(value)}\n" for name, value in about.items() if value)
    for item in walk(conn, tip.key, state.head, plan_history=True, died_at=tip.died_at):
        if isinstance(item, TurnStart):
            by = f" by {_inline(item.info.actor)}" if item.info.actor else ""
            began = "Turn" if item.info.adopted else f"Started{by} at"
            title = f"Turn {item.info.turn}" + " (copied by the fork)" * item.info.inherited
            title += " (rewound)" * bool(item.info.rewound)
            yield f"\n## {title}\n\n{began} {moment(item.info.started_at)}.\n"
        elif isinstance(item, TurnEnd):
            yield _ending(item.info)
        else:
            yield from _card(card_of(item))
    if tip.is_in_turn:
        yield _ending(next(turn_infos(conn, tip.key, state.head, state.turns)))


def _ending(turn: TurnInfo) -> str:
    took = f" after {duration(turn.ended_at - turn.started_at)}" if turn.ended_at else ""
    phrases = [turn.error or "", *usage_phrases(turn)]
    rest = "".join(f" · {_inline(phrase)}" for phrase in phrases if phrase)
    words = ending(turn.stop_reason, turn.last_seq is not None, turn.interrupted)
    return f"\n**{_inline(words)}**{took}{rest}\n"


def _card(card: Card) -> Iterator[str]:
    heading = card.label + (f": {card.title}" if card.title else "")
    by = f" by {_inline(card.actor)}" if card.actor else ""
    if card.type == "act":
        yield f"\n**{_inline(heading)}**{by} at {moment(card.at)}.\n"
    else:
        yield f"\n### {_inline(heading + (f' (subagent {card.child})' if card.child else ''))}\n"
    took = "" if card.took is None else f" after {duration(card.took)}"
    decided = f"**{_inline(card.verdict)}**{by}"
    decided += f" at {moment(card.decided_at)}" if card.decided_at else ""
    if card.type == "ask":
        yield f"\nAsked at {moment(card.at)}. {decided}{took}\n"
    elif card.status:
        facts = [f"**{_inline(card.status.replace('_', ' ').capitalize())}**{took}"]
        facts += [f"began {moment(card.at)}"] * bool(card.at) + [decided] * bool(card.verdict)
        facts += [lines_changed(card.changed)] if card.changed else []
        yield f"\n{' · '.join(facts)}\n"
    in_list = False
    for part in card.parts:
        if part.form == "line" and "\n" in part.text:
            part = replace(part, form="code")
        listed = part.form in ("line", "step", "media")
        yield ("" if listed and in_list else "\n") + _part(part)
        in_list = listed


def _part(part: Part) -> str:
    match part.form:
        case "prose":
            return _prose(visible(part.text))
        case "typed":
            return _fenced(visible(part.text), "text")
        case "patch":
            return _fenced(visible(part.text), "diff")
        case "code":
            caption = f"*{_inline(part.label)}*\n\n" if part.label else ""
            return caption + _fenced(visible(part.text))
        case "step":
            done, plain = part.label == "completed", part.label in ("completed", "pending", "")
            status = "" if plain else f" ({part.label.replace('_', ' ')})"
            return f"- [{'x' if done else ' '}] {_inline(part.text + status)}\n"
        case "media":
            return f"- Attached: {_inline(part.label)}, {len(part.text) * 3 // 4:,} bytes\n"
    return f"- {_inline(part.label)}: {_code_span(visible(part.text))}\n"


def _prose(text: str) -> str:
    """A quotation, which ends whatever the text leaves open; or else its source."""
    quoted = "".join(f"> {line}\n" if line else ">\n" for line in text.strip("\n").split("\n"))
    if not _MAY_BE_ACTIVE.search(text):
        return quoted
    # A table splits code spans at each bar, so what is code depends on the renderer.
    parsers = (_PARSER, _TABLE_PARSER) if "|" in text else (_PARSER,)
    if len(text) <= MAX_PARSED and all(_is_inert(parser, quoted) for parser in parsers):
        return quoted
    return _fenced(text)


def _is_inert(parser: MarkdownIt, text: str) -> bool:
    found: dict[str, object] = {}
    blocks = parser.parse(text, found)
    tokens = (token for block in blocks for token in (block, *(block.children or ())))
    return not any(map(_is_active, tokens)) and not found.get("references")


def _is_active(token: Token) -> bool:
    if token.type == "link_open":
        return not SAFE_LINK.match(str(token.attrs["href"]))
    if token.type == "text":  # what this parser left as text, another may not
        return bool(re.search(r"<[A-Za-z/!?]|\]\(", token.content))
    too_deep_to_tell = token.level >= 18
    return too_deep_to_tell or token.type in ("html_block", "html_inline", "image")


def _fenced(text: str, language: str = "") -> str:
    fence = _longer_backticks(text).ljust(3, "`")
    lines = text.removesuffix("\n")
    return f"{fence}{language}\n{lines}\n{fence}\n"


def _code_span(text: str) -> str:
    ticks, pad = _longer_backticks(text), " " * ("`" in text or text != text.strip())
    return text and f"{ticks}{pad}{text}{pad}{ticks}"


def _longer_backticks(text: str) -> str:
    return "`" + max(re.findall("`+", text), default="")


def _inline(text: object) -> str:
    return _SPECIAL.sub(r"\\\g<0>", " ".join(visible(str(text)).split()))
