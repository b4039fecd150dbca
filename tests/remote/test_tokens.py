"""Tokens, and the checks on Host and Origin."""

import json
import re
import socket
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus

from tests.remote.test_streamable import request
from tests.support.client import initialize_params
from tests.support.databases import sql, tables
from tests.support.servers import WIRES, WebSocketWire

INITIALIZE = request("initialize", **initialize_params(1))


def statuses(server, token=None, path="/acp", **headers):
    """Of a WebSocket handshake and of a POST. 200 stands for acceptance in both."""
    try:
        WebSocketWire(server.base + path, token, headers).close()
        upgraded = 200
    except InvalidStatus as error:
        upgraded = error.response.status_code
    return {upgraded, server.request("POST", path, token, headers, json=INITIALIZE).status_code}


def test_racing_first_starts_show_one_token_once(serve, db):
    servers = [serve(db) for _ in range(3)]
    [token] = filter(None, [server.first_token for server in servers])
    assert all(statuses(server, token) == {200} for server in servers)
    assert sql(db, "SELECT name, role FROM tokens") == [("admin", "admin")]


def test_revoking_every_token_does_not_bring_back_a_first_one(cli, serve, sqlite_db):
    cli("token", "create", "ada", "--db", sqlite_db)
    cli("token", "revoke", "ada", "--db", sqlite_db)
    server = serve(sqlite_db)
    assert not server.first_token


def test_a_token_is_always_needed(server):
    token = server.token()
    assert statuses(server) == statuses(server, token[:-1]) == statuses(server, "x") == {401}
    assert statuses(server, path=f"/acp?token={token}&access_token={token}") == {401}
    assert statuses(server, Cookie=f"token={token}") == {401}
    assert statuses(server, Authorization=f"bearer  {token}") == {200}
    browser = WebSocketWire(server.url, subprotocols=["acp", f"bearer.{token}"])
    assert browser.socket.subprotocol == "acp"
    browser.close()


def test_create_list_and_revoke(cli, db):
    def run(*arguments, **options):
        return cli("token", *arguments, "--db", db, **options)

    def listed():
        return json.loads(run("list", "--json").stdout)

    made = [run("create", "ada"), run("create", "ada"), run("create", "Zoë B", "--role", "Auditor")]
    assert ["earlier tokens" in done.stderr for done in made] == [False, True, False]
    rows = listed()
    assert [(r["name"], r["role"]) for r in rows] == [*[("ada", "user")] * 2, ("Zoë B", "auditor")]
    run("revoke", rows[0]["id"].upper())
    run("revoke", made[2].stdout)
    assert [row["revoked_at"] is None for row in listed()] == [False, True, False]
    assert run("revoke", "ada").stdout.count("Already") == 1
    assert re.search(rf"{rows[2]['id']} +auditor +\S+Z +\S+Z +Zoë B", run("list").stdout)
    assert "acph_x" not in run("revoke", "acph_x", status=1).stderr
    assert "printable" in run("create", "a\x1b[2J", status=2).stderr


def test_revoking_ends_that_tokens_connections_on_every_node(cli, serve, db, connect):
    nodes = [serve(db), serve(db)]
    assert all(node.url for node in nodes)
    doomed, kept = (cli("token", "create", "ada", "--db", db).stdout.strip() for _ in range(2))
    clients = [connect(wire(node.url, doomed)) for node in nodes for wire in WIRES.values()]
    survivor = connect(WebSocketWire(nodes[0].url, kept))
    session = survivor.new_session()
    for client in clients:
        client.resume(session)

    cli("token", "revoke", doomed, "--db", db)
    for client in clients:
        client.wait_ended()
    assert "revoked" in clients[0].wire.socket.close_reason
    assert statuses(nodes[1], doomed) == {401}
    assert survivor.prompt(session, "still here") == "heard: still here"


def test_no_token_reaches_the_database_a_log_or_an_error(cli, serve, db, tmp_path):
    server = serve(db)
    first = server.first_token
    token, seen = server.token(), []
    for over in WIRES:
        client = server.join(over=over)
        client.prompt(client.new_session(), "hi")
        seen.append(client.frames)
    for offered in (first, token + "0"):
        for path in ("/acp", "/metrics", "/", f"/acp?token={offered}"):
            for headers in ({}, {"Origin": offered}, {"Host": offered}):
                response = server.request("POST", path, offered, headers, content=offered)
                seen += [response.text, response.headers]
        statuses(server, offered, f"/acp?token={offered}")
    seen.append(server.request("GET", "/metrics", first).text)
    for arguments in (["list"], ["list", "--json"], ["create", token], ["revoke", token]):
        seen.append(cli("token", *arguments, "--db", db, status=None).__dict__ | {"args": None})
    seen += [sql(db, f'SELECT * FROM "{table}"') for table in tables(db)]
    files = [*tmp_path.glob("sessions.db*"), *Path.home().rglob("err")]
    seen += [path.read_bytes() for path in files if path.is_file()]
    assert server.stop() == 0
    assert "acph_" not in server.stdout
    everything = repr([*seen, server.stderr])
    assert "heard: hi" in everything
    assert first[5:] not in everything and token[5:] not in everything


def test_other_sites_pages_are_refused_even_with_a_token(serve, sqlite_db):
    server = serve(sqlite_db, "--allow-origin", "HTTPS://App.example:443/")
    token = server.token()
    for origin in ("https://app.example", server.base):
        assert statuses(server, token, Origin=origin) == {200}
    for origin in ("null", "http://app.example", "https://app.example.test", "http://127.0.0.1:1"):
        assert statuses(server, token, Origin=origin) == {403}

    def preflight(origin):
        asking = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,content-type,acp-connection-id",
        }
        return server.request("OPTIONS", "/acp", headers=asking | {"Origin": origin}).status_code

    assert (preflight("https://app.example"), preflight("https://other.example")) == (200, 400)
    answer = server.request("POST", "/acp", headers={"Origin": "https://app.example"})
    assert answer.headers["Access-Control-Allow-Origin"] == "https://app.example"


def test_unknown_host_names_are_refused_on_every_route(serve, sqlite_db):
    server = serve(sqlite_db, env={"ACP_HOST_ALLOW_HOST": "Agents.example, b.example:8443"})
    token = server.token("root", "admin")
    for name in ("localhost:1", "agents.example.", "B.example", "[::1]:80"):
        assert server.request("GET", "/health", headers={"Host": name}).status_code == 200
    for name in ("rebound.example", "localhost.example", "127.0.0.1.example", "[", ""):
        for path in ("/", "/acp", "/health", "/metrics"):
            assert server.request("GET", path, token, {"Host": name}).status_code == 403

    with (
        socket.create_connection(("127.0.0.1", int(server.base.rpartition(":")[2]))) as direct,
        pytest.raises(InvalidStatus, match="403"),
    ):
        WebSocketWire("ws://rebound.example/acp", token, sock=direct)
