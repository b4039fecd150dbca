"""Steering and rewinding a wrapped agent."""

import pytest

from tests.support.client import emit, text_block
from tests.support.databases import sql
from tests.support.waiting import eventually

STEER = "_session/steering"
STEERS = {"hello": {"_meta": {"steering": {"supported": True}}}}


def said(puppet):
    return sql(puppet.db, "SELECT turn, text FROM acp_messages WHERE role = 'user' ORDER BY seq")[
        1:
    ]


def test_a_steer_is_on_disk_first_and_the_users_message_once(puppet, version, gate):
    steering, held = gate(), gate()
    puppet.set(
        **STEERS, results={STEER: {"outcome": "injected"}}, gates={STEER: str(steering.path)}
    )
    client = puppet.host(version)
    session = client.new_session()
    echo = emit("user_message_chunk", content=text_block("use pytest"))
    turn = client.start_prompt(
        session, ("say", "Before", "m"), held.step, echo, ("say", "After", "m")
    )
    client.wait_text("Before")
    assert client.steer(session, "use pytest") == "injected"
    steering.wait_until_reached()
    [(prompt_id,)] = sql(
        puppet.db, "SELECT message_id FROM acp_events WHERE payload LIKE '%\"steer\":true%'"
    )
    named = {"sessionId": session, "promptId": prompt_id}
    assert client.request("_acp_host/withdraw", named) == {"withdrawn": False}
    steering.open()
    eventually(lambda: said(puppet))
    held.open()
    turn.end()
    assert puppet.heard(STEER)[0]["_meta"] == {"steering": {"idleBehavior": "promptRequired"}}
    assert len(client.view(session).of("user")) == (0 if version == 1 else 2)
    assert [text for _, text in client.load(session).messages[1:]] == [
        "Before",
        "use pytest",
        "After",
    ]


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({}, "cannot be steered"),
        (STEERS | {"refuses": [STEER]}, "refused your message (I refuse"),
        (STEERS | {"results": {STEER: {"outcome": "promptRequired"}}}, None),
    ],
)
def test_one_that_the_agent_does_not_take_runs_next(puppet, gate, settings, told):
    puppet.set(**settings)
    client, held = puppet.host(), gate()
    session = client.new_session()
    client.start_prompt(session, held.step)
    held.wait_until_reached()
    steer = client.start_prompt(session, "now", delivery="steer")
    assert (
        told in client.wait_update("notice")["title"]
        if told
        else eventually(lambda: puppet.heard(STEER))
    )
    held.open()
    assert steer.text() == "heard: now" and said(puppet) == [(2, "now")]


@pytest.mark.parametrize(
    ("text", "extra", "turn"),
    [("now", {}, 1), ("/review", {}, 2), ("now", {"delivery": "queue"}, 2)],
)
def test_a_plain_prompt_steers_if_the_agent_would_have(puppet, gate, text, extra, turn):
    puppet.set(version=2, can=["steering"])
    client, held = puppet.host(), gate()
    session = client.new_session()
    client.start_prompt(session, held.step)
    held.wait_until_reached()
    second = client.start_prompt(session, text, **extra)
    second.result() if turn == 1 else client.request(
        "session/set_title", {"sessionId": session, "title": "t"}
    )
    held.open()
    client.wait_text(f"heard: {text}")
    assert said(puppet) == [(turn, text)]


def test_a_prompt_that_crosses_the_end_of_the_agents_work_stays_in_the_turn(puppet, gate):
    taking, held = gate(), gate()
    puppet.set(version=2, can=["steering"], gates={"session/prompt": str(taking.path)})
    client = puppet.host()
    session = client.new_session()
    taking.open()
    first = client.start_prompt(session, held.step, ("say", "Done"))
    held.wait_until_reached()
    taking.path.unlink()
    client.start_prompt(session, "now")
    eventually(lambda: len(puppet.heard("session/prompt")) == 2)
    held.open()
    client.wait_text("Done")
    taking.open()
    assert first.text() == "Doneheard: now" and said(puppet) == [(1, "now")]


def test_an_agent_that_can_is_rewound_in_its_own_session(puppet):
    puppet.set(rewinds=True)
    client = puppet.host()
    session = client.new_session()
    for prompt in ("start", "go on", "go on", "go on"):
        client.prompt(session, prompt)
    client.rewind(session, back=2)
    client.prompt(session, "other")
    (memory,) = (path for path in puppet.folder.glob("own-*") if not path.suffix)
    assert memory.read_text().splitlines() == ['"start"', '"go on"', '"other"']
    assert not puppet.handed_over and not client.view(session).notices
    assert client.load(session).texts("user") == ["start", "go on", "other"]


@pytest.mark.parametrize(
    "settings", [{}, {"restore": "resume"}, {"rewinds": True, "refuses": ["session/rewind"]}]
)
def test_any_other_goes_on_from_the_cut_history_also_in_a_fork(puppet, settings):
    puppet.set(**settings, can=["fork"])
    client = puppet.host()
    session = client.new_session()
    for prompt in ("kept", "dropped"):
        client.prompt(session, prompt)
    client.rewind(session)
    client.kill()
    client = puppet.host()
    fork = client.request("session/fork", client.setup_params(session))["sessionId"]
    client.load(session)
    for each in (fork, session):
        client.prompt(each, "next")
        assert "kept" in puppet.handed_over and "dropped" not in puppet.handed_over
    client.prompt(session, "again")
    assert not puppet.handed_over and not puppet.heard("session/fork")


def test_an_agent_without_the_method_has_the_options_of_its_latest_session(puppet, version):
    client = puppet.host(version)
    assert client.request("session/options", {"cwd": client.cwd}) == {}
    client.configure(client.new_session(), "model", "large")
    assert (
        client.request("session/options", {"cwd": client.cwd})["configOptions"]
        == client.setup["configOptions"]
    )
    assert len(puppet.heard("session/new")) == 1


def test_the_client_that_accepted_a_url_is_told_when_it_is_complete(puppet):
    visits = {"elicitation": {"url": {}}}
    first, other = puppet.host(1, visits), puppet.host(1, visits)
    other.load(session := first.new_session())
    visit = {
        "mode": "url",
        "message": "Log in",
        "url": "https://example.com/",
        "elicitationId": "e",
    }
    done = {"method": "elicitation/complete", "params": {"elicitationId": "e"}}
    turn = first.start_prompt(session, ("request", "elicitation/create", visit), ("send", done))
    other.answer(other.asked("elicitation/create"), {"action": "accept"})
    other.wait_for(lambda frame: frame.get("method") == done["method"])
    turn.end()
    assert not first.received(done["method"])


def test_a_cancel_does_not_call_a_steer_dropped_that_the_agent_has(puppet, gate):
    steering = gate()
    puppet.set(
        **STEERS, results={STEER: {"outcome": "injected"}}, gates={STEER: str(steering.path)}
    )
    client = puppet.host()
    turn = client.start_prompt(session := client.new_session(), ("until_cancelled",))
    client.steer(session, "now")
    steering.wait_until_reached()
    client.cancel(session)
    assert turn.stop_reason() == "cancelled" and said(puppet) == [(1, "now")]
    steering.open()
