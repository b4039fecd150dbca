"""The viewer on a real socket under a prefix, a plain HTTP client for it, and Chromium."""

import contextlib
import http.client
import json
import shutil
import socket
from html.parser import HTMLParser
from urllib.parse import urlencode

import pytest
import uvicorn
from anyio.from_thread import start_blocking_portal
from starlette.routing import Mount, Router

from acp_host.host.api.caller import Caller
from acp_host.store.store import Store
from acp_host.viewer.app import create_app
from acp_host.viewer.login import login_link
from tests.support.needs import require
from tests.support.waiting import PATIENCE, eventually

PREFIX = "/tools/audit"
QUIET_BROWSER = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


class Html(HTMLParser):
    """A page's elements as (tag, attributes), and its text with white space collapsed."""

    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self._texts = source, [], []
        self.feed(source)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._texts.append(data)

    def values(self, name, tag=None, **having):
        return [
            found[name]
            for each, found in self.elements
            if tag in (None, each) and name in found and having.items() <= found.items()
        ]


class Site:
    def __init__(self, port, prefix=PREFIX):
        self.port, self.prefix = port, prefix
        self.url = f"http://127.0.0.1:{port}{prefix}/"

    @contextlib.contextmanager
    def open(self, address, token="admin", headers=None, form=None):
        headers = {**({"Authorization": f"Bearer {token}"} if token else {}), **(headers or {})}
        path = f"{self.prefix}/{address.removeprefix('./').partition('#')[0]}"
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            method, body = ("GET", None) if form is None else ("POST", urlencode(form))
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                yield response

    def get(self, address="", token="admin", status=200, **options):
        with self.open(address, token, **options) as response:
            assert response.status == status
            page = Html(response.read().decode())
            page.headers = response.headers
            return page

    @contextlib.contextmanager
    def watch(self, page, token="admin", **options):
        """The updates of a page, until the server ends them."""
        with self.open(page.values("data-live")[0], token, **options) as response:
            assert response.status == 200
            yield (Html(json.loads(line[6:])) for line in response if line.startswith(b"data: "))


@pytest.fixture
def serve_viewer():
    """`serve_viewer(db)` gives a `Site`, with `callers` by token, and `call(method, ...)`."""
    with start_blocking_portal() as portal, contextlib.ExitStack() as cleanup:

        def start(db):
            callers = {role: Caller(role, role) for role in ("admin", "auditor")}
            callers |= {name: Caller(name) for name in ("payments-dev", "web-dev")}

            async def authenticate(token):
                return callers.get(token)

            store = cleanup.enter_context(portal.wrap_async_context_manager(Store(db)))
            app = Router([Mount(PREFIX, create_app(store, authenticate))])
            server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
            listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
            site = Site(listener.getsockname()[1])
            site.callers = callers
            site.call = lambda method, *args: portal.call(getattr(store, method), *args)
            serving = portal.start_task_soon(server.serve, [listener])
            cleanup.callback(serving.result)
            cleanup.callback(setattr, server, "should_exit", True)
            cleanup.callback(callers.clear)  # which ends the live streams
            eventually(lambda: server.started)
            return site

        yield start


@pytest.fixture
def site(serve_viewer, db):
    return serve_viewer(db)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = require(shutil.which("chromium"), "chromium is not on PATH")
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=PATIENCE * 1000)
    with api.sync_playwright() as playwright:
        own_home = {"HOME": str(tmp_path_factory.mktemp("browser")), "PATH": "/usr/bin:/bin"}
        browser = playwright.chromium.launch(
            executable_path=chromium,
            args=QUIET_BROWSER,
            env=own_home,
            ignore_default_args=["--disable-back-forward-cache"],
        )
        yield browser
        browser.close()


@pytest.fixture
def new_page(browser):
    """Opens a page, logged in to `site` if given. A script error or a blocked load fails the test.

    `page.requests` has what it asked for.
    """
    from playwright.sync_api import Error

    def leave(context):
        """It is closed with the browser: on its own, that has no time limit, and can hang."""
        for page in context.pages:
            with contextlib.suppress(Error):
                page.goto("about:blank", timeout=5000)

    faults = []
    with contextlib.ExitStack() as cleanup:

        def new_page(site=None, token="admin", **options):
            context = browser.new_context(timezone_id="Asia/Tokyo", locale="en-GB", **options)
            cleanup.callback(leave, context)
            context.set_default_timeout(PATIENCE * 1000)
            page = context.new_page()
            page.requests = []
            page.on("request", lambda request: page.requests.append(request))
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
            if site:
                page.goto(login_link(site.url, token))
                page.wait_for_selector("[data-state=Live]", state="attached")  # its script has run
            return page

        yield new_page
    assert not faults
