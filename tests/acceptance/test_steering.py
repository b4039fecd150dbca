"""A prompt during a turn is steered into it or queued, and in either case is there once."""

import pytest

from acp_host import Turn
from acp_host.testing import connect
from tests.support import logs
from tests.support.client import text_block
from tests.support.databases import sql

QUEUE = {"_meta": {"acp_host/queue": True}}
NOTICES = {"session": {"notices": {}}}


def said(db):
    return sql(db, "SELECT turn, text FROM acp_messages WHERE role = 'user' ORDER BY seq")[1:]


def queue_of(client, count):
    def listed():
        sent = client.received("_acp_host/queue")
        return sent and len(sent[-1]["params"]["prompts"]) == count and sent

    return client.wait_until(listed, f"{count} held")[-1]["params"]["prompts"]


def test_a_steer_from_another_process_is_once_in_its_place_for_everyone(db, spawn, cli, version):
    owner, other = spawn(db), spawn(db, version, env={"LOGNAME": "bob"})
    other.load(session := owner.new_session())
    turn = owner.start_prompt(session, ("steerable",), ("say", "Before"), ("steered",))
    other.wait_text("Before")
    assert other.steer(session, "use pytest") == "injected"
    assert turn.stop_reason() == "end_turn"
    expected = [("agent", "Before"), ("user", "use pytest"), ("agent", "steered: use pytest")]
    assert owner.view(session).messages[1:] == expected
    other.wait_text("steered")
    assert (("user", "use pytest") in other.view(session).messages) == (version == 2)
    assert other.load(session).messages[1:] == expected
    assert said(db) == [(1, "use pytest")]
    assert "Steered by bob" in cli("show", session, "--db", db).stdout
    assert logs.problems(db) == []


def test_retries_share_one_steer_whenever_they_come(db, spawn, gate):
    client, held, how = spawn(db), gate(), {"delivery": "steer", "idempotencyKey": "k"}
    session = client.new_session()
    turn = client.start_prompt(session, ("steerable",), held.step, ("steered",))
    held.wait_until_reached()
    early = [client.start_prompt(session, "now", **how) for _ in range(2)]
    client.sync()
    held.open()
    turn.end()
    client.kill()
    client = spawn(db)
    client.load(session)
    calls = [*early, client.start_prompt(session, "now", **how)]
    assert len({call.result()["messageId"] for call in calls if call is not early[1]}) == 1
    assert said(db) == [(1, "now")]


def test_one_that_was_never_taken_runs_next_before_the_queue(db, spawn, gate):
    client, held = spawn(db), gate()
    session = client.new_session()
    client.start_prompt(session, ("steerable",), held.step)
    held.wait_until_reached()
    queued = client.start_prompt(session, "queued", delivery="queue")
    assert client.steer(session, "late") == "injected"
    held.open()
    queued.end()
    assert said(db) == [(2, "late"), (3, "queued")]


def test_one_that_a_crash_kept_from_its_turn_runs_next(db, spawn):
    client = spawn(db)
    session = client.new_session()
    client.start_prompt(session, ("steerable",), ("say", "On"), ("hang",))
    client.wait_text("On")
    client.steer(session, "late")
    client.kill()
    client = spawn(db)
    client.load(session)
    client.wait_text("heard: late")
    assert said(db) == [(2, "late")]


@pytest.mark.parametrize("capabilities", [{}, NOTICES])
def test_a_backend_that_cannot_steer_queues_it_and_says_so(sqlite_db, spawn, gate, capabilities):
    client, held = spawn(sqlite_db, 1, capabilities=capabilities), gate()
    session = client.new_session()
    client.start_prompt(session, held.step)
    held.wait_until_reached()
    assert client.steer(session, "now") == "startedNewTurn"
    held.open()
    client.wait_text("heard: now")
    told = client.updates(kind="notice") if capabilities else client.view(session).notices
    assert len(told) == 1 and "cannot be steered" in str(told)
    assert said(sqlite_db) == [(2, "now")]


