"""What a remote client can make the server do: directories, MCP servers and the agent's login."""

import contextlib
import json
from pathlib import Path

import pytest

from acp_host import Backend, Caller, Capabilities
from acp_host.conversation.queue import MAX_HELD
from tests.support.processes import stdio_command

TOOLS = [
    {"type": "stdio", "name": "notes", "command": "/bin/true", "args": [], "env": []},
    {"type": "http", "name": "wiki", "url": "https://wiki.invalid", "headers": []},
]


class Telling(Backend):
    """Says what it was given, and has an account to log in to."""

    capabilities = Capabilities(
        mcp=frozenset({"stdio", "http"}),
        auth_methods=[
            {"type": "agent", "methodId": "key", "name": "Key"},
            {"type": "terminal", "methodId": "shell", "name": "Shell"},
        ],
        logout=True,
        auth_status=True,
        public_methods=frozenset({"_ping"}),
    )

    @contextlib.asynccontextmanager
    async def open(self, session):
        yield {"servers": session.mcp_servers, "meta": session.meta}

    async def call(self, target, method, params):
        return {}

    async def reply(self, turn):
        await turn.say(json.dumps(turn.session.resource))


@pytest.fixture
def telling(serve, sqlite_db):
    return serve(sqlite_db, backend=f"{__name__}:Telling")


def test_mcp_servers_never_reach_the_backend_and_the_user_is_told(telling, version):
    client, given = telling.join(version, role="admin"), {"mcpServers": TOOLS, "_meta": {"a": 1}}
    assert '"http": true' not in json.dumps(client.agent) and "stdio" not in str(client.agent)
    session = client.new_session(**given)
    client.wait_for(lambda frame: "does not use your MCP servers: notes, wiki" in str(frame))
    fork = client.request("session/fork", client.setup_params(session, **given))["sessionId"]
    client.request("session/close", {"sessionId": session})
    client.load(session, **given)
    for each in (session, fork):
        client.list_sessions()  # so that the notice is not taken for the answer
        assert json.loads(client.prompt(each, "go")) == {"servers": [], "meta": None}


def test_only_an_admin_logs_the_agent_in_or_out(telling, version):
    login, logout = ("authenticate", "logout") if version == 1 else ("auth/login", "auth/logout")
    offers = {"auth": {"terminal": True if version == 1 else {}}}
    for role in ("user", "auditor"):
        client = telling.join(version, role=role, capabilities=offers)
        assert client.agent["authMethods"] == []
        for method in (login, logout, "auth/status"):
            assert client.refused(method, {"methodId": "key"}) in (-32600, -32601)
    admin = telling.join(version, role="admin", capabilities=offers)
    assert [method["name"] for method in admin.agent["authMethods"]] == ["Key"]
    assert admin.request(login, {"methodId": "key"}) == admin.request(logout) == {}


def test_a_users_extension_methods_stay_in_their_sessions(telling):
    user, admin = telling.join(), telling.join(role="admin")
    inside = {"sessionId": user.new_session()}
    assert user.request("_tools", inside) == user.request("_ping") == admin.request("_tools") == {}
    assert user.refused("_tools") == -32601
    assert user.refused("_tools", inside | {"mcpServers": TOOLS}) == -32602
    assert admin.refused("_tools", {"options": {"mcpServers": TOOLS}}) == -32602


def test_a_wrapped_agent_gets_no_mcp_servers_either(serve, sqlite_db, tmp_path):
    agent = stdio_command(tmp_path / "inner.db", backend=f"{__name__}:Telling")
    server = serve(sqlite_db, "--", *agent, backend=None)
    client = server.join()
    session = client.new_session(mcpServers=TOOLS, _meta={"a": 1})
    assert json.loads(client.prompt(session, "go")) == {"servers": [], "meta": None}
    assert server.stop() == 0


def test_work_stays_inside_the_roots(serve, sqlite_db, tmp_path):
    root = tmp_path / "root"
    (root / "a" / "b").mkdir(parents=True)
    (root / "out").symlink_to(tmp_path)
    (root / "deep").symlink_to(root / "a" / "b")
    client = serve(sqlite_db, "--root", "root").join(role="admin")
    client.cwd = str(root / "a")
    session = client.new_session(additionalDirectories=[str(root / "deep")])

    for path in (tmp_path, f"{root}2", f"{root}/..", root / "out", f"{root}/deep/../.."):
        for place in ({"cwd": str(path)}, {"additionalDirectories": [str(path)]}):
            for method in ("session/new", "session/resume", "session/fork"):
                error = client.start(method, client.setup_params(session, **place)).error()
                assert error["message"].endswith(f"outside this host's roots: {root}")
    assert len(client.list_sessions()) == 1


def test_the_default_root_is_the_current_directory_but_never_all_of_home(serve, server, tmp_path):
    client = server.join()
    assert client.new_session()
    assert client.refused("session/new", client.setup_params(cwd=str(tmp_path.parent))) == -32602

    for start in (Path.home(), "/"):
        wide = serve(server.db, cwd=start)
        client = wide.join()
        assert client.refused("session/new", client.setup_params(cwd=str(Path.home()))) == -32602
        workspace = wide.stdout.partition("may work in ")[2].splitlines()[0]
        assert workspace.endswith("acp-host/workspace") and client.new_session(cwd=workspace)


def test_held_prompts_are_limited(server):
    client = server.join()
    session = client.new_session()
    client.start_prompt(session, ("hang",)).result()
    held = [client.start_prompt(session, "later") for _ in range(MAX_HELD + 1)]
    assert held[-1].error()["code"] == -32004
    assert not any(prompt.done for prompt in held[:-1])


def test_a_users_turn_cannot_borrow_the_files_of_an_admin_who_looks_in(server):
    reading = ("request", "fs/read_text_file", {"path": "/notes"})
    user = server.join(1)
    session = user.new_session()

    def lender(name, role):
        client = server.join(1, name, role, capabilities={"fs": {"readTextFile": True}})
        client.handlers["fs/read_text_file"] = lambda _: {"content": name}
        client.load(session)
        return client

    admin = lender("root", "admin")
    assert json.loads(user.prompt(session, reading)) == {"error": -32601}
    admin.sync()
    assert json.loads(admin.prompt(session, reading)) == {"content": "root"}
    lender("ada", "user")
    assert json.loads(user.prompt(session, reading)) == {"content": "ada"}


def test_a_misspelt_role_is_no_role():
    with pytest.raises(ValueError, match="role"):
        Caller("ada", "User")
