"""What an editor would show for a stream of v1 or v2 updates.

It shares no code with the product's fold, so that each checks the other.
"""

import base64
from itertools import groupby

ROLES = {
    "user_message": "user",
    "agent_message": "agent",
    "agent_thought": "thought",
    "session_message": "session_message",
}
# Update kind: the entry's type, the field with its ID, and the list that a chunk adds to.
ENTRIES = {
    **{kind: (role, "messageId", None) for kind, role in ROLES.items()},
    **{f"{kind}_chunk": (role, "messageId", "content") for kind, role in ROLES.items()},
    "tool_call": ("tool_call", "toolCallId", None),
    "tool_call_update": ("tool_call", "toolCallId", None),
    "tool_call_content_chunk": ("tool_call", "toolCallId", "content"),
    "compaction_update": ("compaction", "compactionId", None),
    "compaction_summary_chunk": ("compaction", "compactionId", "summary"),
    "terminal_update": ("terminal", "terminalId", None),
    "terminal_output_chunk": ("terminal", "terminalId", None),
    "subagent_update": ("subagent", "sessionId", None),
}
DEFAULTS = {"tool_call": {"kind": "other", "status": "pending"}}


class View:
    """`entries` is the transcript: dicts with `type`, `id` and the fields that have a value."""

    def __init__(self, version, updates=()):
        self.version = version
        self.entries = []
        self.plans = {}
        self.cursors = {}
        self.info = {}
        self.usage = {}
        self.latest = {}  # The last update of each kind.
        self._by_key = {}
        # Joining a long message once, not at each chunk, keeps this linear.
        for message, run in groupby(updates, _message_of_plain_chunk):
            run = list(run)
            if message:
                text = "".join(chunk["content"]["text"] for chunk in run)
                run = [run[0] | {"content": {"type": "text", "text": text}}]
            for update in run:
                self.apply(update)

    def of(self, *types):
        return [entry for entry in self.entries if entry["type"] in types]

    def texts(self, type="agent"):
        return [text_of(entry) for entry in self.of(type)]

    @property
    def messages(self):
        """(role, text) for each message and thought."""
        return [(entry["type"], text_of(entry)) for entry in self.of("user", "agent", "thought")]

    @property
    def notices(self):
        """The text of the messages in which the host itself speaks."""
        return [text_of(e) for e in self.of("agent") if "acp_host/notice" in e.get("_meta", {})]

    @property
    def answers(self):
        """The text of the agent's own messages."""
        return [text_of(e) for e in self.of("agent") if "acp_host/notice" not in e.get("_meta", {})]

    def apply(self, update):
        fields = dict(update)
        kind = fields.pop("sessionUpdate")
        self.latest[kind] = update
        if kind in ENTRIES:
            self._apply_to_entry(kind, fields)
        elif kind == "cursor_update":
            self.cursors[fields["cursorId"]] = fields
        elif kind == "session_rewound":
            self._rewind(self.cursors.get(fields["cursorId"], {}).get("anchor"))
        elif kind == "plan":
            self.plans["main"] = fields["entries"]
        elif kind == "plan_update":
            plan = fields["plan"]
            self.plans[plan["planId"]] = plan.get("entries", plan.get("content"))
        elif kind == "plan_removed":
            self.plans.pop(fields["planId"], None)
        elif kind == "session_info_update":
            _patch(self.info, fields)
        elif kind == "usage_update":
            _patch(self.usage, fields)

    def _rewind(self, anchor):
        ids = [entry["id"] for entry in self.entries]
        if anchor and (id := anchor.get("messageId") or anchor["toolCallId"]) in ids:
            del self.entries[ids.index(id) + (anchor["position"] == "after") :]

    def _apply_to_entry(self, kind, fields):
        type, id_field, chunk_list = ENTRIES[kind]
        entry = self._entry(type, fields.pop(id_field, None))
        if chunk_list:
            entry[chunk_list] = _joined([*entry.get(chunk_list, ()), fields["content"]])
            if self.version == 1 and fields.get("_meta"):  # v1 has nowhere else to put it.
                _patch(entry, {"_meta": fields["_meta"]})
        elif kind == "terminal_output_chunk":
            entry["output"] = entry.get("output", b"") + base64.b64decode(fields["data"])
        else:
            if self.version == 1:
                fields = {name: value for name, value in fields.items() if value is not None}
            for name in fields.keys() & {"content", "summary"}:
                fields[name] = _joined(fields[name] or ())
            if type == "terminal" and fields.get("output"):
                fields["output"] = base64.b64decode(fields["output"]["data"])
            _patch(entry, fields)
        for name, value in DEFAULTS.get(type, {}).items():
            entry.setdefault(name, value)

    def _entry(self, type, id):
        entry = self._by_key.get((type, id))
        # A v1 editor only ever adds text to the last thing that it showed.
        split = self.version == 1 and type in ROLES.values()
        if entry is None or (split and entry is not self.entries[-1]):
            entry = self._by_key[type, id] = {"type": type, "id": id}
            self.entries.append(entry)
        return entry


def text_of(entry):
    return "".join(block.get("text", "") for block in entry.get("content", ()))


def _message_of_plain_chunk(update):
    kind = update["sessionUpdate"]
    is_chunk = kind.endswith("_chunk") and update.keys() == {
        "sessionUpdate",
        "messageId",
        "content",
    }
    return is_chunk and update["content"].keys() == {"type", "text"} and (kind, update["messageId"])


def _patch(target, fields):
    for name, value in fields.items():
        if name == "_meta" and value is not None:
            merged = {**target.get(name, {}), **value}
            value = {key: item for key, item in merged.items() if item is not None} or None
        if value is None or value == []:
            target.pop(name, None)
        else:
            target[name] = value


def _joined(blocks):
    """Chunk boundaries are invisible, so neighbouring plain texts count as one."""
    joined = []
    for block in blocks:
        if joined and joined[-1].keys() == block.keys() == {"type", "text"}:
            block = {"type": "text", "text": joined.pop()["text"] + block["text"]}
        joined.append(block)
    return joined
