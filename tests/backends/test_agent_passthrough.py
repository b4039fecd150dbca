"""Wrapping an agent takes nothing away."""

import json
import os
import subprocess

from tests.support.client import counted, emit, text_block
from tests.support.processes import stdio_command
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire

FILES = {"fs": {"readTextFile": True, "writeTextFile": True}, "terminal": True}
FORMS = {"elicitation": {"form": {}}}
FORM = {"mode": "form", "message": "Name?", "requestedSchema": {"type": "object", "properties": {}}}
NEWLINE = ("say", "\n")
YES = [{"optionId": "yes", "name": "Yes", "kind": "allow_once"}]


def test_capabilities_are_the_agents_own(puppet, agent_version, version):
    client = puppet.host(version, {"_meta": {"editor": 1}, **FORMS})
    offered = client.agent["agentCapabilities" if version == 1 else "capabilities"]
    if version == 1:
        assert [name for name, has in offered["promptCapabilities"].items() if has] == ["audio"]
        assert offered["mcpCapabilities"] == {"http": True, "sse": False}
    else:
        assert offered["session"]["prompt"] == {"audio": {}, "delivery": {"steer": {}, "queue": {}}}
        assert "systemPrompt" not in offered["session"]
    assert offered["_meta"]["puppet"] == 1
    assert client.agent["agentInfo" if version == 1 else "info"]["name"] == "puppet"
    heard = puppet.heard("initialize")[-1]
    told = heard["clientCapabilities" if agent_version == 1 else "capabilities"]
    assert (told["_meta"], told["elicitation"]) == ({"editor": 1}, {"form": {}})
    assert "fs" not in told
    assert heard["clientInfo"] == {"name": "test-client", "version": "1"}


def test_a_v1_agent_that_repeats_the_requested_version_is_still_v1(puppet):
    puppet.set(echo_version=True)
    client = puppet.host(2)
    assert client.prompt(client.new_session(), "hi") == "heard: hi"


def test_servers_meta_and_extensions_pass_both_ways(puppet, agent_version, version):
    client = puppet.host(version)
    server = {"name": "tools", "command": "/bin/true", "args": [], "env": []}
    typed = {"type": "stdio", **server}
    session = client.new_session(mcpServers=[typed if version == 2 else server], _meta={"a": 1})
    assert client.setup["_meta"] == {"new": 1}
    (heard,) = puppet.heard("session/new")
    assert heard["mcpServers"] == [typed if agent_version == 2 else server]
    assert heard["_meta"] == {"a": 1}

    echo = client.request("_puppet/echo", {"sessionId": session, "say": 1})
    assert echo == {"echo": 1, "known": True}
    assert client.request("_puppet/echo", {"say": 2}) == {"echo": 2, "known": False}
    assert client.refused("_puppet/other") == -32601
    client.notify("_puppet/hint", {"sessionId": session})
    eventually(lambda: puppet.heard("_puppet/hint"))
    assert '"id"' not in (puppet.folder / "heard.jsonl").read_text().splitlines()[-1]

    client.handlers["_editor/ask"] = lambda params: params["sessionId"] == session
    usage = {"totalTokens": 3, "inputTokens": 1, "outputTokens": 2}
    turn = client.start_prompt(
        session,
        ("send", {"method": "_editor/note", "params": {"sessionId": "$SESSION"}}),
        ("request", "_editor/ask", {}),
        ("end", {"stopReason": "max_tokens", "usage": usage, "_meta": {"c": 3}}),
        _meta={"b": 2},
    )
    assert turn.text() == "true"
    assert turn.outcome().items() >= {"stopReason": "max_tokens", "_meta": {"c": 3}}.items()
    assert turn.outcome()["usage"] == usage
    assert client.received("_editor/note")[0]["params"] == {"sessionId": session}
    assert puppet.heard("session/prompt")[0]["_meta"] == {"b": 2}


