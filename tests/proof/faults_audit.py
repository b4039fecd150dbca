"""Holds what clients were sent, and what tools did, against what a new host finds afterwards."""

import json
from collections import Counter, defaultdict

from tests.support.client import PERMISSION
from tests.support.databases import sql
from tests.support.view import ENTRIES, View, text_of

_FINAL = ("completed", "failed")


class Record:
    """One session as it survived: its replay to a new client, and its rows."""

    def __init__(self, db, session, replayed):
        self.entries = {entry["id"]: entry for entry in View(2, replayed).entries}
        self.texts = {id: text_of(entry) for id, entry in self.entries.items()}
        self.tools = {entry.get("title") for entry in self.entries.values()}
        rows = "SELECT seq, payload FROM acp_events WHERE session_id = ? AND kind <> ?"
        self.rows = {n: json.loads(row) for n, row in sql(db, rows, session, "agent_message_chunk")}
        self.questions = sql(db, "SELECT title FROM acp_permissions WHERE session_id = ?", session)

    def has(self, params, version, shown):
        """Whether it has this update. `shown` is how much of each message came before."""
        update = params["update"]
        kind = update["sessionUpdate"]
        # In these the host tells a v1 client of an event that is no message.
        if kind not in ENTRIES or update.get("messageId", "").startswith(
            ("interrupted_", "notice_")
        ):
            return self._has_row(update, params.get("_meta", {}).get("acp_host/seq"), version)
        id = update[ENTRIES[kind][1]]
        if id not in self.entries:
            return False
        if kind.startswith("tool_call"):
            lasting = ["title", *["status"] * (update.get("status") in _FINAL)]
            return all(update[name] == self.entries[id][name] for name in lasting if name in update)
        is_chunk = kind.endswith("_chunk")
        text = update["content"]["text"] if is_chunk else text_of(update)
        start = shown[id] if is_chunk else 0
        shown[id] = start + len(text)
        return self.texts[id].startswith(text, start)

    def _has_row(self, update, seq, version):
        if seq is None or update["sessionUpdate"] == "replay_complete":
            return update["sessionUpdate"] != "state_update" or any(
                update.items() <= row.items() for row in self.rows.values()
            )
        return seq in self.rows and (version == 1 or self.rows[seq] == update)


def updates_by_session(lines):
    found = defaultdict(list)
    for frame in map(json.loads, lines):
        if frame.get("method") == "session/update":
            found[frame["params"]["sessionId"]].append(frame["params"]["update"])
    return found


def check_delivered(client, records, tally):
    """Count what the client was sent since it was last checked, and what is gone of that."""
    lines, client.lines = client.lines, []
    shown = Counter()
    for frame in map(json.loads, lines):
        params = frame.get("params")
        if frame.get("method") == "session/update" and params["sessionId"] in records:
            kept = records[params["sessionId"]].has(params, client.version, shown)
        elif frame.get("method") == PERMISSION:
            title = params.get("title") or params["toolCall"]["title"]
            kept = (title,) in records[params["sessionId"]].questions
        else:
            continue
        tally.counts["updates delivered"] += 1
        if not kept:
            tally.fault("delivered updates lost", f"v{client.version}: {frame}")


def check_prompts(calls, records, tally):
    """An acknowledged prompt is in the history once, however often it was sent."""
    inserted = Counter(text for record in records.values() for text in record.texts.values())
    for call in calls:
        times = inserted[call.params["prompt"][0]["text"]]
        if times > 1:
            tally.fault("prompts inserted twice", call.params)
        if call.done and "result" in call.response():
            named = call.result().get("messageId")
            if not times or (named and named not in records[call.params["sessionId"]].entries):
                tally.fault("acknowledged prompts lost", call.params)


def check_rewinds(calls, replayed, tally):
    """Each drops the second of two turns and puts back the first one's plan, or does neither."""
    for session, call in calls.items():
        view = View(2, replayed[session])
        found = len(view.of("user")), view.plans["main"][0]["content"]
        if found != (1, "kept") and (call.done or found != (2, "dropped")):
            tally.fault("rewinds lost or half done", (found, call.done and call.response()))


def check_tools(effects, records, tally):
    """`effects` has a line for each time that a tool really ran."""
    for tool, runs in Counter(effects.read_text().split()).items():
        tally.counts["tools run"] += 1
        if runs > 1:
            tally.fault("tools run twice", tool)
        if not any(tool in record.tools for record in records.values()):
            tally.fault("tools run unrecorded", tool)
