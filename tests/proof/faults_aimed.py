"""Kills aimed at work that a random moment would seldom hit. Each function returns how many."""

import contextlib
import signal
from collections import Counter
from pathlib import Path

from acp_host import Backend
from tests.audit.test_redaction import SECRET, traces
from tests.fixtures.make import HERE
from tests.fixtures.test_upgrade import columns_of, corrected, old_command, rows_of
from tests.proof import faults_audit as audit
from tests.proof.faults_hosts import Witness
from tests.proof.test_faults_storage import FAULTY, is_swept, run
from tests.support import logs, processes
from tests.support.databases import sql
from tests.support.updates import chunk, turn
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire

_STEPS = [f"step-{number}" for number in range(30)]


class Worker(Backend):
    """It goes on with the steps that the log does not have, and ends when a file says so."""

    async def reply(self, turn):
        history = await turn.session.history()
        begun = {each.update["title"] for each in history if each.type == "tool_call"}
        for step in (each for each in _STEPS if each not in begun):
            async with turn.tool_call(step):
                with Path(turn.cwd, "effects").open("a") as effects:
                    print(step, file=effects)
            await turn.say(step)
            if step == turn.text:
                await turn.approve("Is this host to be killed?")

    resume = reply


def _was_killed(done):
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return bool(done.returncode)


def _verify(trial, db):
    if problems := logs.problems(db):
        trial.tally.fault("databases failing verify", problems)
    trial.tally.counts["databases verified"] += 1


def redaction(trial):
    """Until one gets through, the session must have the text everywhere or nowhere."""
    db, kills = trial.new_database(), 0
    logs.write(db, "s", *(turn(SECRET, *[chunk("kept ")] * 20) for _ in range(200)))
    command = [*FAULTY, "redact", "s", "--yes", "--db", db]
    while True:
        done = processes.run(command, SECRET, {"KILL_AT": str(trial.random.randint(1, 30))})
        said = Counter(update["content"][0]["text"] for *_, update in logs.transcript(db, "s"))
        if said not in ({each: 200, "kept " * 20: 200} for each in (SECRET, "[redacted]")):
            trial.tally.fault("redactions half done", said)
        kills += _was_killed(done)
        if SECRET not in said:
            break
    processes.run(command, SECRET)
    if traces(db) or not is_swept(db):
        trial.tally.fault("redactions half done", traces(db))
    _verify(trial, db)
    return kills


def migration(trial):
    """Of what the real 0.1.0 wrote, later each time, until it is through."""
    db, kills = trial.new_database(), 0
    assert not run(old_command(), "import", HERE / "0.1.0" / "export.jsonl", "--db", db).returncode
    columns = columns_of(db)
    before = rows_of(db, columns)
    spared = trial.random.randrange(60)
    while _was_killed(run(FAULTY, "list", "--db", db, KILL_AFTER="", SPARE=spared)):
        kills, spared = kills + 1, spared + trial.random.randrange(60)
    if rows_of(db, columns) != corrected(db, before):
        trial.tally.fault("migrations that lost something", db)
    _verify(trial, db)
    return kills


def resuming(trial):
    """One host is killed in a turn, and the next as it takes that up. A third must finish it."""
    db, effects, witnesses = trial.new_database(), trial.folder / "effects", []
    effects.write_text("")

    def start(**env):
        command = processes.stdio_command(db, backend=f"{__name__}:Worker")
        wire = ProcessWire([*FAULTY, *command[3:]], env, cwd=trial.folder)
        witnesses.append(Witness(wire, trial.folder, allows=False))
        return witnesses[-1]

    first = start().initialize(2)
    session = first.new_session()
    first.start_prompt(session, trial.random.choice(_STEPS[:10]))
    first.asked()
    first.kill()
    second = start(KILL_AT=str(trial.random.randint(1, 40)))
    with contextlib.suppress(AssertionError):  # it may die at any point
        second.initialize(2).start_load(session)
    assert second.wire.wait() == -signal.SIGKILL
    start().initialize(2).start_load(session).result()
    ended = "SELECT stop_reason FROM acp_turns WHERE stop_reason = 'end_turn'"
    eventually(lambda: sql(db, ended), "the turn to be resumed")
    reader = start().initialize(2)
    reader.start_load(session).result()
    records = {session: audit.Record(db, session, audit.updates_by_session(reader.lines)[session])}
    for witness in witnesses:
        witness.close()
        audit.check_delivered(witness, records, trial.tally)
    audit.check_tools(effects, records, trial.tally)
    _verify(trial, db)
    return 1
