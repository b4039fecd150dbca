"""Checks the frames that a host sends against the TypeScript SDK's JSON schemas.

The schemas' own envelope accepts any params, so each payload is checked against its own entry.
A test that sends an unknown field on purpose starts its name with "future".
"""

import functools
import json

import jsonschema_rs

from tests.support.needs import SDK_DIR, why_no_typescript_sdk

ENVELOPE = {"jsonrpc", "id", "method", "params", "result", "error"}

# What a client must have offered before it is sent each update kind or request.
V1_GATES = {
    "plan_update": "plan",
    "plan_removed": "plan",
    "notice": "session.notices",
    "token_usage": "session.tokenUsage",
    "session_rewound": "session.rewind",
    "compaction_update": "session.compaction",
    "compaction_summary_chunk": "session.compaction",
    "cursor_update": "session.cursors",
    "prompt_suggestions_update": "session.promptSuggestions",
    "subagent_update": "subagents",
    "session_message": "subagents",
    "session_message_chunk": "subagents",
    "fs/read_text_file": "fs.readTextFile",
    "fs/write_text_file": "fs.writeTextFile",
    **{
        f"terminal/{action}": "terminal"
        for action in ("create", "output", "release", "wait_for_exit", "kill")
    },
}
# The schema has dropped these fields, but clients built on TypeScript SDK 2.14 read no others.
EARLIER = {"PromptResponse": {"usage"}, "IdleStateUpdate": {"usage"}}
V2_GATES = {name: V1_GATES[name] for name in ("prompt_suggestions_update", "session_rewound")}


def faults(frame, version, capabilities, answers=None):
    """What is wrong with a frame. `answers` is the method of the request that it responds to."""
    found = [f"extra field {name!r}" for name in frame.keys() - ENVELOPE]
    if frame.get("jsonrpc") != "2.0" or len(frame.keys() & {"method", "result", "error"}) != 1:
        found.append("not a JSON-RPC message")
    for gate in _gates(frame, version):
        if not _offers(capabilities, gate):
            found.append(f"the client did not offer {gate}")
    if not why_no_typescript_sdk():
        found += _schema(version).faults(frame, answers)
    return found


def _gates(frame, version):
    gates = V1_GATES if version == 1 else V2_GATES
    body = frame.get("params") or frame.get("result")
    if not isinstance(body, dict):
        return
    body = body.get("update", body)
    if (name := body.get("sessionUpdate", frame.get("method"))) in gates:
        yield gates[name]
    if name == "elicitation/create":
        yield f"elicitation.{body.get('mode')}"
    if version == 1 and any(o.get("type") == "boolean" for o in body.get("configOptions") or ()):
        yield "session.configOptions.boolean"


def _offers(capabilities, path):
    for name in path.split("."):
        capabilities = capabilities.get(name) if isinstance(capabilities, dict) else None
    return capabilities not in (None, False)


class _Schema:
    def __init__(self, version):
        path = SDK_DIR / "schema" / f"v{version}" / "schema.unstable.json"
        self._definitions = json.loads(path.read_bytes())["$defs"]
        self._names = {
            (definition["x-method"], name.endswith("Response")): name
            for name, definition in self._definitions.items()
            if "x-method" in definition
        }
        updates = self._definitions["SessionUpdate"]
        self._update_fields = {
            variant["properties"]["sessionUpdate"].get("const"): self._fields(variant)
            for variant in updates.get("oneOf") or updates["anyOf"]
        }
        self._compiled = {}

    def faults(self, frame, answers):
        if "error" in frame:
            return self._check("Error", frame["error"])
        method = frame.get("method", answers)
        if method is None or method.startswith("_"):
            return []
        name = self._names.get((method, "result" in frame))
        if name is None:
            return [f"{method} is not in this version"]
        found = self._check(name, frame.get("result", frame.get("params")))
        if method == "session/update" and not found:
            update = frame["params"]["update"]
            found = _extras(update, self._update_fields.get(update["sessionUpdate"], update.keys()))
        return found

    def _check(self, name, payload):
        if name not in self._compiled:
            entry = {"$ref": f"#/$defs/{name}"}
            validator = jsonschema_rs.Draft202012Validator({**entry, "$defs": self._definitions})
            self._compiled[name] = validator, self._fields(entry)
        validator, fields = self._compiled[name]
        if validator.is_valid(payload):
            return _extras(payload, fields)
        return [f"not a {name}: {error.message[-300:]}" for error in validator.iter_errors(payload)]

    def _fields(self, node):
        fields = set(node.get("properties", ()))
        if "$ref" in node:
            name = node["$ref"].rpartition("/")[2]
            fields |= self._fields(self._definitions[name]) | EARLIER.get(name, set())
        for keyword in ("allOf", "anyOf", "oneOf"):
            fields = fields.union(*map(self._fields, node.get(keyword, ())))
        return fields


_schema = functools.cache(_Schema)


def _extras(payload, fields):
    unknown = payload.keys() - fields
    return [f"extra field {name!r}" for name in unknown if not name.startswith("future")]
