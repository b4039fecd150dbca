"""The model backend's own tools, its login, and MCP servers on the host's side."""

import json
import stat
import sys

import pytest

from acp_host.backends.model import ModelBackend
from acp_host.backends.model.login import login_file
from acp_host.backends.model.mcp_servers import _as_object
from acp_host.host.api.mcp_config import McpConfigError, read_servers
from tests.support.client import PERMISSION
from tests.support.databases import sql
from tests.support.model_provider import Reply
from tests.support.models import KEY, MCP_SERVER, MODELS, TOKEN, error_of, unasked
from tests.support.processes import ACP_HOST
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire

pytest_plugins = ["tests.support.models"]

CHAT = MODELS["chat"]
OWN = ["read_file", "search", "edit_file", "write_file", "run_command"]


@pytest.fixture
def client(hosted):
    return hosted(CHAT, tools=True)


@pytest.fixture
def use(client, provider):
    """`use(tool, **arguments)` has the model call it, unasked, and returns what it was told."""
    session = unasked(client)

    def use(tool, **arguments):
        provider.script(Reply(calls=[(tool, arguments)]))
        client.prompt(session, "Go")
        return provider.last.results[-1]

    return use


def test_an_edit_asks_with_its_diff_and_is_audited(
    hosted, provider, model, version, tmp_path, sqlite_db
):
    (file := tmp_path / "a.py").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    client = hosted(model, version, tools=True)
    session = client.new_session()
    edit = "edit_file", {"path": "a.py", "old_text": "one\ntwo", "new_text": "1\n2"}
    for choice in ("reject_once", "allow_once"):
        provider.script(Reply(calls=[("read_file", {"path": "a.py"}), edit]), "done")
        turn = client.start_prompt(session, "Edit")
        question = client.asked()
        assert "two" in str(client.view(session).of("tool_call")[-1]["content"])
        assert b"two" in file.read_bytes()
        client.choose(question, choice)
        assert turn.stop_reason() == "end_turn"
    assert file.read_bytes() == b"\xef\xbb\xbf1\r\n2\r\n" and len(client.received(PERMISSION)) == 2
    client.prompt(session, "And?")
    assert provider.last.results[-2:] == ["one\ntwo", f"Changed {file}"]
    changed = sql(
        sqlite_db, "SELECT path FROM acp_files WHERE operation = 'modify' AND status = 'completed'"
    )
    assert changed == [(str(file),)]


def test_a_file_that_changes_during_the_question_is_left_alone(client, provider, tmp_path):
    provider.script(Reply(calls=[("write_file", {"path": "new/a", "content": "theirs"})]))
    turn = client.start_prompt(client.new_session(), "Write")
    question = client.asked()
    (tmp_path / "new").mkdir()
    (tmp_path / "new/a").write_text("mine")
    client.choose(question, "allow_once")
    turn.end()
    assert (tmp_path / "new/a").read_text() == "mine" and "has changed" in provider.last.results[0]


def test_file_tools_stay_inside(use, tmp_path, tmp_path_factory, sqlite_db):
    (outside := tmp_path_factory.mktemp("outside") / "secret").write_text("okapi")
    (tmp_path / "link").symlink_to(outside)
    (tmp_path / "src").mkdir()
    (tmp_path / "src/b.py").write_text(f"x\nAn Okapi, {KEY}\n")
    for path in (str(outside), "link", f"../{outside.parent.name}/secret"):
        assert "outside the session" in use("read_file", path=path)
        assert "outside the session" in use("write_file", path=path, content="")
    assert "own database" in use("write_file", path=sqlite_db, content="")
    found = use("search", text="okapi")
    assert found.startswith("src/b.py:2: An Okapi") and KEY not in found and "\n" not in found
    assert use("search", names="*.py") == "src/b.py"
    assert "up to line 1 of 2" in use("read_file", path="src/b.py", limit=1)
    assert "0 times" in use("edit_file", path="src/b.py", old_text="none", new_text="")
    assert "path: Field required" in use("read_file") and outside.read_text() == "okapi"


def test_a_large_file(use, tmp_path, client):
    (file := tmp_path / "big").write_text(
        "hay\n" * 400_000 + "x" * 999 + "needle\n" + "hay\n" * 400_000
    )
    assert "was not searched" in use("search", text="needle")
    assert use("search", text="needle", path="big").endswith("xneedle")
    use("edit_file", path="big", old_text="needle", new_text="pin")
    assert file.stat().st_size == 3_201_003 and "xpin" in str(client.frames)
    assert len(str(client.frames)) < 100_000


