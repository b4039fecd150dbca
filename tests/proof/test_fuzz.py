"""The fuzzer's targets on seeded inputs, with no atheris."""

import pytest

from acp_host.codec import dumps
from acp_host.conversation.events import GENESIS, Event, extend_chain
from acp_host.store.maintenance import records
from tests.proof.fuzz import PARSERS, seeded_inputs
from tests.proof.fuzz_inputs import nested
from tests.proof.fuzz_targets import CREATED, Targets
from tests.support import logs, updates


@pytest.mark.parametrize("name", PARSERS)
def test_no_input_breaks_a_parser(name, sqlite_db, tmp_path):
    with Targets(sqlite_db, tmp_path / "copy.db") as targets:
        for data in seeded_inputs(500):
            getattr(targets, name)(data)


@pytest.mark.parametrize("name", ["updates", "imports"])
def test_whatever_is_accepted_can_be_read_everywhere(name, db, tmp_path):
    with Targets(db, tmp_path / "copy.db") as targets:
        for data in seeded_inputs(60):
            getattr(targets, name)(data)


@pytest.mark.parametrize(
    ("at", "update", "cause"),
    [
        (-1, updates.update("_custom"), "before 1970"),
        (253_402_300_799_999, updates.update("_custom"), "too far in the future"),
        (0, updates.update("_custom", value=nested(251)), "nested"),
        (0, updates.update("_host/settings", backend={}), "backend"),
        (0, updates.update("_host/settings", chosen=[]), "chosen"),
        (0, updates.update("_host/settings", additionalDirectories=[1]), "additionalDirectories"),
        (0, updates.update("_host/settings", systemPrompt="hi"), "systemPrompt"),
        (0, updates.update("_host/prompt_inserted", promptId="a", key="k" * 256), "key"),
        (0, updates.update("_host/prompt_dropped", promptId="a"), "reason"),
        (0, updates.update("_host/note", noteId="a"), "value"),
        (0, updates.update("_host/child", sessionId="a", update=CREATED), "subagent"),
    ],
)
def test_import_refuses_what_no_host_writes(sqlite_db, at, update, cause):
    chain, lines = GENESIS, b""
    for seq, (time, each) in enumerate([(0, CREATED), (at, update)], 1):
        event = Event(seq, time, None, None, None, each, dumps(each))
        lines += records.event_line(event, chain := extend_chain(chain, event))
    with pytest.raises(records.FileError, match=f"Line 3: .*{cause}"):
        logs.imported(sqlite_db, (records.Head("s", 2, chain).line() + lines).decode())
