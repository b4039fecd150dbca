"""The pages that answer, stop and prompt."""

import json
from types import SimpleNamespace

import pytest

from tests.support.databases import sql
from tests.support.processes import ACP_HOST, SCRIPTED
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire
from tests.unattended.test_answering import FORM

PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True, "is_mobile": True}
DIFF = {"type": "diff", "path": "/p/a.py", "oldText": "one\n", "newText": "<b>two</b>\n"}
ALLOW = [{"optionId": "yes", "name": "Allow", "kind": "allow_once"}]


def test_a_phone_answers_prompts_steers_and_stops(serve, sqlite_db, new_page, gate):
    server = serve(sqlite_db)
    client = server.join(capabilities={"elicitation": {"form": {}}})
    session = client.new_session()
    edit = ("permission", "Edit?", ALLOW, {"toolCallId": "e", "kind": "edit", "content": [DIFF]})
    turn = client.start_prompt(session, edit, ("run_command", "make all"), ("elicit", "How?", FORM))
    page = new_page(SimpleNamespace(url=f"{server.base}/waiting"), server.token(), **PHONE)
    assert "<b>two</b>" in page.inner_text(".question .diff")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.get_by_role("button", name="Allow").tap()
    page.wait_for_selector(".question:has-text('make all')")
    page.get_by_role("button", name="Reject_Once").tap()
    page.get_by_label("count").fill("3")
    page.get_by_label("b", exact=True).check()

    other = client.new_session()
    client.start_prompt(other, ("approve", "Another?"))
    page.wait_for_selector("text=Another?")  # and what was typed is still there
    with page.expect_navigation():
        page.get_by_role("button", name="Send").tap()
    assert turn.text() == '"yes""reject_once"{"count": 3, "tags": ["b"]}'

    page.goto(f"{server.base}/session?id={session}")
    page.fill("#prompt", json.dumps([["steered"], ["hang"]]))
    page.get_by_role("button", name="Send").tap()
    page.wait_for_selector("button:text('Steer')")
    page.fill("#prompt", "left\nnow")
    page.get_by_role("button", name="Steer").tap()
    client.wait_text("steered: left\nnow")
    page.get_by_role("button", name="Stop").tap()
    client.wait_update("state_update", stopReason="cancelled")
    assert {by for (by,) in sql(sqlite_db, "SELECT decided_by FROM acp_permissions")} == {
        "ada",
        None,
    }


def test_a_new_button_takes_no_tap_at_once(serve, sqlite_db, new_page):
    server = serve(sqlite_db)
    client = server.join()
    client.start_prompt(client.new_session(), ("approve", "Go?"))
    client.asked()
    page = new_page(SimpleNamespace(url=f"{server.base}/waiting"), server.token())
    at_first = """() => {
        const fresh = document.querySelector(".actions").cloneNode(true);
        document.querySelector(".question").append(fresh);
        return getComputedStyle(fresh.firstElementChild).pointerEvents;
    }"""
    assert page.evaluate(at_first) == "none"


def test_only_the_right_user_on_the_right_page_acts(serve_viewer, serve, db, gate):
    server, site = serve(db), serve_viewer(db)
    client = server.join(name="web-dev")
    session = client.new_session()
    turn = client.start_prompt(session, ("approve", "First?"), ("approve", "Second?"))
    client.asked()
    (first,) = site.get("waiting", "web-dev").values("id", "form")
    assert "First?" not in site.get("waiting", "payments-dev").text
    for page in ("waiting", f"session?id={session}"):
        assert not site.get(page, "auditor").values("name", "button")

    forms = {
        "answer": {"id": first, "option": "allow"},
        "stop": {"session": session, "turn": 1},
        "prompt": {"session": session, "text": "hi", "key": "k"},
    }
    for action, form in forms.items():
        site.get(action, None, 401, form=form)
        site.get(action, "auditor", 403, form=form)
        site.get(action, "payments-dev", 404, form=form)
        site.get(action, "web-dev", 403, form=form, headers={"Sec-Fetch-Site": "same-site"})
        site.get(action, "web-dev", 403, form=form, headers={"Origin": "http://other.example"})
        site.get(action, "web-dev", 405)

    site.get("answer", "web-dev", 303, form=forms["answer"])
    second = client.asked()
    site.get("answer", "web-dev", 404, form=forms["answer"])
    client.choose(second, "reject_once")
    assert turn.text() == "truefalse"

    later = client.start_prompt(session, (held := gate()).step)
    held.wait_until_reached()
    site.get("stop", "web-dev", 409, form=forms["stop"])
    for _ in range(2):
        site.get("prompt", "web-dev", 303, form=forms["prompt"])
    held.open()
    assert later.stop_reason() == "end_turn"
    assert client.prompt(session, ("report", "number")).endswith("4")

    server.kill()
    eventually(lambda: not site.get(f"session?id={session}", "web-dev").values("id", "textarea"))
    assert (
        "unsent" in site.get("prompt", "admin", 409, form=forms["prompt"] | {"text": "unsent"}).text
    )


@pytest.mark.parametrize(
    "backend", [["--backend", SCRIPTED], ["--backend", "tests.backends.agents.on_sdk:Agent"]]
)
def test_view_prompts_through_an_idle_background_host(cli, sqlite_db, new_page, tmp_path, backend):
    done = cli("run", "hi", "--json", "--db", sqlite_db, *backend, cwd=tmp_path)
    view = ProcessWire([*ACP_HOST, "view", "--no-browser", "--db", sqlite_db])
    try:
        url, token = view.receive().decode().strip().split("#token=")
        page = new_page(SimpleNamespace(url=url), token)
        page.goto(f"{url}session?id={json.loads(done.stdout)['session_id']}")
        page.fill("#prompt", "from the page")
        page.get_by_role("button", name="Send").click()
        page.wait_for_selector("#end-2[data-status=end_turn]")
    finally:
        view.close()
        cli("stop", "--all")
