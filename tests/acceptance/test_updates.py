"""How each kind of update reaches v1 and v2 clients, live and in replay."""

import base64

import pytest

from tests.support.client import emit, text_block
from tests.support.databases import sql

ALL_V1_GATES = {"plan": {}, "session": {"notices": {}, "compaction": {}, "cursors": {}}}
ENTRY = {"content": "step", "priority": "high", "status": "pending"}


def content(text):
    return {"type": "content", "content": text_block(text)}


def tool(**fields):
    return emit("tool_call_update", toolCallId="t", **fields)


@pytest.fixture
def show(spawn, sqlite_db):
    """Run steps, and return the client and the views that it got live and from a replay."""

    def show(version, *steps, capabilities=None):
        client = spawn(sqlite_db, version, capabilities=capabilities)
        session = client.new_session()
        client.prompt(session, *steps)
        return client, client.view(session), client.load(session)

    return show


def test_upserts_keep_clear_and_replace_in_place(show):
    _, live, replay = show(
        2,
        emit("agent_message_chunk", messageId="m", content=text_block("draft")),
        tool(title="Read", kind="read", rawInput={"a": 1}, _meta={"x": 1, "y": 2}),
        emit("agent_thought", messageId="m", content=[text_block("own ID space")]),
        emit("agent_message", messageId="m", content=[text_block("final")]),
        emit("agent_message_chunk", messageId="m", content=text_block("!")),
        emit("tool_call_content_chunk", toolCallId="t", content=content("out")),
        tool(kind=None, rawInput=None, status="completed", _meta={"x": None, "z": 3}),
    )
    call = {"title": "Read", "kind": "other", "status": "completed", "_meta": {"y": 2, "z": 3}}
    assert live.entries[1:] == [
        {"type": "agent", "id": "m", "content": [text_block("final!")]},
        {"type": "tool_call", "id": "t", "content": [content("out")], **call},
        {"type": "thought", "id": "m", "content": [text_block("own ID space")]},
    ]
    assert replay.entries == live.entries


def test_a_finished_tool_call_never_reopens(show, version):
    client, live, replay = show(
        version,
        tool(title="Build", status="in_progress"),
        tool(status="pending"),
        tool(status="completed"),
        tool(status="in_progress"),
        tool(title="Built"),
        tool(status=None),
    )
    statuses = [update["status"] for update in client.updates() if "status" in update]
    assert statuses[0] == "in_progress"
    assert "pending" not in statuses
    assert set(statuses[statuses.index("completed") :]) == {"completed"}
    for view in (live, replay):
        assert [(c["title"], c["status"]) for c in view.of("tool_call")] == [("Built", "completed")]


def test_unknown_kinds_and_fields_survive_in_v2_and_are_kept_from_v1(spawn, db):
    custom = {"sessionUpdate": "_vendor/chart", "points": [1, 2.5, None]}
    hologram = {"type": "_vendor/hologram", "depth": 3}
    client = spawn(db)
    session = client.new_session()
    client.prompt(
        session,
        ("emit", custom),
        tool(title="T", status="completed", futureField={"a": None}),
        emit("agent_message", messageId="m", content=[hologram, text_block("flat")]),
    )
    replay = client.load(session)
    assert client.updates(kind="_vendor/chart") == [custom, custom]
    assert replay.of("tool_call")[0]["futureField"] == {"a": None}
    assert replay.of("agent")[0]["content"] == [hologram, text_block("flat")]
    assert spawn(db, 1).load(session).of("agent")[0]["content"] == [text_block("flat")]
    assert sql(db, "SELECT count(*) FROM acp_events WHERE kind = '_vendor/chart'") == [(1,)]


def test_v1_gets_a_tool_call_first_and_only_values_that_it_knows(show):
    client, live, replay = show(
        1,
        tool(title="Ask", kind="_custom", status="paused", capabilities={"cancel": {}}),
        emit("tool_call_content_chunk", toolCallId="t", content=content("one")),
        emit("tool_call_content_chunk", toolCallId="t", content=content("two")),
        tool(status="cancelled"),
    )
    first, *rest = [update for update in client.updates() if "toolCallId" in update][:4]
    assert (first["sessionUpdate"], first["status"]) == ("tool_call", "in_progress")
    assert {update["sessionUpdate"] for update in rest} == {"tool_call_update"}
    [call] = live.of("tool_call")
    assert (call["kind"], call["status"]) == ("other", "failed")
    assert call["content"] == [content("one"), content("two")]
    assert replay.of("tool_call") == [call]


