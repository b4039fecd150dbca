"""Secrets are planted in every setting that takes one, and then looked for everywhere."""

import json
import os
import sys
from pathlib import Path

import pytest

from acp_host.protocol.errors import RpcError
from acp_host.store.opening import open_database
from acp_host.toolkit import MAX_FILE_BYTES, serve_file
from tests.backends.agents import Puppet
from tests.support.databases import sql, tables
from tests.support.model_provider import Reply
from tests.support.models import KEY, KIT, MODELS, error_of, unasked
from tests.support.servers import bearer

pytest_plugins = ["tests.support.models"]

URL = "postgresql://me:planted%2Furl%40word@db.example/x"
DECODED = "planted/url@word"


def everything_kept(cli, db, session, folder):
    """Every table, every file that was written, and what each command gives out."""
    seen = [sql(db, f'SELECT * FROM "{table}"') for table in tables(db)]
    for form in ("jsonl", "markdown", "html"):
        seen.append(cli("export", session, "--format", form, "--db", db).stdout)
    seen += [cli(*command, "--db", db).stdout for command in (["show", session], ["status"])]
    written = [*folder.glob("sessions.db*"), *Path.home().rglob("*")]
    return repr([*seen, *(path.read_bytes() for path in written if path.is_file())])


def test_no_secret_is_kept_or_shown(spawn, serve, cli, provider, db, request, tmp_path):
    leak = "import os, sys, urllib.parse as u; sys.exit('no ' + u.unquote(os.environ['DB']))"
    broken = {**KIT, "name": "broken", "args": ["-c", leak], "env": [{"name": "DB", "value": URL}]}
    backend = f"model:{MODELS['chat']}"
    editor, server = spawn(db, backend=backend), serve(db, backend=backend)
    session = unasked(editor, mcpServers=[KIT, broken])
    provider.script(Reply(calls=[("kit__credentials", {})]))
    editor.prompt(session, "Show them")
    editor.wire.end_input()
    editor.wire.wait()
    client, token = server.join(role="admin"), server.token(role="admin")
    client.load(session, mcpServers=[KIT, broken])
    provider.script(Reply(status=403, error=f"Incorrect API key: {KEY}"))
    error_of(client.start_prompt(session, "Again"))
    misshapen = {**KIT, "env": [*KIT["env"], {"name": KEY}]}
    client.refused("session/new", client.setup_params(mcpServers=[misshapen]))
    metrics = server.request("GET", "/metrics", headers=bearer(token)).text
    assert server.stop() == 0

    found = everything_kept(cli, db, session, tmp_path) + metrics
    found += json.dumps([editor.frames, client.frames])
    if db.startswith("postgres"):
        cluster = request.getfixturevalue("postgres_cluster")
        ((number,),) = sql(db, "SELECT oid FROM pg_database WHERE datname = current_database()")
        sql(db, "CHECKPOINT")
        stored = [cluster.directory / "log", *cluster.directory.glob(f"data/base/{number}/*")]
        raw = b"".join(path.read_bytes() for path in stored)
        assert b"Show them" in raw and b"planted" not in raw and token.encode() not in raw
    assert "mine is [hidden]" in found and "me:[hidden]@db.example" in found
    assert "planted" not in found and token not in found


def test_a_wrapped_agents_error_hides_a_decoded_password(connect, cli, tmp_path):
    puppet = Puppet(connect, tmp_path)
    client = puppet.host(1, env={"DATABASE_URL": URL})
    session = client.new_session()
    (tmp_path / "leak").write_text(f"Rejected {DECODED}.")
    client.start_prompt(session, ("leak", "fail")).error()
    client.kill()
    found = everything_kept(cli, str(puppet.db), session, tmp_path) + json.dumps(client.frames)
    assert "Rejected [hidden]." in found and "planted" not in found


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_an_agent_is_refused_the_hosts_own_database_by_any_name(sqlite_db, tmp_path):
    with open_database(sqlite_db):
        (tmp_path / "soft").symlink_to(sqlite_db)
        os.link(sqlite_db, tmp_path / "hard")
        own = [f"sessions.db{end}" for end in ("", "-wal", "-shm", "-journal", "-hosts/new")]
        for name in (*own, "soft", "hard"):
            params = {"path": str(tmp_path / name), "content": ""}
            for method in ("fs/read_text_file", "fs/write_text_file"):
                with pytest.raises(RpcError, match="the host's own database"):
                    serve_file(method, params, [str(tmp_path)])
        beside = {"path": f"{sqlite_db}-notes.txt", "content": "mine"}
        assert serve_file("fs/write_text_file", beside, [str(tmp_path)]) == {}


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(RpcError, match="33554432-byte limit"):
        serve_file("fs/read_text_file", {"path": str(tmp_path / "big")}, [str(tmp_path)])


def test_a_slip_in_calling_the_file_tools_writes_nothing(tmp_path):
    params = {"path": str(tmp_path / "file"), "content": "x"}
    with pytest.raises(TypeError, match="list of directories"):
        serve_file("fs/write_text_file", params, str(tmp_path / "project"))
    with pytest.raises(RpcError, match="Unknown method"):
        serve_file("fs/read_file", params, [str(tmp_path)])
    assert not (tmp_path / "file").exists()


def test_a_backends_exception_does_not_quote_the_environments_keys(spawn, sqlite_db):
    env = {"MY_API_KEY": "sk-zq7classified", "STORE": "redis://me:zq7password@db"}
    client = spawn(sqlite_db, env=env)
    spelled = json.dumps([["fail", f"bad {env['MY_API_KEY']} at {env['STORE']}"]])
    error = client.start_prompt(client.new_session(), spelled).outcome()["error"]
    assert error["message"] == "RuntimeError: bad [hidden] at redis://me:[hidden]@db"
    assert sql(sqlite_db, "SELECT error FROM acp_turns") == [(error["message"],)]