def test_a_v1_client_shows_the_same_with_and_without_the_host(puppet, connect):
    puppet.set(greeting="Hello. ")
    diff = {"type": "diff", "path": "/a", "oldText": "a\n", "newText": "b\n"}
    image = {"type": "image", "data": "AA==", "mimeType": "image/png"}
    first = [
        emit("agent_thought_chunk", content=text_block("Hmm")),
        ("say", "One "),
        emit("agent_message_chunk", content=image),
        emit("tool_call", toolCallId="t", title="Edit", rawInput={"sessionId": 1}, _meta={"x": 1}),
        emit("tool_call_update", toolCallId="t", title=None, status="failed", content=[diff]),
        ("say", "two", "own-id"),
        emit("plan", entries=[{"content": "Go", "priority": "low", "status": "pending"}]),
        emit("current_mode_update", currentModeId="code"),
        emit("usage_update", used=1, size=9),
        emit("session_info_update", title="Edits"),
    ]
    shown = []
    for client in (connect(ProcessWire(puppet.command), 1), puppet.host(1)):
        session = client.new_session()
        client.wait_text("Hello. ")
        client.prompt(session, *first)
        client.prompt(session, ("count", 3000))
        view = client.view(session)
        assert view.texts()[-1] == counted(0, 3000)
        entries = [e if e["type"] == "tool_call" else e | {"id": None} for e in view.entries]
        latest = [view.latest[f"{kind}_update"] for kind in ("available_commands", "current_mode")]
        shown.append((entries, view.plans, view.usage, view.info, latest, client.setup["modes"]))
    assert shown[0] == shown[1]


def test_a_login_holds_for_all_of_a_clients_sessions(puppet, agent_version, version):
    puppet.set(version=agent_version, login=True)
    client = puppet.host(version, FORMS)
    login, logout = ("authenticate", "logout") if version == 1 else ("auth/login", "auth/logout")
    assert [method["name"] for method in client.agent["authMethods"]] == ["Password"]
    assert client.refused("session/new", client.setup_params()) == -32000
    assert client.request("auth/status") == {"state": "unauthenticated"}

    call = client.start(login, {"methodId": "password"}, id="my-login")
    question = client.asked("elicitation/create")
    assert question["params"]["requestId"] == "my-login"
    client.answer(question, {"action": "accept", "content": {}})
    assert call.result() == {}
    assert client.received("auth/status_update")[0]["params"] == {"state": "authenticated"}
    client.request("session/close", {"sessionId": client.new_session()})
    session = client.new_session()
    assert client.prompt(session, "hi") == "heard: hi"

    client.request(logout)
    assert client.start_prompt(session, "hi").outcome()["error"]["code"] == -32000


def test_a_logout_reaches_a_replaced_agent_that_still_has_sessions(puppet):
    puppet.set(login=True)
    client = puppet.host(1, FORMS)
    client.handlers["elicitation/create"] = lambda params: {"action": "accept"}
    client.request("authenticate", {"methodId": "password"})
    staying, moving = client.new_session(), client.new_session()
    client.request("session/close", {"sessionId": moving})
    client.resume(moving)
    assert client.start_prompt(moving, "hi").error()["code"] == -32000  # from a new process
    client.prompt(staying, "hi")
    client.request("logout")
    assert client.start_prompt(staying, "hi").error()["code"] == -32000


def test_a_terminal_login_reaches_the_agent_itself(puppet):
    puppet.set(login=True)
    method = puppet.host(1, {"auth": {"terminal": True}}).agent["authMethods"][1]
    command = stdio_command(puppet.db, "--", *puppet.command, *method["args"], backend=None)
    done = subprocess.run(command, env=os.environ | method["env"], input=b"", capture_output=True)
    assert done.stdout == b"Logged in on the terminal\n"


def test_an_elicitation_passes_through(puppet, agent_version, version):
    client = puppet.host(version, FORMS)
    answer = {"action": "accept", "content": {"name": "Ada"}}
    client.handlers["elicitation/create"] = lambda params: answer
    said = client.prompt(client.new_session(), ("request", "elicitation/create", FORM))
    assert json.loads(said) == answer


def test_an_agent_can_withdraw_its_question(puppet, gate):
    client, held = puppet.host(), gate()
    params = {"sessionId": "$SESSION", "toolCall": {"toolCallId": "t"}, "options": YES}
    turn = client.start_prompt(
        client.new_session(),
        emit("tool_call", toolCallId="t", title="Delete it"),
        ("send", {"id": "q", "method": "session/request_permission", "params": params}),
        held.step,
        ("send", {"method": "$/cancel_request", "params": {"requestId": "q"}}),
    )
    question = client.asked()
    assert question["params"]["title"] == "Delete it"
    held.open()
    client.wait_withdrawn(question)
    assert turn.stop_reason() == "end_turn"


