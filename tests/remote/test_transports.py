"""The same work over WebSocket and Streamable HTTP."""

import re
import socket

import httpx2
import pytest
from websockets.exceptions import InvalidStatus
from websockets.frames import Frame, Opcode

from acp_host.transports.server import text_messages
from tests.support.client import counted
from tests.support.databases import Cluster, sql
from tests.support.servers import DIRECT, WebSocketWire, bearer
from tests.support.waiting import eventually


def metric(server, name):
    text = server.request("GET", "/metrics", server.token("monitor", "auditor")).text
    return float(re.search(rf"^acp_host_{re.escape(name)} (\S+)$", text, re.MULTILINE)[1])


def test_a_session_is_shared_and_replayed(serve, db, version, over):
    server = serve(db)
    first = server.join(version, over=over)
    session = first.new_session()
    assert first.prompt(session, ("count", 0, 3000)) == counted(0, 3000)

    second = server.join(3 - version, over=over)
    assert second.load(session).texts() == [counted(0, 3000)]
    turn = first.start_prompt(session, ("approve", "Run it?"))
    second.choose(second.asked(), "allow_once")
    assert turn.text() == "true"
    assert sql(db, "SELECT decided_by FROM acp_permissions") == [("ada",)]
    assert sql(db, "SELECT DISTINCT actor FROM acp_turns") == [("ada",)]
    assert (server.stop(), server.stderr) == (0, "")


def test_text_of_any_size_and_kind_arrives_whole(server, over):
    client = server.join(over=over)
    session = client.new_session()
    texts = ["a\nb\r\n\ndata: c\u2028\x85\x00é🙂", "x" * 70_000, "é" * 1_500_000]
    assert client.prompt(session, *(("say", text) for text in texts)) == "".join(texts)


def test_a_batch_is_framed_as_the_websockets_library_frames_each_line():
    lines = [b"x" * size for size in (1, 125, 126, 127, 65_535, 65_536)]
    expected = b"".join(Frame(Opcode.TEXT, line).serialize(mask=False) for line in lines)
    assert text_messages(b"\n".join(lines) + b"\n") == expected


def test_a_stalled_client_delays_nobody_and_misses_nothing(server):
    fast = server.join()
    session = fast.new_session()
    slow = server.join()
    slow.resume(session)
    slow.stop_reading()
    expected = counted(0, 600, 50_000)
    assert fast.prompt(session, ("count", 0, 600, 50_000)) == expected
    eventually(lambda: metric(server, "slow_clients") == 1)
    slow.start_reading()
    slow.wait_update("state_update", stopReason="end_turn")
    assert slow.view(session).texts() == [expected]


def test_work_outlives_its_connection(server, over, gate):
    client, held = server.join(over=over), gate()
    session = client.new_session()
    client.start_prompt(session, ("say", "one "), held.step, ("say", "two"))
    held.wait_until_reached()
    client.close()
    eventually(lambda: metric(server, "connections") == 0)
    again = server.join(over=over)
    again.load(session)
    held.open()
    again.wait_text("one two")


def test_sigterm_ends_turns_in_sight_of_their_clients(serve, db, version, over):
    server = serve(db)
    client = server.join(version, over=over)
    turn = client.start_prompt(client.new_session(), ("tool", "build", ("say", "hi"), ("hang",)))
    client.wait_text("hi")
    assert (server.stop(), server.stderr) == (0, "")
    assert turn.stop_reason() == "error"
    client.wait_ended()
    assert sql(db, "SELECT stop_reason FROM acp_turns") == [("error",)]


def test_sigterm_ends_the_viewers_live_pages(server):
    request = {"headers": bearer(server.token()), **DIRECT}
    with httpx2.stream("GET", f"{server.base}/live-list", **request) as page:
        assert (page.status_code, server.stop(), server.stderr) == (200, 0, "")


def test_sigterm_does_not_wait_for_a_client_that_has_stopped_reading(server):
    client, other = server.join(), server.join()
    session = client.new_session()
    other.resume(session)
    other.stop_reading()
    client.prompt(session, ("count", 0, 600, 50_000))
    assert server.stop() == 0
    assert "Traceback" not in server.stderr


def test_bad_messages_are_answered_and_the_websocket_goes_on(server):
    client = server.join()
    client.send(b"{oops")
    assert client.wait_for(lambda frame: "error" in frame)["error"]["code"] == -32700
    assert client.list_sessions() == []


