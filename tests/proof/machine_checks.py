"""The invariants, which compare the model, what clients received, and the audit views."""

import json
from collections import Counter
from itertools import pairwise

from tests.support.view import ENTRIES, text_of

CANCELLED, NOT_FOUND = -32800, -32002
FINISHED = ("completed", "failed", "cancelled")
IN_WORDS = ("interrupted_", "rewound_", "notice_")  # the IDs of what v1 has no other way to say


class Record:
    """A quiet session, as an auditor reads it."""

    def __init__(self, conn, session):
        self.session = session

        def rows(view, columns):
            query = f"SELECT {columns} FROM acp_{view} WHERE session_id = '{session.id}'"
            return sorted(conn.execute(query).fetchall())

        self.events = {seq: json.loads(text) for seq, text in rows("events", "seq, payload")}
        self.turns = rows("turns", "turn, prompt_message_id, stop_reason, inherited")
        messages = rows("messages", "seq, turn, role, message_id, text")
        as_replayed = "replace(status, 'interrupted', 'failed')"
        calls = rows("tool_calls", f"seq, turn, 'tool_call', tool_call_id, {as_replayed}")
        marks = rows("messages", "message_id, rewound") + rows(
            "tool_calls", "tool_call_id, rewound"
        )
        self.rewound = {id for id, is_rewound in marks if is_rewound}
        self.permissions = rows("permissions", "seq, title, outcome, decided_by")
        ((self.deleted,),) = rows("sessions", "deleted_at IS NOT NULL")
        self.rows = [row[1:] for row in sorted(messages + calls)]
        self.transcript = [row[1:] for row in self.rows]
        self.names = {id: text for role, id, text in self.transcript if role == "user"}

    def said_in(self, turn):
        return "".join(row[3] for row in self.rows if row[:2] == (turn, "agent"))


def shown(editor, session_id, since=0, until=None):
    entries = editor.view(session_id, since, until).entries
    return [(e["type"], e["id"], e.get("status") or text_of(e)) for e in entries]


def expected_by(editor, record):
    """A v1 client may or may not be sent its own prompts, so those are left out of both sides.

    So is what was rewound, which a client may have been too far away to take back.
    """
    own = {
        call.params["prompt"][0]["text"]
        for call in editor.calls
        if call.method == "session/prompt" and editor.version == 1
    }

    def visible(entries):
        return [
            (type, id, "failed" if editor.version == 1 and value == "cancelled" else value)
            for type, id, value in entries
            if type != "user" or value not in own
            if id not in record.rewound and not id.startswith(IN_WORDS)
        ]

    return visible(record.transcript), visible


def stays(editor, session_id):
    """What it showed each time that it had the session open. v2 keeps one view throughout."""
    bounds = [0, *(call.position() for call in editor.closes.get(session_id, ()) if call.done)]
    if session_id in editor.forks:  # a fork comes with no history, until it is opened again
        del bounds[0]
    bounds = [*(bounds if editor.version == 1 else bounds[:1]), None]
    return [shown(editor, session_id, *span) for span in pairwise(bounds)]


def is_up_to_date(editor, record):
    expected, visible = expected_by(editor, record)
    states = editor.updates(record.session.id, kind="state_update")
    is_idle = not states or states[-1]["state"] == "idle"
    return is_idle and visible(stays(editor, record.session.id)[-1]) == expected


def nothing_shown_is_lost(editor, record):
    expected, visible = expected_by(editor, record)
    for entries in map(visible, stays(editor, record.session.id)):
        why = f"lost or reordered: {editor.name} showed {entries}, but SQL has {expected}"
        assert len(entries) <= len(expected), why
        for (*key, value), (*stored_key, stored) in zip(entries, expected, strict=False):
            is_running = key[0] == "tool_call" and value not in FINISHED
            assert key == stored_key and (is_running or stored.startswith(value)), why


def one_order(editor, record):
    last = None
    for seq, update in editor.numbered(record.session.id):
        why = f"one order: {editor.name} got {update} as {seq}, after {last}"
        assert seq in record.events, why
        if update["sessionUpdate"] == "replay_complete":
            assert seq >= (last or 0), why
        else:
            assert seq > (last or 0), why
            if editor.version == 2:
                assert _as_logged(update).items() <= record.events[seq].items(), why
                skipped = range((last or seq) + 1, seq)
                assert not any(record.events[n]["sessionUpdate"] in ENTRIES for n in skipped), why
        last = seq


def _as_logged(update):
    if update["sessionUpdate"] == "cursor_update":
        return update | {"capabilities": {"fork": {}}}
    is_rewind = update["sessionUpdate"] == "session_rewound"
    return update | {"sessionUpdate": "_host/rewound"} if is_rewind else update


def nothing_rewound_is_replayed(reader, record):
    ids = {id for _, id, _ in shown(reader, record.session.id)}
    assert not ids & record.rewound, f"rewound: {reader.name} was shown {ids & record.rewound}"