def test_commands(use, offspring, sqlite_db, tmp_path):
    assert use("run_command", command="pwd; echo [$OPENAI_API_KEY]") == f"{tmp_path}\n[]\n"
    assert "[exit 3]" in use("run_command", command="echo oops >&2; exit 3").partition("oops")[2]
    assert "stopped after 1 seconds" in use(
        "run_command", command="sleep 600 & sleep 600", timeout=1
    )
    flood = use("run_command", command="seq 500000")
    assert len(flood) < 41_000 and flood.endswith("500000\n")
    assert not offspring.alive()
    assert sql(sqlite_db, "SELECT exit_code FROM acp_tool_calls WHERE turn = 2") == [(3,)]


def test_always_is_for_that_command_and_a_cancel_ends_it(client, provider, offspring):
    session = client.new_session()
    commands = ["ls", "ls", "sleep 600"]
    provider.script(*(Reply(calls=[("run_command", {"command": each})]) for each in commands))
    turn = client.start_prompt(session, "Run")
    client.choose(client.asked(), "allow_always")
    second = client.asked()
    assert second["params"]["title"] == "sleep 600"
    client.choose(second, "allow_once")
    eventually(lambda: any(each.startswith("sleep") for each in offspring.alive().values()))
    client.cancel(session)
    assert turn.stop_reason() == "cancelled"
    eventually(lambda: not offspring.alive())


def test_the_editors_files_and_terminal_come_first(spawn, sqlite_db, provider, tmp_path):
    offers = {"fs": {"readTextFile": True, "writeTextFile": True}, "terminal": True}
    client = spawn(sqlite_db, 1, backend=f"model:{CHAT}", capabilities=offers)
    client.handlers = {
        "fs/read_text_file": lambda _: {"content": "unsaved"},
        "terminal/create": lambda _: {"terminalId": "t"},
        "terminal/wait_for_exit": lambda _: {"exitCode": 0},
        "terminal/output": lambda _: {"output": "from the editor", "truncated": False},
        **dict.fromkeys(["fs/write_text_file", "terminal/release"], lambda _: {}),
    }
    edit = "edit_file", {"path": "a", "old_text": "un", "new_text": ""}
    provider.script(Reply(calls=[edit, ("run_command", {"command": "make"})]))
    client.prompt(unasked(client), "Go")
    assert client.received("fs/write_text_file")[0]["params"]["content"] == "saved"
    assert provider.last.results[1] == "from the editor" and not (tmp_path / "a").exists()
    assert client.received("terminal/release")


def test_it_reads_agents_md_and_linked_files(client, provider, tmp_path):
    (tmp_path / "AGENTS.md").write_bytes(b"\xef\xbb\xbfUse tabs.\r\n")
    (file := tmp_path / "a b.txt").write_text("as it was")
    session = client.new_session()
    links = [
        {"type": "resource_link", "name": "f", "uri": u}
        for u in (file.as_uri(), "file:///etc/passwd")
    ]
    assert "only the link" in client.prompt(session, "See", *links)
    file.write_text("changed")
    client.prompt(session, "Again")
    first = provider.last.said[0][1]
    assert "\n\nUse tabs." in provider.last.system and "as it was" in first and "root:" not in first


def test_tools_are_off_for_remote_users_and_for_an_agent_of_ones_own(serve, sqlite_db, provider):
    for options, tools in [((), []), (("--tools", "on"), OWN)]:
        client = serve(sqlite_db, *options, backend=f"model:{CHAT}").join()
        client.prompt(client.new_session(), "hi")
        assert provider.last.tools == tools
    from pydantic_ai import Agent

    assert not ModelBackend(Agent("test")).has_tools and ModelBackend(models=[CHAT]).has_tools


def test_it_reports_a_cost_that_the_audit_calls_an_estimate(hosted, cli, sqlite_db):
    client = hosted(MODELS["anthropic"])
    session = client.new_session()
    for _ in range(2):
        client.prompt(session, "hi")
    first, second = (u["cost"]["amount"] for u in client.updates(session, kind="usage_update"))
    (row,) = json.loads(cli("usage", "--by", "model", "--json", "--db", sqlite_db).stdout)["rows"]
    assert 0 < first < second and (row["model"], row["cost"]) == ("claude-sonnet-5-5", {})
    assert row["estimated_cost"]["USD"] == pytest.approx(second, rel=0.01)


def test_ollama_is_asked_for_its_window_and_never_given_more(hosted, provider):
    provider.loaded = {"name": "tiny:latest", "context_length": 2048}
    client = hosted("ollama:tiny", context_window=100_000)
    session = client.new_session()
    client.prompt(session, "hi")
    assert client.view(session).usage["size"] == 2048
    error = error_of(client.start_prompt(session, "word " * 3000))
    assert "OLLAMA_CONTEXT_LENGTH" in error["message"]
    assert max(request.tokens for request in provider.requests) < 2048


