"""Which editors share a background host, and when a running one is out of date."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.processes.helpers import host_pid, quit_editor
from tests.support.databases import sql
from tests.support.waiting import eventually


@pytest.fixture
def projects(tmp_path):
    folders = [tmp_path / "one", tmp_path / "two"]
    for folder in folders:
        folder.mkdir()
    return folders


def write_backend(folder, words):
    (folder / "words.py").write_text(f"WORDS = {words!r}")
    if not (folder / "mine.py").exists():
        source = "async def reply(turn):\n    import words\n    await turn.say(words.WORDS)"
        (folder / "mine.py").write_text(source)


def answer(client):
    return client.prompt(client.new_session(), "hi")


def test_editors_that_differ_in_noise_share_a_host_and_keep_their_environments(editor):
    first = editor(env={"SHLVL": "1", "PWD": "/a", "TERM_SESSION_ID": "w0", "WINDOWID": "7"})
    second = editor(env={"SHLVL": "3", "PWD": "/b", "TERM_SESSION_ID": "w1", "TMUX_PANE": "%1"})
    assert host_pid(first) == host_pid(second)
    for client, level in ((first, "1"), (second, "3")):
        assert json.loads(client.prompt(client.new_session(), ("variable", "SHLVL")))[0] == level


@pytest.mark.parametrize("name", ["ANTHROPIC_API_KEY", "ANY_OTHER_NAME", "PATH"])
def test_a_changed_variable_is_used_at_the_next_launch(editor, name):
    for value in ("/old=1", "/new=é"):
        client = editor(env={name: value})
        assert json.loads(client.prompt(client.new_session(), ("variable", name))) == [value] * 2
        quit_editor(client)


def test_a_changed_option_is_used_at_the_next_launch(editor):
    assert editor(2).version == 2
    assert editor(2, "--max-protocol", 1).version == 1
    assert editor(2, env={"ACP_HOST_MAX_PROTOCOL": "1"}).version == 1
    assert "echo backend" in answer(editor(backend="echo"))


def test_projects_share_a_host_when_the_directory_has_no_bearing(editor, projects, status):
    for project in projects:
        editor(backend=None, cwd=project, env={"PATH": os.defpath})
    assert [host["clients"] for host in status()["hosts"]] == [2]


@pytest.mark.parametrize("db", ["here.db", "sqlite:///here.db"])
def test_a_relative_database_is_in_the_editors_directory(editor, projects, db):
    sessions = [editor(backend=None, db=db, cwd=project).new_session() for project in projects]
    for project, session in zip(projects, sessions, strict=True):
        assert sql(str(project / "here.db"), "SELECT session_id FROM acp_sessions") == [(session,)]


def test_each_project_gets_its_own_backend(editor, projects):
    for project in projects:
        write_backend(project, project.name)
    assert [answer(editor(backend="mine:reply", cwd=p)) for p in projects] == ["one", "two"]


def test_an_edited_backend_is_used_at_the_next_launch(editor, tmp_path, status):
    write_backend(tmp_path, "before")
    first = editor(backend="mine:reply")
    assert answer(first) == "before"
    write_backend(tmp_path, "and after")
    assert answer(editor(backend="mine:reply")) == "and after"

    assert answer(first) == "before"
    quit_editor(first)
    eventually(lambda: len(status()["hosts"]) == 1, "the old host to go without its idle time")
    assert answer(editor(backend="mine:reply")) == "and after"
    assert len(status()["hosts"]) == 1


def test_a_new_dotenv_file_gets_a_new_host(editor, tmp_path):
    before = host_pid(editor())
    (tmp_path / ".env").write_text("A_KEY=new")
    assert host_pid(editor()) != before


def test_a_changed_key_file_gets_a_new_host(editor, tmp_path):
    key = tmp_path / "key.json"
    key.write_text("old")
    env = {"CLOUD_CREDENTIALS": key.name}
    before = host_pid(editor(env=env))
    assert host_pid(editor(env=env)) == before
    key.write_text("new")
    assert host_pid(editor(env=env)) != before


def test_a_wrapped_agent_is_found_from_the_editors_directory_and_gets_its_environment(
    editor, projects, status
):
    project, elsewhere = projects
    source = "import os\nfrom acp_host import Host\n"
    source += "async def reply(turn):\n    await turn.say(os.environ['WINDOWID'])\n"
    source += "Host(reply, db=f'{__file__}.db').run_stdio()"
    (project / "agent.py").write_text(source)
    for window in ("1", "2"):
        command = ["--", sys.executable, "agent.py"]
        client = editor(1, *command, backend=None, cwd=project, env={"WINDOWID": window})
        assert client.prompt(client.new_session(cwd=str(elsewhere)), "hi") == window
    assert len(status()["hosts"]) == 1


def test_an_upgrade_is_used_at_the_next_launch_and_the_old_turn_goes_on(editor, install, gate):
    old, held = editor(1), gate()
    turn = old.start_prompt(old.new_session(), held.step, ("say", "undisturbed"))
    held.wait_until_reached()
    (install / "acp_host" / "_version.py").write_text('__version__ = "99.0.0.1"')
    assert editor(1).agent["agentInfo"]["version"] == "99.0.0.1"
    held.open()
    assert turn.text() == "undisturbed"


def test_a_removed_database_is_not_written_to_by_the_next_editor(editor, sqlite_db):
    first = editor()
    first.new_session()
    quit_editor(first)
    for suffix in ("", "-wal", "-shm"):
        Path(sqlite_db + suffix).unlink()
    session = editor().new_session()
    assert sql(sqlite_db, "SELECT session_id FROM acp_sessions") == [(session,)]
