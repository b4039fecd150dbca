"""`acp-host redact`."""

import itertools
import json
import signal
from base64 import b64encode

from tests.proof.test_faults_storage import FAULTY, is_swept
from tests.support import logs, processes
from tests.support.databases import is_postgres, sql, tables
from tests.support.updates import chunk, tool, turn, update

SECRET = "zq7classifiedword"


def traces(db):
    """Where any telling part of it is."""
    found = [t for t in tables(db) if "classified" in str(sql(db, f"SELECT * FROM {t}"))]
    in_file = not is_postgres(db) and b"classified" in logs.stored_bytes(db)
    return found + ["file"] * in_file + ["search"] * bool(logs.found(db, SECRET, deleted=True))


def redact(cli, db, *options, text=SECRET, **more):
    return cli("redact", *options, "--db", db, input=f"\ufeff{text}\r\n", **more)


def test_it_goes_from_everywhere_and_the_session_goes_on(db, spawn, cli, tmp_path):
    client, heads = spawn(db), tmp_path / "heads.jsonl"
    session, bystander = client.new_session(), client.new_session()
    client.prompt(bystander, "innocent")
    log = f"{SECRET}\n" + "a line of output\n" * 100
    steps = [
        *(
            ("emit", tool("t", rawInput={"command": SECRET}, rawOutput=log + "." * n))
            for n in range(3)
        ),
        ("tool", f"Use {SECRET}", ("approve", f"Send {SECRET}?")),
    ]
    client.prompt(session, f"My key is {SECRET}")
    logs.write(db, "unrelated", turn(SECRET))
    running = client.start_prompt(session, *steps)
    client.choose(client.asked(), "allow_once")
    running.end()
    logs.write(db, session, *([chunk(part)] for part in ("zq7cl", "assi", "fiedword!")), new=False)
    output = update("terminal_output_chunk", terminalId="x", data=b64encode(log.encode()).decode())
    logs.write(db, session, [output], new=False)
    fork = client.request("session/fork", client.setup_params(session))["sessionId"]
    cli("verify", "--save-heads", heads, "--db", db)
    before = logs.events(db, session)

    assert "--yes" in redact(cli, db, session, status=1).stderr
    assert logs.events(db, session) == before
    said = redact(cli, db, fork, "--yes").stdout
    assert session in said and fork in said and "unrelated" not in said
    assert "unrelated" in redact(cli, db, "--all", "--yes").stdout
    assert traces(db) == []
    assert "not found" in redact(cli, db, "--all", "--yes", status=1).stderr

    *after, record = logs.events(db, session)
    assert [(e.seq, e.at, e.kind) for e in after] == [(e.seq, e.at, e.kind) for e in before]
    assert (
        record.kind == "_host/redacted"
        and record.actor
        and set(record.update) == {"sessionUpdate", "events"}
    )
    report = cli("verify", "--heads", heads, "--db", db).stdout
    assert report.count("was redacted by") == 3 == report.count("proves only its length")
    assert "Redacted" in cli("show", session, "--db", db).stdout

    history = client.prompt(session, ("history",))  # it stayed attached
    assert "My key is [redacted]" in history and "classified" not in history
    assert "[redacted]!" in client.load(fork).texts()
    assert client.list_sessions()[0]["title"] == "My key is [redacted]"
    assert logs.found(db, "innocent") and logs.problems(db) == [] and traces(db) == []
    assert set(logs.imported(str(tmp_path / "copy.db"), logs.exported(db))) == {"imported"}


def test_heads_from_before_the_text_and_after_the_redaction_still_prove_all(
    sqlite_db, cli, tmp_path
):
    def heads(name):
        cli("verify", "--save-heads", tmp_path / name, "--db", sqlite_db)
        return tmp_path / name

    logs.write(sqlite_db, "s", turn("first"))
    early = heads("early")
    logs.write(sqlite_db, "s", turn(SECRET), new=False)
    old_chain = json.loads(heads("middle").read_text())["chain"]
    redact(cli, sqlite_db, "s", "--yes")
    assert bytes.fromhex(old_chain) not in logs.stored_bytes(sqlite_db)
    for file in (early, heads("late")):
        assert "proves only" not in cli("verify", "--heads", file, "--db", sqlite_db).stdout
        file.write_text(json.dumps(json.loads(file.read_text()) | {"chain": "0" * 64}))
        assert "not those" in cli("verify", "--heads", file, "--db", sqlite_db, status=1).stdout


def test_a_working_or_tampered_session_is_refused(db, spawn, cli, gate):
    logs.write(db, "tampered", turn(SECRET))
    logs.unguard(db)
    sql(db, "UPDATE events SET actor = 'bob'")
    client, held = spawn(db), gate()
    running = client.start_prompt(client.new_session(), held.step, SECRET)
    held.wait_until_reached()
    said = redact(cli, db, "--all", "--yes", status=1).stderr
    assert "A host is working" in said and "damaged" in said
    held.open()
    assert running.stop_reason() == "end_turn" and logs.problems(db)


def test_a_redaction_that_is_killed_is_all_or_nothing_and_can_be_repeated(db, cli):
    for chance in itertools.count(1, 3):
        name = logs.write(db, f"s{chance}-", turn(SECRET, chunk("kept")))
        command = [*FAULTY, "redact", name, "--yes", "--db", db]
        done = processes.run(command, input=SECRET, env={"KILL_AT": str(chance)})
        assert done.returncode in (0, -signal.SIGKILL), done.stderr
        said = [update["content"][0]["text"] for *_, update in logs.transcript(db, name)]
        assert said in ([SECRET, "kept"], ["[redacted]", "kept"]) and logs.problems(db) == []
        redact(cli, db, name, "--yes", status=None)
        assert traces(db) == [] and is_swept(db)
        if not done.returncode:
            break
    assert chance > 7


def test_a_line_that_is_not_found_is_named_and_the_others_are_removed(sqlite_db, cli):
    logs.write(sqlite_db, "s", turn("first secret"))
    lines = "first secret\n\nmistyped\nsecret\n"
    done = cli("redact", "s", "--yes", "--db", sqlite_db, input=lines, status=1)
    assert "line 3 was not found" in done.stderr and not logs.found(sqlite_db, "secret")
