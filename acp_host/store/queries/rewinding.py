"""Where a session can be rewound to, and what a rewind would drop."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from acp_host.codec import Json, storable
from acp_host.conversation import facts, rewinds
from acp_host.conversation.events import Draft, objects
from acp_host.conversation.fold import HOST_NOTES
from acp_host.conversation.state import PREVIEW, State
from acp_host.store import history
from acp_host.store.tables import entities, position, turns


class Plan(NamedTuple):
    drafts: list[Draft]
    prompt: list[Json]  # the first that is dropped
    files: list[str]


def points(conn: Connection, session: int, limit: int) -> list[Json]:
    """The latest prompts that are still in the conversation, oldest first."""
    query = select(*turns.c["turn", "message_id"]).where(
        turns.c.session == session, turns.c.rewound.is_(None)
    )
    rows = conn.execute(query.order_by(turns.c.turn.desc()).limit(limit)).all()
    return [
        {"turn": turn, "cursorId": prompt_id, "text": prompt.text[:PREVIEW]}
        for turn, prompt_id in reversed(rows)
        if (prompt := history.find(conn, session, ("", "user_message", prompt_id)))
    ]


def plan(conn: Connection, session: int, state: State, prompt_id: str, actor: str) -> Plan:
    """Raises ValueError unless the conversation has a turn that this prompt began."""
    remaining = turns.c.session == session, turns.c.rewound.is_(None)
    named = turns.c.message_id == storable(prompt_id)
    first = conn.scalar(select(func.max(turns.c.first_seq)).where(*remaining, named))
    if first is None:
        raise ValueError(f"The session has no cursor {prompt_id[:100]!r} to rewind to")
    count = conn.scalar(select(func.count()).where(*remaining, turns.c.first_seq >= first))
    drafts = _restorations(conn, session, state, first)
    prompt, files, commands = list[Json](), dict[str, None](), 0
    for entity in history.transcript(conn, session, state.head, first - 1):
        is_kept = not rewinds.is_rewound(entity, state.rewinds)
        if entity.key == ("", "user_message", prompt_id):
            prompt = objects(entity.update.get("content"))
        elif is_kept and entity.type == "plan" and "plan" in entity.update:
            drafts.append(rewinds.restoration(entity, existed=False))
        # Those of earlier rewinds too, as the message that named them is being dropped.
        files |= dict.fromkeys(rewinds.changed_files(entity))
        commands += rewinds.ran_command(entity)
    drafts.append(Draft(facts.rewound(cursorId=prompt_id, seq=first, turns=count or 0), actor))
    if {"used", "size"} <= state.usage.keys():
        last = select(turns.c.context_used).where(*remaining, turns.c.first_seq < first)
        known = last.where(turns.c.context_used.is_not(None)).order_by(turns.c.turn.desc())
        drafts.append(
            Draft(
                {"sessionUpdate": "usage_update", "used": conn.scalar(known.limit(1)) or 0}
                | {"size": state.usage["size"]}
            )
        )
    return Plan(drafts + rewinds.aftermath([*files], commands), prompt, [*files])


def _restorations(conn: Connection, session: int, state: State, first: int) -> list[Draft]:
    """For the plans and notes that are older than the dropped turns, and were replaced in them."""
    older = entities.c.key.between(position(session, 0), position(session, first - 1))
    replaced = entities.c.type.in_(rewinds.RESTORED_TYPES), entities.c.last_seq >= first
    rows = conn.execute(select(entities).where(older, *replaced).order_by(entities.c.key)).all()
    own = [row for row in rows if not row.id.startswith(HOST_NOTES)]
    return [
        rewinds.restoration(then, existed=not rewinds.is_rewound(then, state.rewinds))
        for then in history.as_of(conn, session, own, first - 1)
    ]