def test_one_sent_before_the_backend_has_begun_is_told_too(sqlite_db, spawn, gate):
    client, held = spawn(sqlite_db), gate()
    session = client.new_session()
    client.start_prompt(session, held.step)
    steer = client.start_prompt(session, "now", delivery="steer")
    assert "cannot be steered" in client.wait_update("notice")["title"]
    held.open()
    assert steer.text().endswith("heard: now")


def test_idle_bad_and_cancelled_steers(sqlite_db, spawn):
    client = spawn(sqlite_db)
    session = client.new_session()
    assert client.agent["_meta"]["steering"] == {"supported": True}
    assert client.agent["capabilities"]["session"]["prompt"]["delivery"] == {
        "steer": {},
        "queue": {},
    }
    if_running = {"steering": {"idleBehavior": "promptRequired"}}
    assert client.steer(session, "no", _meta=if_running) == "promptRequired"
    params = {"sessionId": session, "prompt": [text_block("no")]}
    assert client.refused("session/prompt", params | {"delivery": "soon"}) == -32602
    for bad in ({"prompt": []}, {"_meta": {"steering": {"idleBehavior": "x"}}}):
        assert client.refused("_session/steering", params | bad) == -32602
    assert client.prompt(session, "plain", delivery="steer") == "heard: plain"

    turn = client.start_prompt(session, ("steerable",), ("hang",))
    steer = client.start_prompt(session, "no", delivery="steer")
    client.cancel(session)
    assert steer.was_dropped() and turn.stop_reason() == "cancelled"
    assert len(said(sqlite_db)) == 1


def test_everyone_sees_the_queue_and_only_a_sender_withdraws(sqlite_db, spawn, version):
    ann = spawn(sqlite_db, version, capabilities=QUEUE, env={"LOGNAME": "ann"})
    session = ann.new_session()
    ann.start_prompt(session, ("hang",))
    waiting = ann.start_prompt(session, "later")
    (mine,) = queue_of(ann, 1)
    bob = spawn(sqlite_db, version, capabilities=QUEUE, env={"LOGNAME": "bob"})
    bob.load(session)
    assert queue_of(bob, 1) == [mine | {"own": False}]
    assert (mine["own"], mine["actor"], mine["text"]) == (True, "ann", "later")
    named = {"sessionId": session, "promptId": mine["promptId"]}
    assert bob.refused("_acp_host/withdraw", named) == -32602
    assert ann.request("_acp_host/withdraw", named) == {"withdrawn": True}
    assert waiting.was_dropped() and queue_of(bob, 0) == []
    assert ann.request("_acp_host/withdraw", named) == {"withdrawn": False}


@pytest.mark.anyio
async def test_a_steer_is_on_disk_before_the_backend_has_it(sqlite_db):
    async def reply(turn: Turn):
        await turn.say("Ready")
        await turn.wait_for_steer()
        (steer,) = await turn.steers()
        stored = "SELECT turn, actor FROM acp_events WHERE kind = 'user_message' AND message_id = ?"
        assert sql(sqlite_db, stored, steer.message_id) == [(1, steer.actor)]
        await turn.say(steer.text)

    async with connect(reply, db=sqlite_db) as client:
        await client.new_session()
        await client.request(
            "session/prompt", sessionId=client.session_id, prompt=[text_block("Go")]
        )
        answer = await client.prompt("left", steer=True)
        assert (answer.text, answer.error) == ("left", None)


def test_closing_withdraws_a_steer_that_waits(sqlite_db, spawn):
    stays, leaves = spawn(sqlite_db), spawn(sqlite_db)
    leaves.load(session := stays.new_session())
    stays.start_prompt(session, ("steerable",), ("say", "On"), ("hang",))
    leaves.wait_text("On")
    leaves.steer(session, "never")
    leaves.request("session/close", {"sessionId": session})
    assert sql(sqlite_db, "SELECT 1 FROM acp_events WHERE kind = '_host/prompt_dropped'")
