"""The checks that every other test relies on can themselves fail."""

import subprocess

import pytest

from tests.support import schema
from tests.support.databases import Cluster, sql
from tests.support.waiting import eventually


def update(kind, **fields):
    params = {"sessionId": "s", "update": {"sessionUpdate": kind, **fields}}
    return {"jsonrpc": "2.0", "method": "session/update", "params": params}


def result(**fields):
    return {"jsonrpc": "2.0", "id": 1, "result": fields}


@pytest.mark.usefixtures("node_dir")
@pytest.mark.parametrize(
    ("version", "frame", "answers", "fault"),
    [
        (1, update("state_update", state="idle"), None, "not a SessionNotification"),
        (1, update("notice", severity="info", title="t"), None, "did not offer session.notices"),
        (1, update("tool_call_update", toolCallId="t", status="cancelled"), None, "not a"),
        (2, update("agent_message_chunk", content={"type": "text", "text": ""}), None, "not a"),
        (2, update("usage_update", used=1, seq=4), None, "extra field 'seq'"),
        (2, result(sessionId="s", modes={}), "session/new", "extra field 'modes'"),
        (2, result(stopReason="end_turn"), "session/prompt", "not a PromptResponse"),
        (2, result(), "session/load", "not in this version"),
    ],
)
def test_frames_are_validated_against_the_official_schemas(version, frame, answers, fault):
    assert fault in " ".join(schema.faults(frame, version, {}, answers))
    assert schema.faults(update("usage_update", used=1, size=2), version, {}) == []


def test_a_process_that_is_left_behind_is_found(offspring):
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        eventually(offspring.alive)
        assert list(offspring.kill_stragglers(grace=0)) == [process.pid]


def test_a_cluster_keeps_its_data_through_a_crash():
    with Cluster() as cluster, cluster.database() as db:
        sql(db, "CREATE TABLE kept AS SELECT 7 AS number")
        cluster.restart(crash=True)
        assert sql(db, "SELECT number FROM kept WHERE number = ?", 7) == [(7,)]
