import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest

from tests.cli.programs import script
from tests.support.processes import ACP_HOST
from tests.support.waiting import PATIENCE

FORM = {
    "type": "object",
    "required": ["name"],
    "properties": {
        "name": {"type": "string"},
        "count": {"type": "integer", "default": 2},
        "sure": {"type": "boolean"},
        "colours": {"type": "array", "items": {"type": "string", "enum": ["red", "blue"]}},
    },
}
APPROVE = script(["approve", "Go?"])


@pytest.fixture
def chat(cli, sqlite_db):
    def chat(*lines, args=(), **options):
        text = "".join(f"{line}\n" for line in lines)
        return cli("chat", "--db", sqlite_db, *args, input=text, **options)

    return chat


def session_of(done):
    return re.search(r"--session (\S+)", done.stderr)[1]


def test_one_prompt_a_line_however_the_file_was_saved(cli, db, version):
    done = cli("chat", "--db", db, "--max-protocol", version, input="\ufeffone\r\n\r\n  \r\ntwo é")
    assert done.stdout == "heard: one\n\nheard: two é\n"


def test_the_default_needs_no_option(cli, monkeypatch):
    monkeypatch.delenv("ACP_HOST_IN_PROCESS")
    monkeypatch.delenv("ACP_HOST_BACKEND")
    done = cli("chat", input="hello there\n", env={"ACP_HOST_IDLE": "0.5"})
    assert "echo backend" in done.stdout
    assert done.stdout.endswith("hello there\n")
    assert session_of(done) in cli("list").stdout


def test_the_way_back_works_from_another_directory(cli, version, home):
    first = cli("chat", "--db", "my sessions.db", "--max-protocol", version, input="one\n")
    words = shlex.split(first.stderr.partition("Come back with: ")[2])
    again = cli(*words[words.index("chat") :], input="two\n", cwd=home)
    assert again.stdout == "> one\n\nheard: one\n\nheard: two\n"


def test_a_prefix_or_continue_picks_the_session(chat, home):
    first, second = session_of(chat("one")), session_of(chat("two"))
    chat()  # has nothing in it to continue
    assert session_of(chat(args=["-c"])) == second
    assert session_of(chat(args=["--session", first[5:15].upper()])) == first
    assert "Several sessions" in chat(args=["--session", "sess_"], status=1).stderr
    assert "no session 'nope'" in chat(args=["--session", "nope"], status=1).stderr
    assert second in chat("never run", args=["-c"], cwd=home, status=1).stderr


def test_only_an_answer_approves(chat, version):
    lines = [APPROVE, "", "Y", APPROVE, "no", APPROVE, "yes please, later", APPROVE]
    said = chat(*lines, args=["--max-protocol", version]).stdout
    assert re.findall(r"^(true|false|heard: .*)$", said, re.M) == [
        *("true", "false", "false"),
        "heard: yes please, later",
        "false",
    ]


def test_yes_never_means_always(chat):
    options = [{"optionId": "all", "name": "Every time", "kind": "allow_always"}]
    ask = script(["permission", "Go?", options])
    said = chat(ask, "y", ask, "always").stdout
    assert re.findall(r'^(null|"all")$', said, re.M) == ["null", '"all"']


def test_a_form_is_filled_in_a_line_at_a_time(chat, version):
    lines = [script(["elicit", "Who?", FORM]), "Ada", "", "no", "2, RED"]
    said = chat(*lines, args=["--max-protocol", version]).stdout
    filled = {"name": "Ada", "count": 2, "sure": False, "colours": ["blue", "red"]}
    assert json.loads(said.splitlines()[-1]) == filled


def test_work_is_shown(chat, version):
    diff = {"type": "diff", "path": "/a.py", "oldText": "old\n", "newText": "new\n"}
    edit = {"sessionUpdate": "tool_call", "toolCallId": "e", "title": "Edit", "content": [diff]}
    steps = script(["think", "hm"], ["plan", "first"], ["tool", "make"], ["emit", edit])
    assert chat(steps, args=["--max-protocol", version]).stdout == (
        "~ hm\n\nPlan\n│ [ ] first\n\n● make  execute\n│ run: make\n│ make done\n└ completed\n\n"
        "● Edit\n│ modify /a.py (+1 −1)\n│ @@ -1,1 +1,1 @@\n│ -old\n│ +new\n"
    )


def test_a_failed_turn_fails_the_command(chat, version):
    lines = script(["fail", "no luck", -32001]), "next"
    done = chat(*lines, args=["--max-protocol", version], status=1)
    assert "Failed: no luck" in done.stderr
    assert done.stdout == "heard: next\n"


