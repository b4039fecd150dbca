"""Which turns of an agent's replay the log does not have."""

import pytest

from acp_host.conversation.events import text_of
from acp_host.wrapping.replayed import Replay
from tests.support.updates import state, user

KNOWN, OTHER = "a-message-id-in-the-log", "a-message-id-of-its-own"


def unlogged(replayed, logged):
    replay = Replay()
    for prompt, answer, *named in replayed:
        for role, text, ids in (("user", prompt, ()), ("agent", answer, named)):
            update = {
                "sessionUpdate": f"{role}_message_chunk",
                "messageId": next(iter(ids), prompt),
            }
            if text:
                replay.add({"update": update | {"content": {"type": "text", "text": text}}}, False)
    return [text_of(turn.prompt) for turn in replay.unlogged(logged, {KNOWN})]


@pytest.mark.parametrize(
    ("replayed", "logged", "expected"),
    [
        ([("go", "A"), ("go", "B")], [("go", "A")], ["go"]),
        ([("one", "A"), ("x", "X"), ("two", "B")], [("one", "A"), ("two", "B"), ("x", "X")], []),
        ([('<history/> say \\"hi\\" @file', "A")], [('say "hi"', "")], []),
        ([("Review the changes", "Fine.")], [("/review", "Fine.")], []),
        ([("key hunter2", "A"), ("new", "B")], [("key [redacted]", "A")], ["new"]),
        ([("Review it", "is hunter2.")], [("/r", "is [redacted].")], []),
        ([("new", "B")], [("/compact", "")], ["new"]),
        ([("This session is being continued from a", ""), ("one", "A")], [("one", "A")], []),
        ([("one", ""), ("[Request interrupted by user]", "No.", OTHER)], [("one", "")], []),
        ([("one", "A"), ("<task-ended>1</task-ended>", "")], [("one", "A")], []),
        ([("one", "A"), ("never answered", "")], [("one", "A")], ["never answered"]),
        ([("A summary", "More", KNOWN)], [("one", "A")], []),
        ([("two", "B", KNOWN), ("go", "C", OTHER)], [("go", "A"), ("two", "B")], ["go"]),
        ([("one", "A", OTHER)], [("one", "A")], []),
        ([("", "An agent that replays no prompts")], [("one", "A")], []),
    ],
)
def test_turns_are_matched_by_id_prompt_or_answer(replayed, logged, expected):
    assert unlogged(replayed, logged) == expected


def test_late_news_of_a_logged_subagent_is_no_part_of_a_new_turn():
    replay = Replay()
    replay.add({"update": user("outside", "u")}, False)
    for subagent in (KNOWN, OTHER):
        replay.add({"update": {"sessionUpdate": "subagent_update", "sessionId": subagent}}, False)
        replay.add({"sessionId": subagent, "update": state("idle")}, True)
    (turn,) = replay.unlogged([], {KNOWN})
    assert KNOWN not in str(turn.notifications) and len(turn.notifications) == 3
