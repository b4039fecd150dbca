"""How a journal gathers chunks, and when it has its producer give way. The clock is the test's."""

import time
from types import SimpleNamespace

import pytest

from acp_host.store.append import Tip
from acp_host.store.journal import Journal

KIND = "agent_message_chunk"


@pytest.fixture
def journals(monkeypatch):
    """`journals.say(n, after)` adds a chunk to the nth, once that many seconds have passed."""
    writer = SimpleNamespace(schedule=lambda _: None, last_streamed=None)
    made, now = [Journal(writer, Tip(name)) for name in "ab"], [time.time()]
    monkeypatch.setattr("acp_host.store.journal.time", lambda: now[0])

    def say(number, after):
        now[0] += after
        return made[number].add_text(KIND, "word ")

    return SimpleNamespace(say=say, first=made[0])


def test_waiting_chunks_share_a_time_for_a_tenth_of_a_second(journals):
    for _ in range(9):
        journals.say(0, 0.03)
    runs = journals.first.take().entries
    assert [(run.seq, run.last_seq) for run in runs] == [(1, 4), (5, 8), (9, 9)]
    journals.say(0, 0)
    assert [run.seq for run in journals.first.take().entries] == [10]


def test_only_a_producer_that_keeps_the_event_loop_is_told_to_give_way(journals):
    assert [journals.say(number % 2, 0.01) for number in range(6)] == [False] * 6
    assert [journals.say(0, 0.01) for _ in range(2)] == [False, True]
