import asyncio
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tracemalloc
from datetime import datetime
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from acp_host import Store
from acp_host.cli import main
from acp_host.conversation.events import Fact
from acp_host.store.sessions import load_tip
from tests.support.needs import ROOT
from tests.support.processes import ACP_HOST
from tests.support.updates import message, state, user
from tests.support.waiting import PATIENCE

HOSTILE = "\x1b]0;x\x07\x9b2J\u202e[bold red]text"
OPTIONS = [{"optionId": "ok", "name": "Go on", "kind": "allow_once"}]


def run(*args, status=0):
    """In this process, which is many times quicker than starting one."""
    done = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


async def add_turn(store, session, actor, name, *updates, **ending):
    await store.append(session, user(f"ask {name}", f"p-{name}"), actor=actor)
    answer = message(f"answer {name}", f"a-{name}")
    await store.append(session, state("running"), *updates, answer)
    await store.append(session, state("idle", **{"stopReason": "end_turn", **ending}))


async def add_facts(store, session, *facts):
    journal = store.journal(await store.reading(lambda conn: load_tip(conn, session)))
    for actor, fact in facts:
        journal.add(fact, actor)
    await journal.flush()


@pytest.fixture
def log(db, tmp_path):
    """alpha has turns by ann and bob, and a permission that cy gave. beta and gamma are hidden."""

    async def write():
        async with Store(db) as store:
            await store.create(tmp_path / "app", session_id="sess_alpha")
            await add_turn(store, "sess_alpha", "ann", "one")
            await asyncio.sleep(0.002)  # times are kept in milliseconds
            await store.append("sess_alpha", user("ask two", "p-two"), actor="bob")
            await store.append("sess_alpha", state("running"))
            ask = {"askId": "q", "method": "session/request_permission"}
            ask["params"] = {"title": "Deploy?", "options": OPTIONS}
            result = {"outcome": {"outcome": "selected", "optionId": "ok"}}
            await add_facts(
                store,
                "sess_alpha",
                (None, {"sessionUpdate": Fact.ASKED, **ask}),
                ("cy", {"sessionUpdate": Fact.ANSWERED, "askId": "q", "result": result}),
            )
            error = {"code": -32603, "message": "out of luck"}
            await store.append("sess_alpha", state("idle", stopReason="error", error=error))
            await asyncio.sleep(0.002)
            for name, folder in (("also", "apple"), ("beta", "app/sub"), ("gamma", "app")):
                await store.create(tmp_path / folder, session_id=f"sess_{name}")
                await add_turn(store, f"sess_{name}", "ann", name)
            await add_facts(store, "sess_beta", ("ann", {"sessionUpdate": Fact.ARCHIVED}))
            await store.delete("sess_gamma", actor="dee")
            return await store.read("sess_alpha")

    events = asyncio.run(write())
    return SimpleNamespace(
        events=events,
        second_turn=next(event for event in events if event.turn == 2),
        text=lambda *args, **options: run(*args, "--db", db, **options).output,
        json=lambda *args: json.loads(run(*args, "--db", db, "--json").stdout),
    )


def test_list_filters(log):
    def listed(*args):
        return " ".join(row["session_id"][5:] for row in log.json("list", *args))

    moment = log.second_turn.time.isoformat()
    assert listed() == "also alpha"
    assert listed("--archived") == "beta also alpha"
    assert listed("--deleted") == "gamma also alpha"
    assert listed("--limit", 1) == "also"
    assert listed("--cwd", "app/", "--archived") == "beta alpha"
    assert listed("--cwd", "APP") == ""
    assert listed("--actor", "bob") == listed("--actor", "cy") == "alpha"
    assert listed("--turn", 2) == "alpha"
    assert listed("--turn", 2, "--actor", "ann") == ""
    assert listed("--message", "a-also") == "also"
    assert listed("--until", moment) == "alpha"
    assert listed("--since", moment, "--actor", "ann") == "also"
    assert listed("--since", "1h", "--until", "today") == "also alpha"
    assert listed("--until", "2001-01-01") == ""
    table = log.text("list", "--deleted").splitlines()
    assert table[0].split() == ["SESSION", "UPDATED", "TURNS", "DIRECTORY", "TITLE"]
    assert re.fullmatch(r"sess_gamma +[-\d]+ [:\d]+ +1 +\S+app +\[deleted\] .*", table[1])