def test_v1_gets_only_the_new_part_of_a_whole_message(show):
    _, live, replay = show(
        1,
        emit("agent_message_chunk", messageId="m", content=text_block("Hel")),
        emit("agent_message", messageId="m", content=[text_block("Hello")]),
    )
    assert live.texts() == replay.texts() == ["Hello"]


def test_a_v1_diff_stays_whole_for_v1_and_becomes_a_patch_for_v2(show, spawn, sqlite_db):
    diff = {"type": "diff", "path": "/a.py", "oldText": "old\n", "newText": "new\n"}
    edit = emit("tool_call", toolCallId="t", title="Edit", status="completed", content=[diff])
    client, live, replay = show(1, edit)
    assert live.of("tool_call")[0]["content"] == replay.of("tool_call")[0]["content"] == [diff]

    [call] = spawn(sqlite_db, 2).load(client.list_sessions()[0]["sessionId"]).of("tool_call")
    assert call["content"][0]["changes"] == [{"operation": "modify", "path": "/a.py"}]
    assert "-old\n+new\n" in call["content"][0]["patch"]["text"]


def test_a_v2_terminal_is_replayed_whole_and_is_plain_text_in_v1(show, version):
    chunks = [base64.b64encode(data).decode() for data in (b"\x1b[31mre", b"d\x1b[0m")]
    _, live, replay = show(
        version,
        emit("terminal_update", terminalId="term", command="ls"),
        tool(
            title="List", status="in_progress", content=[{"type": "terminal", "terminalId": "term"}]
        ),
        *(emit("terminal_output_chunk", terminalId="term", data=data) for data in chunks),
        tool(status="completed"),
    )
    for view in (live, replay):
        if version == 2:
            assert view.of("terminal")[0]["output"] == b"\x1b[31mred\x1b[0m"
        else:
            [shown] = view.of("tool_call")[0]["content"]
            assert "$ ls\nred\n" in shown["content"]["text"]


@pytest.mark.parametrize(
    ("version", "capabilities"), [(1, {}), (1, ALL_V1_GATES), (2, {})], ids=["v1", "gates", "v2"]
)
def test_newer_kinds_reach_only_clients_that_asked_for_them(show, version, capabilities):
    _, live, replay = show(
        version,
        emit("notice", severity="warning", title="Slow"),
        emit("compaction_update", compactionId="c", status="in_progress"),
        emit("compaction_summary_chunk", compactionId="c", content=text_block("So far")),
        emit("compaction_update", compactionId="c", status="completed"),
        emit("plan_update", plan={"type": "markdown", "planId": "notes", "content": "# Plan"}),
        emit("prompt_suggestions_update", suggestions=[{"prompt": [text_block("More")]}]),
        ("say", "done"),
        capabilities=capabilities,
    )
    asked = version == 2 or bool(capabilities)
    assert ("notice" in live.latest) == ("cursor_update" in replay.latest) == asked
    assert "notice" not in replay.latest
    compaction = {"type": "compaction", "id": "c", "status": "completed"}
    for view in (live, replay):
        assert view.texts() == ["done"]
        assert view.plans == ({"notes": "# Plan"} if asked else {})
        assert view.of("compaction") == [compaction | {"summary": [text_block("So far")]}] * asked


def test_a_plan_is_replaced_and_removed(show, version):
    done = ENTRY | {"status": "completed"}
    client, live, replay = show(
        version, emit("plan", entries=[ENTRY]), emit("plan", entries=[done])
    )
    assert live.plans == replay.plans == {"main": [done]}
    session = client.list_sessions()[0]["sessionId"]
    client.prompt(session, emit("plan_removed", planId="main"))
    assert not client.view(session).plans.get("main")
    assert not client.load(session).plans.get("main")


def test_partial_usage_is_merged(show, version):
    _, live, replay = show(
        version,
        emit("usage_update", used=1),
        emit("usage_update", size=100),
        emit("usage_update", used=7),
    )
    assert live.usage == replay.usage == {"used": 7, "size": 100}


def test_a_backend_changes_its_mode_and_commands(show, version):
    command = {"name": "deploy", "description": "Ship it"}
    client, live, _ = show(
        version,
        emit("current_mode_update", currentModeId="code"),
        emit("available_commands_update", availableCommands=[command]),
    )
    expected = command if version == 1 else command | {"type": "command"}
    assert live.latest["available_commands_update"]["availableCommands"] == [expected]
    for holder in (live.latest["config_option_update"], client.setup):
        assert holder["configOptions"][0]["currentValue"] == "code"
