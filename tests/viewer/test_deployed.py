"""The viewer of `acp-host serve` in Chromium: over TLS, and behind nginx as the manual has it."""

import contextlib
import os
import re
import shutil
import socket
import subprocess

import pytest

from acp_host.viewer.login import login_link
from tests.support.needs import ROOT, require
from tests.support.servers import HttpWire, WebSocketWire
from tests.support.waiting import eventually

expect = pytest.importorskip("playwright.sync_api").expect

(LOCATION,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@pytest.fixture
def nginx(tmp_path, certificate):
    """`nginx(server, scheme)` gives the address of the server's pages behind a proxy."""
    program = require(shutil.which("nginx", path=f"{os.defpath}:/usr/sbin"), "nginx is missing")
    with contextlib.ExitStack() as cleanup:

        def start(server, scheme):
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = f"127.0.0.1:{free.getsockname()[1]}"
            (tmp_path / "nginx.conf").write_text(
                "daemon off; master_process off; pid nginx.pid; events {} http { access_log off; "
                + "".join(f"{name}_temp_path {name}; " for name in TEMPORARY)
                + f"server {{ listen {address} {'ssl' * (scheme == 'https')}; "
                "ssl_certificate cert.pem; ssl_certificate_key key.pem; "
                + LOCATION.replace("http://127.0.0.1:8765", server.base)
                + "} }"
            )
            command = [program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
            process = cleanup.enter_context(subprocess.Popen(command))
            cleanup.callback(process.kill)
            eventually((tmp_path / "nginx.pid").exists, "nginx")
            return f"{scheme}://{address}/agents/"

        yield start


@pytest.mark.parametrize("front", ["its own TLS", "nginx"])
def test_a_user_logs_in_watches_a_turn_and_logs_out(
    front, serve, sqlite_db, spawn, certificate, nginx, new_page
):
    server = serve(sqlite_db, *(certificate.options if front == "its own TLS" else ()))
    url = nginx(server, "https") if front == "nginx" else f"{server.base}/"
    client, page = spawn(sqlite_db), new_page(ignore_https_errors=True)
    session = client.new_session()
    client.prompt(session, "first")
    page.goto(login_link(url, server.token("eve", "auditor")))
    page.get_by_role("link", name="first").click()
    expect(page.get_by_role("status")).to_have_text("Live")
    client.prompt(session, "second")
    expect(page.get_by_text("heard: second")).to_be_visible()
    (cookie,) = page.context.cookies()
    assert cookie["secure"] and cookie["path"] == ("/agents" if front == "nginx" else "/")

    page.get_by_role("link", name="Usage").click()
    page.get_by_role("link", name="Total").click()
    expect(page.locator("a.name")).to_have_text(["first"])
    page.goto(f"{url}no/such/page")
    expect(page.locator(".banner")).to_have_css("display", "flex")
    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert all(request.url.startswith(url) for request in page.requests)


@pytest.mark.parametrize("wire", [WebSocketWire, HttpWire])
def test_a_client_works_through_the_proxy(wire, serve, sqlite_db, nginx, connect):
    server = serve(sqlite_db)
    client = connect(wire(nginx(server, "http") + "acp", server.token()), 2)
    assert client.prompt(client.new_session(), "Hi") == "heard: Hi"
