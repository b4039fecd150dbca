"""Turning a fuzzer's bytes into JSON that is nearly right, which gets further than noise does."""

import json

from tests.support.updates import text

IMAGE = {"type": "image", "data": "AA==", "mimeType": "image/png"}
CONTENT = [
    {"type": "content", "content": text("out")},
    {"type": "terminal", "terminalId": "a"},
    {"type": "diff", "path": "/f", "oldText": "a\n", "newText": "b"},
    {"type": "diff", "changes": [{"operation": "add", "path": "/f"}], "patch": {"text": "+a"}},
]
BLOCKS = [
    text("**hi** [a](b)"),
    IMAGE,
    {"type": "resource", "resource": {"uri": "file:///f", "text": "t"}},
    {"type": "resource_link", "name": "n", "uri": "file:///f"},
]
CALL = {
    "toolCallId": "a",
    "title": "T",
    "name": "n",
    "kind": "edit",
    "status": "in_progress",
    "content": CONTENT,
    "locations": [{"path": "/f", "line": 1}],
    "rawInput": {"command": "ls"},
    "rawOutput": "line\n" * 120,
}
STEPS = [{"content": "step", "priority": "low", "status": "in_progress"}]
MODE = {"id": "mode", "name": "Mode", "category": "mode", "type": "select", "currentValue": "a"}
CHOICES = [{"value": "a", "name": "A"}, {"group": "g", "options": [{"value": "b"}]}]
OPTIONS = [{"optionId": "a", "name": "Allow", "kind": "allow_once"}]
ENDING = {"stopReason": "error", "error": {"code": 1, "message": "m"}, "usage": {"inputTokens": 1}}


def _updates(*pairs):
    return [{"sessionUpdate": kind, **fields} for kind, fields in pairs]


UPDATES = _updates(
    ("user_message", {"messageId": "a", "content": BLOCKS}),
    ("agent_message", {"messageId": "a", "content": BLOCKS, "_meta": {"acp_host/notice": True}}),
    ("agent_message_chunk", {"messageId": "a", "content": text("hi")}),
    ("agent_thought_chunk", {"messageId": "b", "content": IMAGE}),
    ("user_message_chunk", {"messageId": "b", "content": text("hi")}),
    ("session_message", {"messageId": "a", "senderSessionId": "a", "content": BLOCKS}),
    ("session_message_chunk", {"messageId": "a", "content": text("hi")}),
    ("tool_call", CALL),
    ("tool_call_update", CALL),
    ("tool_call_update", {"toolCallId": "a", "status": "completed"}),
    *(("tool_call_content_chunk", {"toolCallId": "a", "content": item}) for item in CONTENT),
    ("terminal_update", {"terminalId": "a", "command": "ls", "output": {"data": "aGk="}}),
    ("terminal_update", {"terminalId": "a", "exitStatus": {"exitCode": 1, "signal": "x"}}),
    ("terminal_output_chunk", {"terminalId": "a", "data": "aGk="}),
    ("compaction_update", {"compactionId": "a", "status": "completed", "summary": BLOCKS}),
    ("compaction_summary_chunk", {"compactionId": "a", "content": text("hi")}),
    ("plan", {"entries": STEPS}),
    ("plan_update", {"plan": {"type": "items", "planId": "a", "entries": STEPS}}),
    ("plan_update", {"plan": {"type": "markdown", "planId": "a", "content": "# p"}}),
    ("plan_removed", {"planId": "a"}),
    ("subagent_update", {"sessionId": "a", "title": "T", "description": "d"}),
    ("cursor_update", {"cursorId": "a", "anchor": {"position": "after", "messageId": "a"}}),
    ("state_update", {"state": "running"}),
    ("state_update", {"state": "idle", **ENDING}),
    ("state_update", {"state": "idle", "background": [{"type": "terminal", "terminalId": "a"}]}),
    ("notice", {"severity": "info", "title": "T", "description": "d"}),
    ("usage_update", {"used": 1, "size": 2, "cost": {"amount": 0.5, "currency": "USD"}}),
    ("session_info_update", {"title": "T", "_meta": {"a": 1}}),
    ("config_option_update", {"configOptions": [MODE | {"options": CHOICES}]}),
    ("current_mode_update", {"currentModeId": "b"}),
    ("available_commands_update", {"availableCommands": [{"name": "c", "input": {"hint": "h"}}]}),
    ("prompt_suggestions_update", {"suggestions": ["a"]}),
    ("_custom", {"a": 1}),
)
_SUBJECTS = [{"type": "tool_call", "toolCall": CALL}, {"type": "command", "command": "ls"}]
_QUESTIONS = [
    *(("session/request_permission", {"subject": s, "options": OPTIONS}) for s in _SUBJECTS),
    ("elicitation/create", {"mode": "form", "message": "m", "requestedSchema": {}}),
]
_CHOSEN = {"outcome": {"outcome": "selected", "optionId": "a"}, "action": "accept"}
FACTS = _updates(
    ("_host/created", {"cwd": "/w", "owner": "a", "forkedFrom": "b"}),
    ("_host/settings", {"additionalDirectories": ["/a"], "backend": "b", "chosen": {"a": "b"}}),
    ("_host/settings", {"systemPrompt": {"mode": "append", "content": BLOCKS}}),
    ("_host/prompt_held", {"promptId": "a", "prompt": BLOCKS, "host": "h", "key": "k"}),
    ("_host/prompt_inserted", {"promptId": "a", "key": "k"}),
    ("_host/prompt_dropped", {"promptId": "a", "reason": "expired"}),
    *(("_host/asked", {"askId": "a", "method": m, "params": p}) for m, p in _QUESTIONS),
    ("_host/answered", {"askId": "a", "result": _CHOSEN}),
    ("_host/note", {"noteId": "a", "value": 1}),
    *((f"_host/{name}", {}) for name in ("cancelled", "archived", "deleted", "restored")),
)
_PAIRS = [{"name": "n", "value": "v"}]
PARAMS = {
    "sessionId": "a",
    "cwd": "/w",
    "additionalDirectories": ["/a"],
    "prompt": BLOCKS,
    "mcpServers": [
        {"name": "s", "command": "c", "args": ["--key", "abcdefgh"], "env": _PAIRS},
        {"type": "http", "name": "s", "url": "http://u:p%40ss@h/?k=abcdefgh", "headers": _PAIRS},
    ],
    "systemPrompt": {"mode": "append", "content": BLOCKS},
    "configOptions": [{"configId": "a", "value": True, "type": "boolean"}],
    "configId": "a",
    "value": "b",
    "modeId": "a",
    "title": "T",
    "idempotencyKey": "k",
    "protocolVersion": 2,
    "info": {"name": "n", "version": "1"},
    "methodId": "m",
    "capabilities": {"_meta": {}},
    "clientCapabilities": {"fs": {"readTextFile": True}},
}


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