def test_subagents_speak_ask_and_can_be_cancelled(puppet, version, gate):
    client, held = puppet.host(version, {"subagents": {}} if version == 1 else None), gate()
    session = client.new_session()
    permission = {"sessionId": "kid", "toolCall": {"toolCallId": "t"}, "options": YES}
    turn = client.start_prompt(
        session,
        emit("subagent_update", sessionId="kid", title="Helper", state={"state": "running"}),
        (*emit("agent_message_chunk", content=text_block("from the child")), "kid"),
        ("request", "session/request_permission", permission),
        held.step,
    )
    question = client.asked()
    assert question["params"]["sessionId"] == "kid"
    client.choose(question, "yes")
    client.cancel("kid")
    assert eventually(lambda: puppet.heard("session/cancel")) == [{"sessionId": "kid"}]
    held.open()
    assert turn.stop_reason() == "end_turn"
    assert client.view("kid").texts() == ["from the child"]


def test_a_v2_agent_can_work_unprompted_and_in_the_background(puppet, gate):
    puppet.set(version=2)
    client, held = puppet.host(), gate()
    session = client.new_session()
    job = [{"type": "tool_call", "toolCallId": "job"}]
    client.prompt(
        session,
        emit("tool_call_update", toolCallId="job", title="Build", status="in_progress"),
        ("end", {"stopReason": "end_turn", "background": job}),
        ("later", str(held.path), ["say", "Halfway"]),
    )
    client.request("tool_call/cancel", {"sessionId": session, "toolCallId": "job"})
    assert puppet.heard("tool_call/cancel")[0]["toolCallId"] == "job"
    since = client.mark()
    held.open()
    assert client.wait_update("state_update", since, state="idle")["background"] == job
    seen = [update.get("state", "said") for update in client.updates(session, since)]
    assert seen == ["running", "said", "idle"]
    client.prompt(session, "next")
    assert puppet.handed_over is None
    client.prompt(session, ("crash", "bye"), expect="error")
    assert client.view(session).latest["state_update"]["background"] == []
    assert client.view(session).of("tool_call")[0]["status"] == "cancelled"


def test_files_and_terminals_go_to_the_client(puppet):
    client = puppet.host(1, FILES)
    client.handlers["fs/read_text_file"] = lambda params: {"content": "unsaved"}
    client.handlers["terminal/create"] = lambda params: {"terminalId": "term"}
    session = client.new_session()
    assert "unsaved" in client.prompt(session, ("request", "fs/read_text_file", {"path": "/a"}))
    shown = [{"type": "terminal", "terminalId": "term"}]
    client.prompt(
        session,
        ("request", "terminal/create", {"command": "ls"}),
        emit("tool_call", toolCallId="t", title="ls", content=shown),
    )
    assert client.view(session).of("tool_call")[0]["content"] == shown
    assert client.received("terminal/create")[0]["params"]["sessionId"] == session


def test_with_no_client_for_them_files_come_from_inside_the_roots(puppet, gate, tmp_path):
    root, outside, held = tmp_path / "project", tmp_path / "outside.txt", gate()
    root.mkdir()
    outside.write_text("private")
    (root / "link").symlink_to(outside)
    (root / "a.txt").write_bytes(b"one\r\ntwo\r\nthree")
    os.mkfifo(root / "pipe")

    def read(path, **part):
        return ("request", "fs/read_text_file", {"path": str(root / path), **part})

    def write(path):
        return ("request", "fs/write_text_file", {"path": str(root / path), "content": "é\n"})

    steps = [read("a.txt", line=2, limit=1), write("new/b.txt"), read("missing"), read("link")]
    steps += [read("../outside.txt"), write("link"), read("pipe")]
    steps += [("request", "terminal/create", {"command": "ls"})]
    client = puppet.host(1, FILES)
    session = client.new_session(cwd=str(root))
    turn = client.start_prompt(session, held.step, *(s for step in steps for s in (step, NEWLINE)))
    held.wait_until_reached()
    probe = client.start("_puppet/ask")
    client.asked("_editor/ask")
    client.wire.end_input()  # it still reads, but can answer nothing
    assert "disconnected" in probe.result()["error"]["message"]
    held.open()
    content, written, *refused = map(json.loads, turn.text().splitlines())
    assert (content, written) == ({"content": "two\r\n"}, {})
    assert (root / "new" / "b.txt").read_text() == "é\n"
    assert [each["error"]["code"] for each in refused] == [-32002, *[-32602] * 4, -32601]
    assert "No attached client offers terminal/create" in refused[-1]["error"]["message"]
    assert outside.read_text() == "private"


def test_files_are_refused_where_they_were_never_offered(puppet, tmp_path):
    client = puppet.host(2)
    step = ("request", "fs/read_text_file", {"path": str(tmp_path / "puppet.json")})
    assert json.loads(client.prompt(client.new_session(), step))["error"]["code"] == -32601