def test_show_tells_who_decided_and_how_turns_ended(log):
    text = re.sub(r"[-\d]{10} [:\d]{8}|[\d.]+ m?s\b", "T", log.text("show", "ALP"))
    assert text.split("\n", 3)[3] == (
        "── Turn 1 · ann · T · p-one\n> ask one\n\n  answer one\n\n── Finished · T · event 5\n\n"
        "── Turn 2 · bob · T · p-two\n> ask two\n\n"
        "? Deploy?\n└ Allowed by cy at T, choosing “Go on”\n\n"
        "── Failed: out of luck · T · event 10\n"
    )
    *_, asked, end = log.json("show", "alp")["items"]
    assert (asked["outcome"], asked["decided_by"]) == ("allow_once", "cy")
    assert (end["stop_reason"], end["error"]) == ("error", "out of luck")
    assert "Deleted by dee" in log.text("show", "gam")


def test_show_filters(log):
    def shown(*args):
        items = log.json("show", *args)["items"]
        return [i.get("id") or i["title"] for i in items if not i["type"].startswith("turn")]

    def raw(*args):
        lines = log.text("show", "alpha", "--raw", *args).splitlines()
        return [json.loads(line)["seq"] for line in lines]

    first, second = ["p-one", "a-one"], ["p-two", "Deploy?"]
    moment = log.second_turn.time.isoformat()
    assert shown("alpha", "--turn", "1-") == first + second
    assert shown("alpha", "--turn", 1) == shown("alpha", "--until", moment) == first
    assert shown("alpha", "--actor", "bob") == shown("alpha", "--since", moment) == second
    assert shown("alpha", "--actor", "cy") == ["Deploy?"]
    assert shown("--message", "p-two") == second
    assert shown("--message", "a-one") == ["a-one"]
    assert shown("--cwd", "apple") == ["p-also", "a-also"]
    assert shown("alpha", "--turn", 3) == []
    assert raw("--turn", 1) == [2, 3, 4, 5]
    assert raw("--message", "a-one") == [4]
    assert raw("--actor", "cy") == [9]
    assert raw("--at", 3) == [1, 2, 3]


def test_raw_events_are_the_log(log):
    lines = [json.loads(line) for line in log.text("show", "alpha", "--raw").splitlines()]
    assert [
        (e["seq"], datetime.fromisoformat(e["at"]), e["actor"], e["update"]) for e in lines
    ] == [(event.seq, event.time, event.actor, event.update) for event in log.events]


def test_show_as_it_stood(log):
    text = log.text("show", "alpha", "--at", 8)
    assert "as it stood at 8 of 10 events" in text
    assert text.endswith("? Deploy?\n│ Waiting for an answer\n")
    assert log.json("show", "gamma", "--at", 2)["deleted_at"] is None


def test_search_filters(log):
    def found(*args):
        return [hit["id"] for hit in log.json("search", *args)]

    assert found("answer") == ["a-beta", "a-also", "a-one"]
    assert found("answer", "gamma", "--deleted") == ["a-gamma"]
    assert found("ask", "--cwd", "app") == ["p-beta", "p-two", "p-one"]
    assert found("ask", "--actor", "bob", "--limit", 1) == found("ask", "--turn", 2) == ["p-two"]
    assert found("ask", "--session", "alp", "--since", log.second_turn.time) == ["p-two"]
    assert found("answer", "--message", "p-one") == ["a-one"]
    assert "turn 1 · answer" in log.text("search", "answer one")
    assert "more than 1 match" in log.text("search", "ask", "--limit", 1)
    assert log.text("search", 'foo.bar("') == "Nothing matches.\n"


def test_mistakes_name_their_cause(log):
    assert "'sess_alpha', 'sess_also'" in log.text("show", "al", status=1)
    assert "no session 'nope'" in log.text("show", "nope", status=1)
    assert "only 10 events" in log.text("show", "alpha", "--at", 11, status=1)
    assert "is in" in log.text("show", "alpha", "--cwd", "apple", status=1)
    assert "could be" in log.text("list", "--since", "01/02/2027", status=2)
    assert "earlier than" in log.text("list", "--since", "1d", "--until", "2d", status=2)
    assert "2-5" in log.text("list", "--turn", "0", status=2)
    assert "session's ID" in log.text("show", status=2)


