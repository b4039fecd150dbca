"""A session belongs to its agent: lists, opening it with another, handing over, and `chat`."""

import json
import shlex

import pytest

from acp_host.backends.agent import WrappedAgent
from tests.backends.agents import Puppet
from tests.support.databases import sql
from tests.support.processes import SCRIPTED
from tests.support.waiting import eventually


@pytest.fixture
def other(connect, puppet, tmp_path):
    """Another agent behind the same launcher, on the same database."""
    (tmp_path / "other").mkdir()
    other = Puppet(connect, tmp_path / "other", puppet.db)
    other.set(name="other")
    return other


@pytest.fixture(params=["agent", "backend"])
def stranger(request, other, spawn):
    return lambda: other.host() if request.param == "agent" else spawn(other.db)


def held_session(client):
    session = client.new_session()
    client.configure(session, "mode", "code")
    client.prompt(session, "I am Ada")
    return session


def test_each_entry_lists_its_own_threads(puppet, stranger):
    clients = [puppet.host(), stranger()]
    made = [[client.new_session()] for client in clients]
    assert [[row["sessionId"] for row in each.list_sessions()] for each in clients] == made


def test_the_launcher_does_not_matter(puppet):
    session = held_session(puppet.host())
    puppet.command = ["env", *puppet.command]
    client = puppet.host()
    assert [row["sessionId"] for row in client.list_sessions()] == [session]
    client.load(session)
    assert client.prompt(session, "next") == "heard: next"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["npx", "-y", "@scope/agent@1.2.3", "--acp"], "@scope/agent"),
        (["python3.12", __file__], "test_agent_belonging.py"),
        (["node", "--token", "Sk-Secret=1"], "node"),
        (["my-agent", "secret"], "my-agent"),
    ],
)
def test_an_agent_with_no_name_is_known_by_what_is_launched(command, name):
    assert WrappedAgent(command).nameless[0] == name


def test_opening_it_with_another_backend_changes_nothing(puppet, stranger, tmp_path):
    first = puppet.host()
    session = held_session(first)
    before = sql(puppet.db, "SELECT events, chain FROM acp_sessions")
    second = stranger()
    assert second.load(session).texts() == ["heard: I am Ada"]
    assert second.refused("_puppet/echo", {"sessionId": session}) == -32602
    first.kill()
    second.request("session/close", {"sessionId": session})
    assert sql(puppet.db, "SELECT events, chain FROM acp_sessions") == before


def test_a_prompt_hands_it_over_and_going_back_finds_all_as_it_was(puppet, stranger):
    first = puppet.host()
    session = held_session(first)
    second = stranger()
    second.load(session)
    turn = second.start_prompt(session, "over here")
    assert turn.text().endswith("heard: over here")
    kinds = [u["sessionUpdate"] for u in second.updates(session, turn.since)]
    assert kinds.index("agent_message") < kinds.index("config_option_update")
    assert "was held with puppet" in second.view(session).notices[0]
    second.configure(session, "mode", "ask")
    said = first.prompt(session, ("config",))
    assert json.loads(said.rpartition("\n")[2]) == {"mode": "code", "model": "small"}
    assert "over here" in puppet.handed_over and "Ada" not in puppet.handed_over
    assert len(puppet.heard("session/new")) == 1
    assert [row["sessionId"] for row in first.list_sessions()] == [session]


def test_an_option_set_from_another_entry_is_the_first_agents(puppet, other):
    first = puppet.host()
    session = held_session(first)
    second = other.host()
    second.load(session)
    second.configure(session, "model", "large")
    assert json.loads(first.prompt(session, ("config",))) == {"mode": "code", "model": "large"}
    assert not other.heard("session/new")


@pytest.mark.parametrize("kind", ["agent", "backend"])
def test_chat_goes_on_with_the_sessions_own_backend(puppet, spawn, cli, tmp_path, kind):
    client = puppet.host() if kind == "agent" else spawn(puppet.db)
    client.prompt(session := client.new_session(), "hi")
    client.kill()
    chat = ["chat", "--in-process", "--db", "sessions.db"]
    assert "heard: one" in cli(*chat, "--continue", input="one\n", cwd=tmp_path).stdout
    (tmp_path / "elsewhere").mkdir()
    chat[-1] = "../sessions.db"
    said = cli(*chat, "--session", session[:12], input="two\n", cwd=tmp_path / "elsewhere").stdout
    assert "heard: two" in said and "was held with" not in said
    assert "puppet.py" not in str(puppet.stored()) and SCRIPTED not in str(puppet.stored())


def test_a_database_cannot_start_a_program(puppet, cli, tmp_path, home):
    client = puppet.host()
    client.prompt(session := client.new_session(), "hi")
    client.kill()
    (recipe,) = (home / "state" / "acp-host" / "backends").iterdir()
    assert recipe.stat().st_mode & 0o077 == 0
    exported = cli("export", session, "--db", puppet.db).stdout
    chat, starts = ["chat", "--session", session], len(puppet.heard("initialize"))

    cli("import", "-", input=exported)
    said = cli(*chat, input="next\n", status=1).stderr
    assert "was held with puppet" in said and f"{session} -- AGENT COMMAND" in said

    cli("purge", session, "--yes", "--db", puppet.db)
    cli("import", "-", "--db", puppet.db, input=exported)
    said = cli(*chat, "--db", puppet.db, input="next\n", status=1).stderr
    assert shlex.join(puppet.command) in said
    assert len(puppet.heard("initialize")) == starts


@pytest.mark.parametrize("first", ["looks", "prompts"])
def test_a_prompt_goes_to_its_senders_provider(puppet, shared_host, first):
    puppet.set(can=["close"], results={"providers/set": {}})
    host = shared_host(puppet.db, agent={"command": puppet.command})
    onlooker, sender = host.join(), host.join()
    session = held_session(onlooker)
    onlooker.request("session/close", {"sessionId": session})
    onlooker.load(session)
    eventually(lambda: puppet.heard("session/load"))
    onlooker.configure(session, "model", "large")
    if first == "prompts":
        onlooker.prompt(session, "hi")
        sender.request("providers/set", {"providerId": "main"})
    sender.load(session)
    assert sender.prompt(session, ("pid",)) == sender.prompt(sender.new_session(), ("pid",))


def test_import_leaves_a_session_that_was_handed_over(puppet, other, cli):
    puppet.set(can=["list"])
    session = held_session(first := puppet.host())
    second = other.host()
    second.load(session)
    second.prompt(session, "over here")
    for client in (first, second):
        client.kill()
    puppet.has(puppet.heard("session/prompt")[0]["sessionId"], "outside")
    report = cli("import", "--db", puppet.db, "--", *puppet.command).stdout
    assert report == "1 session left handed over\n"
