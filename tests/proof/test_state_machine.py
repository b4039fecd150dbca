"""Clients of both versions race one another on two hosts, while those stop and crash.

No action waits for an earlier one unless its `pace` says so. After each burst, `settle` lets
everything finish and checks the invariants. For a long run, with other seeds:

    STATE_MACHINE_EXAMPLES=100 STATE_MACHINE_SEED=7 pytest -s tests/proof/test_state_machine.py

A seed fixes the actions but not the threads' timing, so failures are not shrunk.
"""

import contextlib
import itertools
import logging
import os
import sys
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from acp_host.store.maintenance.verify import verify
from acp_host.store.opening import open_database
from tests.proof import machine_checks as checks
from tests.proof.machine_actions import SEATS, actions, seats
from tests.proof.machine_hosts import Node
from tests.proof.machine_model import Editor, Model, Prompt, Session
from tests.support import databases
from tests.support.waiting import eventually

EXAMPLES = int(os.environ.get("STATE_MACHINE_EXAMPLES", "5"))
SEED = int(os.environ.get("STATE_MACHINE_SEED", "1"))
ROUNDS = 4


def pick(items, back):
    return items[-1 - back % len(items)]


class Hosts(RuleBasedStateMachine):
    def __init__(self, new_database, cwd, tally):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.db, self.cwd = self.cleanup.enter_context(new_database()), cwd
        self.auditor = self.cleanup.enter_context(contextlib.closing(databases.connect(self.db)))
        self.model = Model()
        self.model.tally = tally
        self.nodes, self.seated, self.opening = {}, {}, []
        self.inserted = set()  # the prompts that had run when things were last quiet
        self.lives, self.names = [], itertools.count()

    # The cast. Whoever has gone is replaced when next needed.

    def node(self, place):
        if place not in self.nodes or not self.nodes[place].up:
            self.nodes[place] = Node(self.db, self.model.backend)
            self.lives.append(self.nodes[place])
            self.cleanup.callback(self.nodes[place].finish)
        return self.nodes[place]

    def connect(self, place, version):
        editor = Editor(self.node(place), f"v{version}-{next(self.names)}", version, self.cwd)
        self.model.editors.append(editor)
        self.cleanup.callback(editor.close)
        return editor

    def editor(self, seat):
        if seat not in self.seated or not self.seated[seat].usable:
            self.seated[seat] = self.connect(*SEATS[seat])
        return self.seated[seat]

    def attached(self, seat, session):
        editor = self.editor(seat)
        if session.id not in editor.open:
            editor.attach(session.id)
        return editor

    def session(self, back):
        self.learn_of_sessions()
        return pick([s for s in self.model.sessions if s.interrupted or not s.deletions], back)

    def learn_of_sessions(self):
        for call, source, turns in [each for each in self.opening if each[0].done]:
            self.opening.remove((call, source, turns))
            if result := call.response().get("result"):
                session, editor = Session(result["sessionId"], source, turns), call.client
                self.model.sessions.append(session)
                editor.open.add(session.id)
                if source:
                    editor.forks.add(session.id)
                if source and editor.usable:
                    editor.detach(session.id)
                    editor.attach(session.id)
                    session.interrupted = True

    def done(self, action, editor=None, pace="at once"):
        self.model.tally[action] += 1
        if pace == "at once" or editor.wire.stalled or not editor.usable:
            return
        sessions = self.model.sessions
        if pace == "after a round trip" or not sessions:
            call = editor.start("session/list")
        else:
            title = {"sessionId": sessions[-1].id, "title": action}
            call = editor.start("session/set_title", title)
        eventually(lambda: call.done or editor.ended, f"an answer to every request: {call.method}")

    # Actions.

    @initialize()
    def begin(self):
        self.start_afresh()
        for seat in range(len(SEATS)):
            self.attached(seat, self.session(0))

    @rule(script=st.lists(actions, min_size=10, max_size=30), rewinder=seats)
    def race(self, script, rewinder):
        self.rewind(rewinder, 0, 0, "at once")  # while the session is still idle
        for name, *arguments in script:
            getattr(self, name)(*arguments)

    def start_afresh(self):
        editor = self.editor(0)
        self.new(0)
        editor.wait_until(lambda: all(call.done for call in editor.calls), "a new session")

    def new(self, seat):
        editor = self.editor(seat)
        self.opening.append((editor.start("session/new", editor.setup_params()), None, 0))
        self.done("new")

    def attach(self, seat, back, catch_up, pace):
        session, editor = self.session(back), self.editor(seat)
        quiet = session.id not in editor.open and all(call.done for call in editor.calls)
        if editor.version == 1:
            self.attached(seat, session)
        elif catch_up and quiet and (seen := editor.numbered(session.id)):
            editor.open.add(session.id)
            editor.start_load(
                session.id, replayFrom={"type": "_acp_host/after", "seq": seen[-1][0]}
            )
        else:
            editor.attach(session.id)
        self.done("attach", editor, pace)

    def prompt(self, seat, script, back, pace, delivery="queue"):
        prompt = Prompt(f"p{next(self.names)}", script, self.session(back), delivery=delivery)
        self.model.prompts[prompt.name] = prompt
        self.done(delivery, self.send(seat, prompt), pace)

    def steer(self, seat, script, back, pace):
        self.prompt(seat, script, back, pace, "steer")

    def rewind(self, seat, back, turns, pace):
        session = self.session(back)
        if session.cursors:
            name, cursor = pick(session.cursors, turns)
            editor = self.attached(seat, session)
            method = "session/rewind" if editor.version == 2 else "_session/rewind"
            call = editor.start(method, {"sessionId": session.id, "cursorId": cursor})
            self.model.prompts[name].rewinds.append(call)
            self.done("rewind", editor, pace)

    def send(self, seat, prompt):
        editor = self.attached(seat, prompt.session)
        key = (
            {"idempotencyKey": prompt.name, "delivery": prompt.delivery}
            if editor.version == 2
            else {}
        )
        prompt.attempts.append(editor.start_prompt(prompt.session.id, prompt.name, **key))
        return editor

    def retry(self, seat, back, pace):
        keyed = [p for p in self.model.prompts.values() if p.attempts[0].client.version == 2]
        if keyed:
            prompt = pick(keyed, back)
            if prompt.judged and prompt.name not in self.inserted:
                prompt.judged, prompt.attempts = False, []
            self.done("retry", self.send(seat, prompt), pace)

    def prompt_on_both_hosts(self, script, back):
        self.prompt(0, script, back, "at once")
        self.retry(1, 0, "at once")

    def cancel(self, seat, back, pace):
        session = self.session(back)
        session.interrupted = True
        self.attached(seat, session).cancel(session.id)
        self.done("cancel", self.editor(seat), pace)

    def withdraw(self, back):
        if waiting := [p for p in self.model.prompts.values() if not p.attempts[-1].done]:
            prompt = pick(waiting, back)
            prompt.withdrawn = True
            prompt.attempts[-1].cancel()
            self.done("withdraw")

    def answer(self, answers):
        for seat, choice in answers:
            editor = self.editor(seat)
            for question in editor.questions():
                editor.decide(self.model, question, choice)
                self.done("answer")

    def release(self):
        for prompt in self.model.prompts.values():
            prompt.released.set()

    def stall_or_read_again(self, seat):
        wire = self.editor(seat).wire
        wire.stall(not wire.stalled)
        self.done("stall")

    def drop(self, seat, politely):
        editor = self.editor(seat)
        editor.leaving = politely
        editor.wire.end_input() if politely else editor.wire.close()
        self.done("drop")

    def close(self, seat, back, pace):
        session = self.session(back)
        session.interrupted = True
        self.editor(seat).detach(session.id)
        self.done("close", self.editor(seat), pace)

    def delete(self, seat, back, rival):
        session, editor = self.session(back), self.editor(seat)
        session.interrupted = True
        session.deletions.append(editor.start("session/delete", {"sessionId": session.id}))
        self.prompt(rival, "talk", back, "at once")
        self.done("delete")

    def fork(self, seat, back, pace):
        source, editor = self.session(back), self.editor(seat)
        call = editor.start("session/fork", editor.setup_params(source.id))
        self.opening.append((call, source, source.turns))
        self.done("fork", editor, pace)

    def restart(self, place, how):
        node, self.model.restarted = self.node(place), True
        if how == "stop":
            node.stop()
            del self.nodes[place]
            self.seated = {seat: e for seat, e in self.seated.items() if e.node is not node}
        elif how == "crash":
            node.crash()
        else:
            node.crash_after(how)
        self.done("stop" if how == "stop" else "crash")

    # Invariants.

    @invariant()
    def settle(self):
        self.check_everything()
        if all(session.deletions for session in self.model.sessions):
            self.start_afresh()

    def wait(self, check, what):
        """Wait as cooperative users would: answering whatever they are asked."""

        def step():
            for editor in self.model.editors:
                assert not editor.faults, f"every frame is valid: {editor.faults[:3]}"
                for question in editor.questions() if editor.usable else ():
                    editor.decide_as_scripted(self.model, question)
            return check()

        try:
            eventually(step, what)
        except AssertionError as error:
            error.add_note(f"Unanswered: {self.unanswered(self.model.editors)}")
            for table in ("sessions", "inbox", "presence"):
                rows = self.auditor.execute(f"SELECT * FROM {table}").fetchall()
                error.add_note(f"{table}: {rows}")
            raise

    def unanswered(self, editors):
        return [
            (editor.name, call.method, call.params)
            for editor in editors
            for call in editor.calls
            if not call.done and (editor.usable or editor.leaving) and not editor.node.doomed
        ]

    def check_everything(self):
        model = self.model
        self.release()
        for editor in model.editors:
            editor.wire.stall(False)
        for node in self.lives:
            if node.doomed:
                node.finish()
        # Before any newcomer arrives, because that could make up for a lost wake-up.
        staying = [editor for editor in model.editors if editor.usable]
        self.wait(lambda: not self.unanswered(staying), "an answer to every request")
        self.learn_of_sessions()
        readers = [self.connect(0, 2), self.connect(1, 1)]
        for session in model.sessions:
            readers[0].attach(session.id)  # it recovers sessions, and answers their questions
        self.wait(lambda: not self.unanswered(model.editors), "an answer to every request")
        self.wait(self.is_quiet, "all work to end")
        records = {session.id: checks.Record(self.auditor, session) for session in model.sessions}
        readers.append(self.connect(1, 2))
        for reader, session in itertools.product(readers[1:], model.sessions):
            reader.attach(session.id)
        self.wait(lambda: not self.unanswered(readers), "an answer to every request")
        for record in records.values():
            self.check_session(record, records)
            for reader in readers[1:] * (not record.deleted):
                checks.nothing_rewound_is_replayed(reader, record)
        for editor in model.editors:
            checks.requests_fail_only_with_cause(model, editor)
        for reader in readers:
            reader.close()
        model.editors = [editor for editor in model.editors if editor.usable]
        self.inserted = {name for record in records.values() for name in record.names.values()}
        model.restarted = False
        self.done("settle")

    def is_quiet(self):
        for node in self.lives:
            held = sum(editor.usable and editor.node is node for editor in self.model.editors)
            if node.up and len(node.host.connections) > held:
                return False
        if any(self.commands_under_way(node) for node in self.lives if node.up):
            return False
        return not self.auditor.execute("SELECT 1 FROM acp_sessions WHERE busy").fetchall()

    def commands_under_way(self, node):
        """A cancel has no response to wait for."""
        return any(connection.is_busy for connection in list(node.host.connections))

    def check_session(self, record, records):
        model, session = self.model, record.session
        checks.log_is_whole(record)
        checks.prompts_ran_as_answered(model, record)
        checks.nothing_is_approved_unasked(model, record)
        if session.source:
            checks.fork_is_a_prefix(record, records[session.source.id])
        for editor in model.editors:
            checks.one_order(editor, record)
            checks.nothing_shown_is_lost(editor, record)
            if editor.usable and session.id in editor.open and not record.deleted:
                self.wait(
                    lambda editor=editor: checks.is_up_to_date(editor, record),
                    f"live and replay to equal SQL, for {editor.name}",
                )
                checks.one_order(editor, record)
        session.turns, session.interrupted = len(record.turns), False
        own = (turn[1] for turn in record.turns if not turn[3] and turn[1] not in record.rewound)
        session.cursors = [(record.names[prompt_id], prompt_id) for prompt_id in own]

    def teardown(self):
        with self.cleanup:
            if sys.exception():
                return
            for editor in self.model.editors:
                editor.close()
            hosts = [node.host for node in self.lives if node.up]
            self.wait(lambda: all(host.idle for host in hosts), "hosts to forget every session")
            with open_database(self.db) as database:
                verdicts = verify(database, [session.id for session in self.model.sessions])
                assert not [verdict for verdict in verdicts if verdict.problems]


@pytest.fixture(params=["sqlite", "postgres"])
def new_database(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_cluster").database
    numbers = itertools.count()
    return lambda: contextlib.nullcontext(str(tmp_path / f"{next(numbers)}.db"))


@pytest.mark.backstop(240 + 30 * EXAMPLES)
def test_every_promise_holds_whatever_clients_and_hosts_do(new_database, tmp_path, caplog):
    tally = Counter()
    run_state_machine_as_test(
        seed(SEED)(lambda: Hosts(new_database, tmp_path, tally)),
        settings=settings(
            max_examples=EXAMPLES,
            stateful_step_count=ROUNDS,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
    print(dict(sorted(tally.items())))
    assert tally["turns that ended with end_turn"] and tally["steer"] and tally["rewind"]
    errors = [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert not [error for error in errors if "has crashed" not in str(error.exc_info)]
