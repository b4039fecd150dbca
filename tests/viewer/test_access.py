"""Logging in, and who sees what."""

from contextlib import ExitStack

import pytest

from acp_host.viewer.app import MAX_STREAMS
from tests.support.logs import Log
from tests.support.waiting import eventually
from tests.viewer.samples import realistic

SESSION = "session?id=mine"
ADDRESSES = [SESSION, "live-session?id=mine", "message?id=msg_mine_1"]


@pytest.fixture
def site(site, db):
    realistic("mine").save(db)
    return site


def log_in(site, token, status=303, headers=None, **form):
    return site.get("login", None, status, form={"token": token, **form}, headers=headers).headers


def cookie_of(headers):
    return {"Cookie": headers["set-cookie"].partition(";")[0]}


def found_by(site, token, query=""):
    """Whether the list, and each kind of search, shows the session."""
    searches = ["", "q=remainder", "q=rounding", "q=msg_mine_1", "q=remainder&session=mine"]
    return {"session?id=mine" in site.get(f"?{s}{query}", token).source for s in searches}


def test_nothing_is_shown_without_a_valid_token(site):
    for address in ["", "?q=refunds", "live-list", *ADDRESSES, "?token=admin"]:
        for token in (None, "wrong"):
            page = site.get(address, token, 401)
            assert ("token" in page.values("name", "input")) == (token is None)  # or it is no use
            assert "rounding" not in page.source


def test_the_form_gives_a_cookie_that_is_not_the_token(site):
    headers = log_in(site, " payments-dev\r\n", next=f"./{SESSION}")
    assert headers["location"] == f"./{SESSION}"
    assert "HttpOnly" in headers["set-cookie"] and "SameSite=lax" in headers["set-cookie"]
    assert "payments-dev" not in headers["set-cookie"]
    cookie = cookie_of(headers)
    assert "Fix rounding" in site.get(SESSION, None, headers=cookie).text
    site.get(SESSION, cookie["Cookie"].partition("=")[2], 401)

    site.get("logout", None, 303, headers=cookie, form={})
    site.get(SESSION, None, 401, headers=cookie)


def test_bad_logins_are_refused(site):
    assert "set-cookie" not in log_in(site, "wrong", 401)
    log_in(site, "x" * 20_000, 413)
    log_in(site, "admin", 403, {"Sec-Fetch-Site": "same-site"})
    log_in(site, "admin", 403, {"Origin": "http://other.example"})
    for elsewhere in ("//other.example", "https://other.example", "./\r\nx: y", ".//other.example"):
        assert log_in(site, "admin", next=elsewhere)["location"] == "./"


def test_revoking_a_token_ends_its_cookie_and_its_streams(site):
    cookie = cookie_of(log_in(site, "payments-dev"))
    with site.watch(site.get(SESSION), None, headers=cookie) as updates:
        del site.callers["payments-dev"]
        assert list(updates) == []
    site.get(SESSION, None, 401, headers=cookie)


def test_a_user_sees_only_their_own_sessions(site, db):
    Log("unowned").save(db)
    for token in ("payments-dev", "auditor", "admin"):
        assert found_by(site, token) == {True}
    assert found_by(site, "web-dev") == {False}
    for address in [*ADDRESSES, "session?id=unowned"]:
        site.get(address, "web-dev", 404)
    assert site.get(SESSION, "web-dev", 404).text == site.get("session?id=no", "web-dev", 404).text
    with site.watch(site.get(), "web-dev") as updates:
        assert next(updates).text == "No sessions yet."


def test_deleted_sessions_are_for_auditors_who_ask(site):
    with site.watch(site.get(SESSION), "payments-dev") as updates:
        site.call("delete", "mine")
        assert list(updates) == []
    assert found_by(site, "payments-dev", "&deleted=1") == {False}
    for address in ADDRESSES:
        site.get(f"{address}&deleted=1", "payments-dev", 404)
    for token in ("auditor", "admin"):
        assert found_by(site, token) == {False}
        assert found_by(site, token, "&deleted=1") == {True}
        assert "refunds Deleted" in site.get(SESSION, token).text


def test_every_answer_has_the_policy_and_is_not_cached(site):
    for address, token, status in [
        *[("", "admin", 200), ("", None, 401), ("nowhere", None, 404)],
        ("viewer.js", None, 200),
    ]:
        headers = site.get(address, token, status).headers
        assert headers["content-security-policy"].startswith("default-src 'none';")
        assert "unsafe" not in headers["content-security-policy"]
        assert headers["cache-control"] == "no-store"
    site.get(SESSION, status=405, form={})


def test_streams_are_limited_and_a_closed_one_frees_its_place(site):
    def status(token):
        with site.open("live-list", token) as response:
            return response.status

    with ExitStack() as streams:
        for _ in range(MAX_STREAMS):
            assert streams.enter_context(site.open("live-list")).readline()
        assert (status("admin"), status("auditor")) == (429, 200)
    eventually(lambda: status("admin") == 200)