def test_own_commands(chat, cli, sqlite_db, version):
    lines = ["/help", "/config MODE code", "/config verbose on", "/config", "/title Mine"]
    lines += [script(["report", "config"]), "//help", "/quit", "unsent"]
    said = chat(*lines, args=["--max-protocol", version]).stdout
    assert "/review" in said
    assert "ask  [code]" in said
    assert '{"mode": "code", "model": "small", "verbose": true}' in said
    assert said.endswith("heard: /help\n")
    assert "Mine" in cli("list", "--db", sqlite_db).stdout


def test_mistakes_name_their_cause(chat, cli, tmp_path):
    assert "ask, code" in chat("/config mode fast", status=1).stderr
    assert "no backend 'nope'" in chat(args=["--backend", "nope"], status=2).stderr
    (tmp_path / "notes.txt").write_text("not a database, but long enough to look like one")
    assert "notes.txt" in cli("chat", "--db", "notes.txt", status=1).stderr
    assert "not UTF-8" in chat("\udcff", errors="surrogateescape", status=1).stderr


def test_ctrl_c_cancels_the_turn_and_spares_the_host(start, cli, sqlite_db, version):
    chat = start("chat", "--db", sqlite_db, "--max-protocol", version)
    chat.type(script(["say", "working"], ["hang"]) + "\nnever\n")
    chat.expect("working")
    os.killpg(chat.process.pid, signal.SIGINT)
    assert chat.wait() == 1
    shown = json.loads(cli("show", "--cwd", ".", "--db", sqlite_db, "--json").stdout)
    assert (shown["turns"], shown["items"][-1]["stop_reason"]) == (1, "cancelled")


def test_a_host_that_dies_is_reported(start, sqlite_db):
    chat = start("chat", "--db", sqlite_db)
    chat.type(script(["pid"], ["say", " is me"], ["hang"]) + "\n")
    chat.expect(" is me")
    os.kill(int(chat.text.split()[0]), signal.SIGKILL)
    assert chat.wait() == 1
    assert "The host has stopped" in chat.text
    assert "--session sess_" in chat.text


def test_a_look_at_a_session_leaves_its_question_open(chat, spawn, sqlite_db):
    editor = spawn(sqlite_db)
    session = editor.new_session()
    turn = editor.start_prompt(session, ("approve", "Go?"))
    editor.asked()
    assert "? Go?" in chat(args=["--session", session]).stdout
    assert chat("y", args=["--session", session]).stdout.endswith("true\n")
    assert turn.text() == "true"


def test_an_agents_command_is_passed_on(chat, monkeypatch, tmp_path):
    monkeypatch.delenv("ACP_HOST_BACKEND")
    agent = [sys.executable, "-m", "acp_host", "stdio", "--in-process", "--db", tmp_path / "in.db"]
    assert chat("through two hosts", args=["--", *agent]).stdout.endswith("through two hosts\n")


def test_a_remote_host_is_reached_with_a_token(serve, cli, sqlite_db, version):
    server = serve(sqlite_db)
    options = ["chat", "--url", server.url, "--max-protocol", version]
    token = {"ACP_HOST_TOKEN": server.token()}
    first = cli(*options, input="one\n", env=token)
    again = cli(*options, "--session", session_of(first)[:12], input="two\n", env=token)
    assert again.stdout == "> one\n\nheard: one\n\nheard: two\n"
    assert server.token() not in again.stderr
    assert "token" in cli(*options, env={"ACP_HOST_TOKEN": "wrong"}, status=1).stderr


def test_the_way_back_has_no_password(cli, postgres_db):
    url = f"{postgres_db}{'&' if '?' in postgres_db else '?'}password=hunter2"
    assert cli("chat", "--db", url).stderr.endswith("--db URL\n")


def test_a_closed_pipe_is_no_error(sqlite_db):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*ACP_HOST, "chat", "--db", sqlite_db], **pipes) as chat:
        chat.stdout.close()
        try:
            _, errors = chat.communicate(f"{APPROVE}\n".encode(), PATIENCE)
        finally:
            chat.kill()
    assert chat.returncode == 0
    assert all(line.startswith(b"Come back") for line in errors.splitlines())


def test_rewinding_names_its_turns_and_its_mistakes(chat):
    done = chat(
        "/rewind",
        "one",
        "two",
        "/rewind list",
        "/rewind 9",
        "/rewind 2",
        script(["history"]),
        status=1,
    )
    assert done.stdout.endswith('[["user_message", "one"], ["agent_message", "heard: one"]]\n')
    for words in ("no turn to rewind", "no turn '9'", "The dropped prompt was:\ntwo"):
        assert words in done.stderr
