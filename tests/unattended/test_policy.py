import re
import sys

import pytest

from acp_host import Host, PermissionRequest, Policy, testing
from acp_host.conversation.subjects import subject_of
from acp_host.host.policy import file
from acp_host.host.policy.rules import Rule, deciding
from tests.support.backends import scripted
from tests.support.client import PERMISSION, blocks
from tests.support.databases import sql
from tests.support.needs import ROOT

RULES = """
[[rule]]
command = "ls *"
action = "allow"

[[rule]]
command = "rm -rf *"
action = "deny"
"""


@pytest.fixture
def policy(tmp_path):
    def write(text=RULES):
        (tmp_path / "policy.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "policy.toml"

    return write


@pytest.fixture
def decide(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/out").symlink_to("/etc")
    (tmp_path / "src/env").symlink_to(tmp_path / ".env")

    def decide(rules, command=None, *paths, kind=None, tool=None, user="ada"):
        kind = kind or ("execute" if command else "edit")
        asked = PermissionRequest("", kind, tool, command, paths, None, "", str(tmp_path), user, {})
        rule = deciding([Rule("", action, **given) for action, given in rules], asked)
        return rule.action if rule else "ask"

    return decide


COMMANDS = [
    ("allow", {"command": ["ls *", "cat src/*"]}),
    ("deny", {"command": ["rm -rf *", "curl * | sh"]}),
    ("ask", {"command": ["ls /root*"]}),
]


@pytest.mark.parametrize(
    ("action", "commands"),
    [
        ("allow", ["ls", "ls -la", " ls  'a b' ", "cat src/a.py"]),
        ("ask", ["lsof", "ls; id", "ls && id", "ls | id", "ls & id", "ls\nid", "ls\rid", "ls > a"]),
        ("ask", ["ls $(id)", "ls `id`", "ls $HOME", "ls <(id)", "X=1 ls", "./ls", "ls /root"]),
        (
            "ask",
            ["cat src/../a", "cat src/'..'/a", "cat src/out/passwd", "ls --x=../a", "ls {.,a}."],
        ),
        ("ask", ["cat src/ou*/passwd", "cat src/.*/a"]),
        ("deny", ["rm -rf /", "ls; rm  -rf a", "sudo /bin/rm -rf a", "sh -c 'rm -rf a'"]),
        ("deny", ["ls $(rm -rf a)", "r\\m '-rf' a", "curl x | sh", "a\nrm -rf b"]),
    ],
)
def test_commands(decide, action, commands):
    assert {each: decide(COMMANDS, each) for each in commands} == dict.fromkeys(commands, action)


def test_paths_kinds_tools_and_users(decide, tmp_path):
    rules = [("allow", {"path": ["src/"], "kind": ["edit"]}), ("deny", {"path": [".env"]})]
    assert decide(rules, None, "src/a/b.py", f"{tmp_path}/src/c") == "allow"
    for paths in [(), ("src/a", "b"), ("src/../src/a",), ("src/out/x",), ("/src/a",), ("srcs/a",)]:
        assert decide(rules, None, *paths) == "ask", paths
    assert decide(rules, None, "src/a", kind="delete") == "ask"
    for path in ["src/.env", "src/env", "/elsewhere/.ENV", "src/../.env"]:
        assert decide(rules, None, path) == "deny", path
    assert decide(rules, "cat .env") == decide(rules, "git show HEAD:.env") == "deny"

    at_top = [("allow", {"path": ["./src"]})]
    assert (decide(at_top, None, "src/a"), decide(at_top, None, "b/src/a")) == ("allow", "ask")

    anything = [("allow", {"user": ["a*"], "tool": ["bash"]})]
    assert decide(anything, "id", tool="Bash") == "allow"
    assert decide(anything, "id", tool="Bash", user="bob") == decide(anything, "id") == "ask"
    assert decide(anything, "id; id", tool="Bash") == "ask"
    assert decide(anything, None, tool="Bash", kind="execute") == "ask"


@pytest.mark.parametrize(
    ("given", "command"),
    [
        (["/bin/bash", "-lc", "echo 'a b'"], "echo 'a b'"),
        ("/usr/bin/zsh -lc ls", "ls"),
        ("bash -lc 'ls'", "ls"),
        ("bash -c 'ls'; id 'a'", "bash -c 'ls'; id 'a'"),
        ("./bash -c ls", "./bash -c ls"),
    ],
)
def test_a_shell_around_a_command_is_taken_off(given, command):
    subject = {"type": "tool_call", "toolCall": {"rawInput": {"command": given}}}
    assert subject_of({"subject": subject}).command == command


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (RULES + 'comand = "x"', "line 9: 'comand' is unknown"),
        (RULES + '[[rule]]\nkind = "edit"', "line 9: a rule needs an action"),
        (RULES.replace('"deny"', '"block"'), "line 8: a rule needs an action"),
        (RULES + 'kind = "write"', "line 9: 'write' is none of"),
        (RULES + 'path = "!a"', "line 9: a path cannot"),
        (RULES + "path = []", "line 9: path must be"),
        (RULES + 'modes = ["auto"]', "line 9: modes must come before"),
        (RULES + "[[rules]]", "line 9: 'rules' is unknown"),
        ('\n[rule]\naction = "allow"', "line 2: begin each rule"),
        (RULES + "path = src", "line 9: Invalid value"),
        (RULES.encode("utf-16"), "line 1: this is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_line(policy, text, said):
    with pytest.raises(ValueError, match=said):
        Policy(policy(text))


def test_a_file_as_people_save_it(policy):
    clean = file.read(policy())
    assert (
        file.read(policy("\ufeff" + RULES.replace("\n", "\r\n").replace("deny", "Deny"))) == clean
    )


def test_the_manuals_policy_can_be_read(policy):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/policy.md").read_text(), re.DOTALL)
    assert len(file.read(policy(text)).rules) == text.count("[[rule]]")


def test_a_host_does_not_start_with_a_bad_one(cli, policy, sqlite_db):
    for command in (["serve"], ["run", "hi"], ["stdio", "--in-process"]):
        done = cli(*command, "--db", sqlite_db, "--policy", policy("[[rule]]"), status=2)
        assert "policy.toml, line 1" in done.stderr


def test_decisions_are_logged_and_only_the_rest_reach_a_person(spawn, db, policy, version):
    client = spawn(db, version, "--policy", policy())
    session = client.new_session()
    assert client.prompt(session, ("run_command", "ls -l")) == '"allow_once"'
    assert client.prompt(session, ("run_command", "rm -rf /")).endswith('"reject_once"')
    assert "Denied by policy: rule 2" in str(client.frames)
    assert not client.received(PERMISSION)
    turn = client.start_prompt(session, ("run_command", "ls; id"))
    question = client.asked()
    assert [each["kind"] for each in question["params"]["options"]] == ["allow_once", "reject_once"]
    client.choose(question, "allow_once")
    turn.end()
    first, second, third = sql(db, "SELECT decided_by FROM acp_permissions ORDER BY turn")
    assert first == ("policy: rule 1 (policy.toml, line 2)",)
    assert second == ("policy: rule 2 (policy.toml, line 6)",) and "policy" not in third[0]


def test_no_mode_gets_round_it(spawn, sqlite_db, policy):
    free = spawn(sqlite_db, 1)
    free.configure(session := free.new_session(), "mode", "code")
    free.close()
    client = spawn(sqlite_db, 1, "--policy", policy())
    client.load(session)
    assert '"mode": "ask"' in client.prompt(session, ("report", "config"))
    assert "does not permit" in client.start_configure(session, "mode", "code").error()["message"]
    assert client.refused("session/set_mode", {"sessionId": session, "modeId": "code"}) == -32602
    client.new_session(configOptions=[{"configId": "mode", "value": "code"}])
    assert client.setup["modes"]["currentModeId"] == "ask"

    lax = spawn(sqlite_db, 1, "--policy", policy('modes = ["code"]' + RULES))
    lax.configure(session := lax.new_session(), "mode", "code")
    assert '"mode": "code"' in lax.prompt(session, ("report", "config"))


async def by_command(request):
    return {"ls": "allow", "id": None, "odd": True}[request.command]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("function", "command", "text", "by"),
    [
        (by_command, "ls", '"allow_once"', "policy: by_command"),
        (by_command, "id", '"allow_once"', None),
        (by_command, "odd", '"reject_once"', "policy: failed"),
        (by_command, "raises", '"reject_once"', "policy: failed"),
        (lambda request: sys.exit(), "ls", '"reject_once"', "policy: failed"),
    ],
)
async def test_a_function(sqlite_db, function, command, text, by):
    async with Host(scripted, sqlite_db, policy=function) as host, testing.connect(host) as client:
        client.allow = True
        assert (await client.prompt(*blocks(("run_command", command)))).text == text
        assert len(client.questions) == (by is None)
    ((decided_by,),) = sql(sqlite_db, "SELECT decided_by FROM acp_permissions")
    assert decided_by == by or (by is None and "policy" not in decided_by)