def test_an_oversized_message_closes_the_websocket(serve, sqlite_db):
    server = serve(sqlite_db, "--max-message-bytes", 2000)
    client = server.join()
    session = client.new_session()
    assert client.prompt(session, "x" * 1500).endswith("x" * 1500)
    client.start_prompt(session, "x" * 2000)
    client.wait_ended()
    assert client.wire.socket.close_code == 1009
    assert len(server.join().load(session).texts()) == 1
    assert server.stderr == ""


def test_connections_are_limited_for_each_user_and_in_all(serve, sqlite_db, over):
    server = serve(sqlite_db, "--max-connections", 3, "--max-user-connections", 2)

    def refusal(name):
        with pytest.raises(InvalidStatus) as refused:
            WebSocketWire(server.url, server.token(name))
        return refused.value.response.status_code

    first, _ = server.join(over=over), server.join(over=over)
    assert refusal("ada") == 429
    server.join(name="bob", over=over)
    assert refusal("cy") == 503
    first.close()
    eventually(lambda: metric(server, "connections") == 2)
    assert server.join(over=over).list_sessions() == []


def test_metrics_follow_the_work(server, over):
    client = server.join(over=over)
    session = client.new_session()
    client.start_prompt(session, ("approve", "Run it?"))
    client.asked()
    client.start_prompt(session, "next")
    eventually(lambda: metric(server, "held_prompts") == 1)
    opened = f'connections_opened_total{{transport="{over}"}}'
    for name in ("connections", "live_sessions", "running_turns", "open_questions", opened):
        assert metric(server, name) == 1, name
    assert metric(server, "messages_received_total") == 4
    assert metric(server, "commits_total") >= 3
    eventually(lambda: metric(server, "messages_sent_total") == len(client.frames))
    assert server.request("GET", "/metrics").status_code == 401
    assert server.request("GET", "/metrics", server.token()).status_code == 403
    assert metric(server, 'requests_refused_total{status="403"}') == 1


def test_health_follows_the_database_and_an_outage_drops_nobody(serve):
    with Cluster() as cluster, cluster.database() as db:
        server = serve(db)
        client = server.join()
        assert server.request("GET", "/health").json() == {"status": "ok"}
        cluster.stop()
        assert server.request("GET", "/health").status_code == 503
        refused = server.request("POST", "/acp", server.token())
        assert (refused.status_code, refused.text) == (503, "The database is unavailable\n")
        cluster.start()
        eventually(lambda: server.request("GET", "/health").status_code == 200)
        assert client.prompt(client.new_session(), "hi") == "heard: hi"
        assert server.stop() == 0


def test_tls(serve, sqlite_db, certificate, connect):
    server = serve(sqlite_db, *certificate.options)
    assert server.url.startswith("https://127.0.0.1:")
    client = connect(WebSocketWire(server.url, server.token(), ssl=certificate.trust))
    assert client.prompt(client.new_session(), "hi") == "heard: hi"
    assert server.request("GET", "/health", verify=certificate.trust).status_code == 200


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--listen", "localhost"], 2, "HOST:PORT"),
        (["--listen", "127.0.0.1:70000"], 2, "HOST:PORT"),
        (["--root", "missing"], 2, "missing is not a directory"),
        (["--allow-origin", "*"], 2, "not an origin"),
        (["--tls-key", __file__], 2, "needs --tls-cert"),
        (["--tls-cert", __file__], 1, "TLS certificate"),
    ],
)
def test_bad_options_name_their_cause(cli, tmp_path, options, status, cause):
    assert cause in cli("serve", *options, status=status, cwd=tmp_path).stderr


def test_a_start_that_fails_does_not_use_up_the_first_token(cli, serve, sqlite_db):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        failed = cli("serve", "--db", sqlite_db, "--listen", address, status=1)
    assert f"Cannot listen on {address}" in failed.stderr
    server = serve(sqlite_db)
    assert server.first_token


def test_a_binary_frame_is_ignored(server):
    client = server.join()
    client.wire.socket.send(b'{"jsonrpc": "2.0", "id": "binary", "method": "session/list"}')
    client.list_sessions()
    assert not [frame for frame in client.frames if frame.get("id") == "binary"]