def log_is_whole(record):
    events = record.events
    assert list(events) == list(range(1, len(events) + 1)), "one order: the log has a gap"
    kinds = [event["sessionUpdate"] for event in events.values()]
    assert "_host/deleted" not in kinds[:-1], f"deleted is final: {record.session} has {kinds}"
    asked = record.session.deletions
    if any(call.done and "result" in call.response() for call in asked):
        assert record.deleted, "deleted is final: an acknowledged delete was lost"
    assert asked or not record.deleted, "deleted unasked"
    unfinished = [row for row in record.transcript if row[0] == "tool_call"]
    assert all(row[2] in FINISHED for row in unfinished), f"work left open: {unfinished}"
    assert all(turn[2] for turn in record.turns), f"work left open: {record.turns}"


def nothing_is_approved_unasked(model, record):
    for _, title, outcome, decided_by in record.permissions:
        prompt = model.prompts[title]
        why = f"approved unasked: {outcome} by {decided_by}, for {prompt}"
        assert outcome == "cancelled" or (decided_by, outcome) in prompt.choices, why
    allowed = {row[1] for row in record.permissions if row[2] == "allow_once"}
    for prompt in model.prompts.values():
        if prompt.session is record.session and prompt.approved:
            assert prompt.name in allowed, f"approved unasked: the log has no consent to {prompt}"


def fork_is_a_prefix(record, source):
    count = sum(bool(turn[3]) for turn in record.turns)
    assert count >= record.session.least_inherited, "fork: it lacks finished turns"
    copied, original = ([row for row in r.rows if row[0] <= count] for r in (record, source))
    assert copied == original, f"fork: {copied} is not {original}"


def prompts_ran_as_answered(model, record):
    counts = Counter(record.names.values())
    assert set(counts.values()) <= {1}, f"a key is inserted once: {counts}"
    turns = {record.names[turn[1]]: turn for turn in record.turns}
    latest = {}
    for name in turns:
        prompt = model.prompts[name]
        if len(prompt.attempts) == 1 and prompt.delivery == "queue":
            (call,) = prompt.attempts
            assert call.id > latest.get(call.client, 0), f"one order: {name} was overtaken"
            latest[call.client] = call.id
    for prompt in model.prompts.values():
        if prompt.session is record.session:
            turn = turns.get(prompt.name)
            assert prompt.runs <= counts[prompt.name], f"nothing runs twice or unlogged: {prompt}"
            assert not prompt.was_rewound or turn[1] in record.rewound, f"rewind lost: {prompt}"
            if not prompt.judged:
                _judge(model, record, prompt, turn)
                prompt.judged = True


def _judge(model, record, prompt, turn):
    number, _, reason, _ = turn or (None,) * 4
    session = record.session
    why = f"outcome: {prompt.name} ({prompt.script}) has the turn {turn}"
    message_id = next((id for id, name in record.names.items() if name == prompt.name), None)
    fate = "steers taken" if message_id else "prompts that never ran"
    model.tally[f"turns that ended with {reason}" if turn else fate] += 1
    may_cancel = session.interrupted or prompt.withdrawn or record.deleted
    if turn:
        natural = "error" if prompt.script == "fail" else "end_turn"
        excused = {"cancelled": session.interrupted, "error": model.restarted}
        assert reason == natural or excused.get(reason), why
        said = record.said_in(number)
        assert said == prompt.answer if reason == "end_turn" else prompt.answer.startswith(said), (
            why
        )
    for call in prompt.attempts:
        if not call.done:
            continue
        response = call.response()
        result, code = response.get("result"), response.get("error", {}).get("code")
        told = f"{why}, but {call.client.name} was told {response}"
        if code == NOT_FOUND:
            assert record.deleted or call.client.node.doomed, told
        elif code == CANCELLED:
            assert may_cancel and (not message_id or len(prompt.attempts) > 1), told
        elif code:
            failed = call.client.version == 1 and reason == "error"
            assert failed or call.client.node.doomed or record.deleted, told
        elif call.client.version == 2:
            assert result["messageId"] == message_id, told
        elif result["stopReason"] == "cancelled":
            left = session.id in call.client.closes  # then the turn may go on for the others
            assert may_cancel and (reason in (None, "cancelled") or left), told
        else:
            assert result["stopReason"] == reason, told


def requests_fail_only_with_cause(model, editor):
    deleted = {session.id for session in model.sessions if session.deletions}
    for call in editor.calls:
        if call.done and call.method != "session/prompt" and "error" in call.response():
            is_gone = call.params.get("sessionId") in deleted and call.error()["code"] == NOT_FOUND
            is_late = call.method.endswith("/rewind") and call.error()["code"] in (-32600, -32602)
            assert is_gone or is_late or editor.node.doomed, (
                f"{call.method} failed: {call.response()}"
            )
