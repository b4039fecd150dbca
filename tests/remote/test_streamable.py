"""Streamable HTTP's own rules."""

import json

import httpx2
import pytest

from tests.remote.test_transports import metric
from tests.support.client import blocks, initialize_params
from tests.support.servers import DIRECT, bearer
from tests.support.waiting import eventually


def request(method, **params):
    return {"jsonrpc": "2.0", "id": method, "method": method, "params": params}


class Link:
    """A connection whose streams the test opens itself."""

    def __init__(self, server, http):
        self.url, self.http = server.url, http
        http.headers.update(bearer(server.token()))
        self.first = self.post(request("initialize", **initialize_params(1)))
        http.headers["Acp-Connection-Id"] = self.first.headers["Acp-Connection-Id"]

    def post(self, message, session=None):
        headers = {"Acp-Session-Id": session} if session else {}
        return self.http.post(self.url, json=message, headers=headers)

    def stream(self, session=None):
        headers = {"Accept": "text/event-stream"} | ({"Acp-Session-Id": session} if session else {})
        return self.http.stream("GET", self.url, headers=headers)

    def is_gone(self):
        return self.post(request("session/list")).status_code == 404


def events(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


@pytest.fixture
def link(serve, sqlite_db):
    server = serve(sqlite_db, "--max-message-bytes", 5000)
    with httpx2.Client(**DIRECT) as http:
        yield Link(server, http)
    assert server.stderr == ""


def test_each_mistake_has_its_status(link):
    http, url, listing = link.http, link.url, request("session/list")
    typed = {"Content-Type": "Application/JSON; charset=utf-8"}
    status = request("session/status", sessionId="a")
    answers = [
        (202, http.post(url, content=json.dumps(listing), headers=typed)),
        (415, http.post(url, content=json.dumps(listing))),
        (400, http.post(url, content="{oops", headers=typed)),
        (400, link.post([listing])),
        (400, link.post(status)),
        (400, link.post(status, "b")),
        (400, link.post(request("initialize", protocolVersion=1))),
        (413, link.post(request("session/list", cursor="x" * 5000))),
        (413, http.post(url, content=iter([b" " * 3000] * 2), headers=typed)),
        (404, http.post(url, json=listing, headers={"Acp-Connection-Id": "other"})),
        (406, http.get(url, headers={"Accept": "text/html"})),
        (405, http.put(url)),
    ]
    assert [response.status_code for _, response in answers] == [code for code, _ in answers]
    with link.stream() as first, link.stream() as second:
        assert (first.status_code, second.status_code) == (200, 409)
        assert http.delete(url).status_code == 202
        assert [frame["result"] for frame in events(first)] == [{"sessions": []}]
    assert link.is_gone()
    del http.headers["Acp-Connection-Id"]
    assert link.post(listing).status_code == http.delete(url).status_code == 400


def test_a_session_stream_that_opens_late_misses_nothing(link, tmp_path):
    with link.stream() as main:
        answers = events(main)
        link.post(request("session/new", cwd=str(tmp_path), mcpServers=[]))
        session = next(answers)["result"]["sessionId"]
        link.post(request("session/prompt", sessionId=session, prompt=blocks("hi")), session)
        link.post(request("session/list"))
        assert next(answers)["id"] == "session/list"
        with link.stream(session) as late:
            frames = events(late)
            assert any("heard: hi" in json.dumps(frame) for frame in frames)
            assert next(f for f in frames if "id" in f)["result"] == {"stopReason": "end_turn"}
        # What was on its way down that stream is lost, so nothing may follow it.
        eventually(link.is_gone)


def test_dropping_the_main_stream_ends_the_connection_but_an_unused_one_does_not(link, server):
    session = server.join().new_session()
    with link.stream() as main:
        with link.stream(session) as unused:
            assert unused.status_code == 200

        def reopens():
            with link.stream(session) as again:
                return again.status_code == 200

        eventually(reopens)
        assert not link.is_gone()
        assert next(events(main))["id"] == "session/list"
    eventually(link.is_gone)


def test_a_stream_that_is_not_read_pushes_back_and_misses_nothing(server, tmp_path):
    writer = server.join()
    session = writer.new_session()
    with httpx2.Client(**DIRECT) as http:
        link = Link(server, http)
        with link.stream() as main, link.stream(session) as slow:
            answers = events(main)
            link.post(request("session/load", sessionId=session, cwd=str(tmp_path)), session)
            next(frame for frame in answers if "result" in frame)
            expected = writer.prompt(session, ("count", 0, 600, 50_000))
            eventually(lambda: metric(server, "slow_clients") == 1)
            updates = (frame["params"]["update"] for frame in events(slow))
            said = (u for u in updates if u["sessionUpdate"] == "agent_message_chunk")
            text = ""
            while len(text) < len(expected):
                text += next(said)["content"]["text"]
    assert text == expected


def test_a_refused_initialize_gives_its_reason(server):
    response = server.request("POST", "/acp", server.token(), json=request("initialize"))
    assert "protocolVersion" in response.json()["error"]["message"]


def test_only_a_session_that_the_caller_has_has_a_stream_and_options_need_none(server):
    theirs = server.join(name="bob").new_session()
    client = server.join(over="http")
    http, url, own = client.wire.http, client.wire.url, client.new_session()
    for session in (theirs, "sess_none"):
        headers = {"Accept": "text/event-stream", "Acp-Session-Id": session}
        assert http.get(url, headers=headers).status_code == 404
    params = {"cwd": client.cwd, "sessionId": own}
    http.post(
        url, json={"jsonrpc": "2.0", "id": "o", "method": "session/options", "params": params}
    )
    assert client.wait_for(lambda frame: frame.get("id") == "o")["result"]["configOptions"]