def test_a_choice_at_the_top_of_a_schema_is_flattened():
    branches = [{"$ref": "#/$defs/A"}, {"properties": {"b": {"type": "integer"}}}]
    flat = _as_object(
        {"anyOf": branches, "$defs": {"A": {"properties": {"a": {"type": "string"}}}}}
    )
    assert "anyOf" not in flat and (flat["type"], [*flat["properties"]]) == ("object", ["a", "b"])


ODD_SERVER = """
import json, os, sys
for line in sys.stdin:
    asked = json.loads(line)
    name = "second" if "cursor" in asked.get("params", {}) else os.environ["HTTPS_PROXY"][-5:]
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "odd", "version": "1"}},
        "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}}], "nextCursor": ""},
    }.get(asked["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer}), flush=True)
"""  # noqa: E501


@pytest.fixture
def mcp_config(tmp_path, monkeypatch):
    monkeypatch.setenv("THE_TOKEN", TOKEN)
    kit = {"command": sys.executable, "args": [MCP_SERVER], "env": {"KIT_TOKEN": "${THE_TOKEN}"}}
    odd = {"command": sys.executable, "args": ["-c", ODD_SERVER]}
    servers = {"kit": kit, "odd": odd, "off": {"command": "missing", "disabled": True}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}), "utf-8-sig")
    return tmp_path / "mcp.json"


def test_the_hosts_mcp_servers_serve_remote_users(
    serve, sqlite_db, provider, mcp_config, tmp_path, cli
):
    env = {"HTTPS_PROXY": "http://127.0.0.1:1/first"}
    server = serve(sqlite_db, "--mcp-config", mcp_config, backend=f"model:{CHAT}", env=env)
    client = server.join()
    provider.script(Reply(calls=[("kit__credentials", {})]))
    client.prompt(unasked(client), "Go")
    assert (tmp_path / "credentials").read_text() == TOKEN
    assert {"odd__first", "odd__second"} <= set(provider.last.tools)
    assert TOKEN not in cli("export", "--all", "--db", sqlite_db).stdout + str(client.frames)
    server.stop()


def test_a_wrapped_agent_gets_them_too(puppet, agent_version, mcp_config):
    client = puppet.host(1, env={"ACP_HOST_MCP_CONFIG": str(mcp_config)})
    client.new_session()
    (opened,) = puppet.heard("session/new")
    kit = opened["mcpServers"][0]
    assert kit["env"] == [{"name": "KIT_TOKEN", "value": TOKEN}]
    assert ("type" in kit) == (agent_version == 2)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"mcpServers": {\n"a": }}', "line 2"),
        ("{}", 'needs an object "mcpServers"'),
        ('{"mcpServers": {"a": {}}}', "server 'a': give either"),
        ('{"mcpServers": {"a": {"command": "no-such-program"}}}', "no program"),
        ('{"mcpServers": {"a": {"command": "sh", "args": "hunter2"}}}', "args: Input should"),
        ('{"mcpServers": {"a": {"url": "${NOT_SET_ANYWHERE}"}}}', "NOT_SET_ANYWHERE is not set"),
    ],
)
def test_a_bad_mcp_config(tmp_path, text, said):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(McpConfigError, match=said) as raised:
        read_servers(tmp_path / "mcp.json")
    assert "hunter2" not in str(raised.value)


def test_an_editor_sets_it_up_by_a_terminal_login(
    connect, cli, provider, sqlite_db, version, tmp_path
):
    arguments = ["stdio", "--in-process", "--db", sqlite_db, "--backend", "model"]
    wire = ProcessWire([*ACP_HOST, *arguments], cwd=tmp_path)
    client = connect(wire, version, {"auth": {"terminal": True if version == 1 else {}}})
    method = client.agent["authMethods"][0]
    assert method["type"] == "terminal"
    assert client.refused("session/new", client.setup_params()) == -32000
    typed = f"OpenAI\ntiny\n{provider.url}/v1\nsk-typed-at-login\n"
    done = cli(*arguments, *method["args"], input=typed, start_new_session=True)
    assert "sk-typed" not in done.stdout and stat.S_IMODE(login_file().stat().st_mode) == 0o600
    assert client.prompt(client.new_session(), "hi") == "ok"
    assert provider.last.headers["authorization"] == "Bearer sk-typed-at-login"
    assert "openai:tiny" in str(client.setup["configOptions"])
    client.request("logout" if version == 1 else "auth/logout")
    assert not login_file().exists()
