"""One session, direct and wrapped. They differ only as docs/agents.md says."""

import json
import os
from pathlib import Path

import pytest

from tests.audit.readers import statuses
from tests.real_agents.model import TITLE
from tests.real_agents.sandbox import NAMES
from tests.support import logs
from tests.support.databases import sql
from tests.support.waiting import eventually

SERVED = {"options", "list", "resume", "close", "delete", "title", "fork", "archive", "status"}


def paths(value, path=()):
    """Each thing that is offered, as the path to it."""
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {found for name, item in items for found in paths(item, (*path, name))}
    return set() if value is False or path[-1] in ("_meta", "auth") else {(*path, str(value))}


def is_documented(path):
    """The host's own offer and its mark on a terminal login; and what is held back."""
    of_session = path[1] in ("session", "sessionCapabilities") and path[2] in SERVED
    login = path[0] == "authMethods" and path[2] == "env"
    steering = "delivery" in path or path[:2] == ("_meta", "steering")
    return (
        of_session
        or login
        or steering
        or "acp_host/seq" in path
        or path[:2] == ("_meta", "sessionRead")
    )


def work(editor):
    session = editor.begin()
    seen = {"setup": editor.setup | {"availableCommands": None}, "ends": []}
    for plan, choice in (("build", "allow_once"), ("refused", "reject_once")):
        editor.choice = choice
        seen["ends"].append(editor.do(session, plan))
    seen["asked"] = [f["params"]["options"] for f in editor.received("session/request_permission")]
    seen["transcript"] = editor.transcript(session)
    seen["files"] = sorted(os.listdir(editor.cwd))
    eventually(
        lambda: [row.get("title") for row in editor.list_sessions(cwd=editor.cwd)] == [TITLE]
    )
    return session, editor.plain(seen)


def without_prompts(transcript):
    return [entry for entry in transcript if entry["type"] != "user"]


@pytest.mark.parametrize(
    ("agent", "version"),
    [("claude", 1), ("claude", 2), ("codex", 1), ("codex", 2), ("opencode", 1), ("opencode", 2)],
)
def test_an_editor_sees_the_same_and_the_log_has_what_happened(editor, sandbox, agent, version):
    direct = editor(agent, version, wrapped=False, project="direct")
    wrapped = editor(agent, version, project="hosted")
    (_, expected), (session, seen) = work(direct), work(wrapped)

    if direct.version == version:
        differences = paths(direct.agent) ^ paths(wrapped.agent)
        assert [path for path in differences if not is_documented(path)] == []
        if "modes" not in expected["setup"]:  # a mode option is offered as modes too
            seen["setup"].pop("modes", None)
        assert seen == expected
    else:  # the agent speaks only v1, so the host has translated
        assert (direct.version, wrapped.version) == (1, 2)
        for name in ("files", "asked"):
            assert seen[name] == expected[name]
        outline = [
            [(e["type"], e.get("title") or e["content"], e.get("status")) for e in entries]
            for entries in (expected["transcript"], without_prompts(seen["transcript"]))
        ]
        assert outline[0] == outline[1]

    wrapped.quit()
    sandbox.cli("stop")
    again = editor(agent, version, project="hosted")
    again.load(session)
    replayed = again.plain(again.transcript(session))
    assert without_prompts(replayed) == without_prompts(seen["transcript"])

    assert seen["files"] == ["checked.txt", "greeting.txt", "linted.txt"]
    db, written = sandbox.db, Path(wrapped.cwd, "greeting.txt")
    assert sql(db, "SELECT session_id, agent, agent_session_id, title FROM acp_sessions") == [
        (session, NAMES[agent], session, TITLE)
    ]
    changed = "SELECT DISTINCT path FROM acp_files WHERE operation != 'execute' AND turn = 1"
    assert sql(db, changed) == [(str(written),)] and written.read_text() == "hello\n"
    outcomes = sql(db, "SELECT DISTINCT turn, outcome FROM acp_permissions ORDER BY turn")
    assert outcomes == [(1, "allow_once"), (2, "reject_once")]
    commands = "SELECT coalesce(terminal_output, raw_output), exit_code, status FROM acp_tool_calls"
    checked, linted, refused = sql(db, f"{commands} WHERE kind = 'execute' ORDER BY seq")
    assert "first okapi" in checked[0] and "second okapi" in checked[0] and "quagga" in linted[0]
    assert checked[2] == "completed" != refused[2]
    if agent != "opencode":  # which reports no terminals
        assert (checked[1], linted[1]) == (0, 3)
        hits = json.loads(sandbox.cli("search", "first second okapi", "--json"))
        assert "terminal" in [hit["type"] for hit in hits]
        assert "exit 3" in sandbox.cli("show", session)
    assert statuses(str(db), session)[-1] == "failed"
    decided = "SELECT permission FROM acp_tool_calls WHERE turn = 2 AND decided_by IS NOT NULL"
    assert sql(db, decided) == [("reject_once",)]
    # Each request has 20 tokens in and 7 out. The turn makes four, and Claude one for its title.
    (row,) = json.loads(sandbox.cli("usage", "--by", "agent", "--turn", "1", "--json"))["rows"]
    requests = {"claude": (4, 5), "codex": (4,), "opencode": (1,)}  # which reports only its last
    counted = [(NAMES[agent], 20 * n, 7 * n) for n in requests[agent]]
    assert (row["agent"], row["input_tokens"], row["output_tokens"]) in counted
    assert bool(row["cost"]) != bool(row["estimated_cost"])
    assert logs.problems(db) == []
