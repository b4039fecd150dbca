"""For every method and route: one user cannot reach another's session, and an auditor only reads.

The lists come from the product's own tables, so a new method or route is covered or fails here.
"""

import json

import httpx2
import pytest

from acp_host.host.client import methods
from acp_host.viewer.app import create_app
from tests.remote.test_streamable import request
from tests.support.client import blocks
from tests.support.databases import sql
from tests.support.servers import DIRECT, bearer

SECRET = "marmalade"
ABSENT = "sess_absent"


class Victim:
    """Ada's session, mid-turn: a question is open and a prompt is held."""

    def __init__(self, server):
        self.db, self.client = server.db, server.join(over="http")
        client = self.client
        self.session = client.new_session()
        client.request("session/set_title", {"sessionId": self.session, "title": SECRET})
        first = client.start_prompt(self.session, ("say", SECRET))
        first.end()
        self.message = first.result()["messageId"]
        self.turn = client.start_prompt(self.session, ("approve", SECRET))
        self.question = client.asked()
        self.held = client.start_prompt(self.session, SECRET, idempotencyKey="key")
        client.request("session/status", {"sessionId": self.session})  # in line after the prompt
        self.log = self._log()

    def _log(self):
        return sql(self.db, "SELECT * FROM acp_events WHERE session_id = ?", self.session)

    def check_untouched(self):
        assert self._log() == self.log
        self.client.choose(self.question, "reject_once")
        assert self.turn.text() == "false"
        assert self.held.stop_reason() == "end_turn"


def every_call(client, session):
    """Each method, with parameters that it would take from the session's owner."""
    params = client.setup_params(session) | {
        "prompt": blocks("mine now"),
        "idempotencyKey": "key",
        "title": "mine now",
        "configId": "model",
        "type": "id",
        "value": "large",
        "configOptions": [{"configId": "model", "type": "id", "value": "large"}],
        "systemPrompt": {"mode": "append", "content": blocks("mine now")},
        "modeId": "code",
        "methodId": "any",
        "toolCallId": "any",
        "terminalId": "any",
        "cursorId": "any",
        "promptId": "any",
        "replayFrom": {"type": "start"},
    }
    table = methods._V1 if client.version == 1 else methods._V2
    return [(method, params) for method in (*table, "_vendor/anything")]


def answer_blindly(client):
    for number in range(1, 10):
        client.answer({"id": number}, {"outcome": {"outcome": "selected", "optionId": "allow"}})
        client.notify("$/cancel_request", {"requestId": number + 1000})


def test_no_method_reaches_another_users_session(serve, db, version, over):
    server = serve(db)
    victim, bob = Victim(server), server.join(version, "bob", over=over)
    answer_blindly(bob)
    for (method, real), (_, absent) in zip(
        every_call(bob, victim.session), every_call(bob, ABSENT), strict=True
    ):
        if method == "session/new":  # which makes one of Bob's own, whatever ID it is offered
            made = bob.request(method, real)["sessionId"]
            assert made != victim.session
            bob.request("session/delete", {"sessionId": made})
            continue
        bob.notify(method, real)
        seen, expected = (bob.start(method, p).response() | {"id": 0} for p in (real, absent))
        # He cannot even tell that it exists.
        assert json.dumps(seen).replace(victim.session, ABSENT) == json.dumps(expected), method
    assert bob.list_sessions(archived="include") == []
    victim.check_untouched()
    bob.sync()
    assert SECRET not in str(bob.frames)


def test_an_auditor_reads_everything_and_changes_nothing(serve, db, version, over):
    server = serve(db)
    victim, auditor = Victim(server), server.join(version, "eve", "auditor", over=over)
    before = sql(db, "SELECT * FROM acp_sessions")
    allowed = set()
    for method, params in every_call(auditor, victim.session):
        assert auditor.load(victim.session, cwd="/anywhere").texts() == [SECRET]
        auditor.notify(method, params)
        if "result" in auditor.start(method, params).response():
            allowed.add(method.removeprefix("session/"))
        answer_blindly(auditor)
    assert allowed - {"load"} == {
        "list",
        "resume",
        "status",
        "close",
        "options",
        "_acp_host/prompts",
    }
    assert [row["title"] for row in auditor.list_sessions()] == [SECRET]
    assert auditor.received("session/request_permission") == []
    assert sql(db, "SELECT * FROM acp_sessions") == before
    victim.check_untouched()


def test_an_admin_may_work_in_a_users_session_under_their_own_name(server):
    victim, admin = Victim(server), server.join(name="root", role="admin")
    admin.load(victim.session)
    admin.choose(admin.asked(), "allow_once")
    assert victim.turn.text() == "true"
    assert sql(server.db, "SELECT decided_by FROM acp_permissions") == [("root",)]


@pytest.mark.parametrize(("name", "role"), [("bob", "user"), ("eve", "auditor"), ("root", "admin")])
def test_an_http_connection_is_its_own_tokens_alone(server, name, role):
    victim = Victim(server)
    headers = {
        "Acp-Connection-Id": victim.client.wire.http.headers["Acp-Connection-Id"],
        "Acp-Session-Id": victim.session,
        "Accept": "text/event-stream",
    }
    cancel = request("session/cancel", sessionId=victim.session)
    for verb in ("GET", "POST", "DELETE"):
        for token, status in ((server.token(name, role), 404), (None, 401)):
            assert server.request(verb, "/acp", token, headers, json=cancel).status_code == status
    victim.check_untouched()


def page(server, token, verb, path, query):
    """The status, address and text of an answer. Of a live one, up to its first event."""
    headers = bearer(token) if token else {}
    options = {"params": query, "headers": headers, **DIRECT}
    with httpx2.stream(verb, server.base + path, **options) as response:
        seen = [response.status_code, response.headers.get("location")]
        for line in response.iter_lines():
            seen.append(line)
            if line.startswith("data: "):
                break
    return str(seen)


def test_no_route_shows_another_users_session(serve, db):
    server = serve(db)
    victim = Victim(server)
    paths = [route.path for route in create_app(None, None).routes] + ["/health", "/metrics"]
    queries = [
        {"id": victim.session},
        {"id": victim.session, "deleted": "1", "owner": "ada", "q": SECRET[:-1].upper() + "E"},
    ]
    visits = [(path, query) for path in paths for query in queries]
    visits += [("/message", {"id": victim.message}), ("/", {"q": victim.message})]

    def revealing(token, verb="GET"):
        shown = {(path, page(server, token, verb, path, query)) for path, query in visits}
        # A login page repeats the address that was asked for, so the ID proves nothing there.
        signs = (SECRET, victim.session) if token else (SECRET,)
        return {path for path, text in shown if any(sign in text for sign in signs)}

    reading = {
        "/",
        "/session",
        "/message",
        "/live-list",
        "/live-session",
        "/waiting",
        "/live-waiting",
    }
    auditor = server.token("eve", "auditor")
    assert revealing(server.token()) == revealing(auditor) == reading
    assert revealing(server.token("bob")) == revealing(None) == set()
    for verb in ("POST", "PUT", "DELETE"):
        assert revealing(auditor, verb) == set()
    victim.check_untouched()