@pytest.mark.parametrize("command", [["list"], ["show", "x"], ["search", "x"]])
def test_reading_creates_no_database(command, tmp_path, home):
    assert "no database" in run(*command, "--db", "typo/x.db", status=1).output
    assert "no database" in run(*command, status=1).output
    assert not [*tmp_path.iterdir(), *home.iterdir()]


def test_stored_text_stays_text(sqlite_db, start):
    async def write():
        async with Store(sqlite_db) as store:
            session = await store.create(f"/{HOSTILE}", session_id=f"s{HOSTILE}")
            call = {"sessionUpdate": "tool_call_update", "toolCallId": HOSTILE, "title": HOSTILE}
            title = {"sessionUpdate": "session_info_update", "title": HOSTILE}
            forged = message("fine\n└ Allowed by ann", "m")
            await add_turn(store, session, HOSTILE, HOSTILE, call, title, forged)

    asyncio.run(write())
    for command in (["list"], ["show", "s"], ["show", "s", "--raw"], ["search", "text"]):
        for form in ([], ["--json"]):
            text = run(*command, *form, "--db", sqlite_db).output
            assert "[bold red]text" in text
            assert not set(text) & set("\x1b\x07\x9b\u202e")
            assert "\n└ Allowed" not in text
    on_screen = start("show", "s", "--db", sqlite_db, tty=True)
    assert on_screen.wait() == 0
    assert on_screen.screen.title == ""
    assert r"\x9b2J\u202e[bold red]text" in on_screen.text


@pytest.mark.parametrize("tty", [False, True], ids=["pipe", "terminal"])
def test_following_joins_a_turn_without_gap_or_repeat(db, spawn, start, gate, tty):
    editor, held = spawn(db), gate()
    session = editor.new_session()
    turn = editor.start_prompt(
        session, ("count", 0, 3), held.step, ("count", 3, 6), ("approve", "Go?")
    )
    editor.wait_text("0 1 2")
    follower = start("show", session, "--follow", "--db", db, tty=tty)
    lines = start("show", session, "--follow", "--json", "--db", db)
    follower.expect("  0 1 2")
    held.open()
    follower.expect("Waiting for an answer")
    editor.choose(editor.asked(), "reject_once")
    turn.end()
    editor.prompt(session, "more")
    follower.expect("── Finished", times=2)
    lines.expect("end_turn", times=2)
    assert re.search(r"  0 1 2 3 4 5 ?\n\n\? Go\?\n.*\n└ Rejected by \w+", follower.text)
    assert re.search(r"── Turn 2 .*\n> more\n\n  heard: more\n", follower.text)
    for program in (follower, lines):
        program.process.send_signal(signal.SIGINT)
        assert program.wait() == 0
    numbers = [json.loads(line)["seq"] for line in lines.text.splitlines()]
    assert numbers == list(range(1, len(numbers) + 1))


def write_messages(db, count):
    async def write():
        async with Store(db) as store:
            await store.create("/", session_id=f"long{count}")
            for first in range(0, count, 1000):
                batch = range(first, first + 1000)
                updates = (message(f"number {n} " * 20, f"m{n}") for n in batch)
                await store.append(f"long{count}", *updates)

    asyncio.run(write())


@pytest.mark.parametrize("form", [[], ["--json"], ["--raw"], ["--follow", "--turn", "9"]])
def test_a_closed_pipe_is_no_error(sqlite_db, form):
    write_messages(sqlite_db, 1000)
    command = [*ACP_HOST, "show", "long", "--db", sqlite_db, *form]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, b"")


def test_memory_does_not_grow_with_the_session(sqlite_db, monkeypatch):
    def peak(count, form):
        with open(os.devnull, "w") as nowhere, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", nowhere)
            tracemalloc.start()
            main(["show", f"long{count}", "--db", sqlite_db, *form], standalone_mode=False)
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return most

    for count in (2000, 8000):
        write_messages(sqlite_db, count)
    for form in ([], ["--json"]):
        run("show", "long2000", "--db", sqlite_db, *form)  # imports are not to be counted
        assert peak(8000, form) < 1.5 * peak(2000, form)


def test_the_manuals_examples_run(monkeypatch, cli):
    monkeypatch.delenv("ACP_HOST_BACKEND")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/terminal.md").read_text(), re.S)
    script = f'acp-host() {{ {shlex.join(ACP_HOST)} "$@"; }}\n{"".join(blocks)}'
    done = subprocess.run(
        ["bash", "-ec", script], input="", capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    assert "Allowed by" in done.stdout