ODD = [
    *(None, True, False, 0, -1, 2**31, 2**63 - 1, 2**64 - 1, 1e308, -1e308, 5e-324, 0.5),
    *("", "a", "b", "\0", "a\0b", "\\u0000", "\ud800", "\x01", "\x1b[2J", "%s{}", "é漢😀", "`\n"),
    "".join(chr(0x20000 + n * 7919 % 40_000) for n in range(512)),
    "".join(chr(0x20000 + n * 7919 % 40_000) for n in range(128)),
    *("x" * 600, "text", "diff", "terminal", "idle", "failed", "_host/child", "_host/asked"),
    *([], {}, [None], [[]], [{}], ["a"], {"a": {}}, {"\0": "\0"}, {"type": []}, [{"type": "text"}]),
    *(nested(195), nested(207), nested(251), BLOCKS, CONTENT),
]


class Choices:
    """Decisions, read from bytes. Once those run out, every decision is the first option."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, bound):
        return next(self._bytes, 0) % bound

    def pick(self, options):
        return options[self.below(len(options))]

    def text(self):
        pieces = ["a", '"', "\\", "\n", "\0", "é", "😀", "a line of output\n" * 3]
        return "".join(self.pick(pieces) for _ in range(self.below(12)))

    def bent(self, value):
        """The value, with up to three of its parts removed or replaced."""
        for _ in range(self.below(4)):
            value = self._bend(value)
        return value

    def _bend(self, holder):
        copy = holder.copy()
        key = (
            self.pick(list(copy) if isinstance(copy, dict) else range(len(copy))) if copy else None
        )
        if key is None:
            return copy
        if isinstance(copy[key], dict | list) and self.below(4):
            copy[key] = self._bend(copy[key])
        elif self.below(8) == 7:
            del copy[key]
        else:
            copy[key] = self.pick(ODD)
        return copy

    def several(self, templates, most=16):
        return [self.bent(self.pick(templates)) for _ in range(1 + self.below(most))]


# No NUL: a path with one makes the policy fail, and so deny.
PATTERNS = [
    *("*", "ls *", "ls", "execute", "Bash", "ada", "src/**", "/", ".", "./", "..", "../*", "**"),
    *("[", "[z-a]", "a**b", "~", "~nobody-here/a", "é", "\\", "'", "x" * 5000, "//"),
]
_STRAY_LINES = ["[rule]", "modes = 1", 'modes = ["auto"]', "rule = [{}]", "x = " + "[" * 2000, "="]


def policy_file(choices):
    lines = []
    for _ in range(choices.below(3)):
        lines += ["[[rule]]", f'action = "{choices.pick(["allow", "deny", "ask", "Allow"])}"']
        for _ in range(choices.below(3)):
            key = choices.pick(["command", "path", "kind", "tool", "user"])
            value = choices.pick(PATTERNS if choices.below(8) < 7 else ODD)
            lines.append(f"{key} = {json.dumps(value)}")
    if choices.below(8) == 7:
        lines.insert(choices.below(len(lines) + 1), choices.pick(_STRAY_LINES))
    start = choices.pick([b""] * 6 + [b"\xef\xbb\xbf", b"\xff"])
    return start + choices.pick(["\n", "\r\n"]).join(lines).encode()
