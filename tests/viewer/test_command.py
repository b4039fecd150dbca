"""`acp-host view`."""

import contextlib
import os
import signal
import socket
import subprocess
from urllib.parse import urlsplit

from tests.support.processes import ACP_HOST
from tests.support.waiting import PATIENCE, eventually
from tests.viewer.conftest import Site
from tests.viewer.samples import realistic


@contextlib.contextmanager
def viewing(db, opened, *options):
    """The "browser" writes its link to the file `opened`."""
    browser = opened.with_name("browser")
    browser.write_text(f'#!/bin/sh\necho "$1" > "{opened}.new" && mv "{opened}.new" "{opened}"\n')
    browser.chmod(0o700)
    with subprocess.Popen(
        [*ACP_HOST, "view", "--db", db, *options],
        env={**os.environ, "BROWSER": str(browser)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            link = urlsplit(process.stdout.readline().strip())
            assert link.hostname == "127.0.0.1"
            yield process, Site(link.port, link.path[:-1]), link.fragment.removeprefix("token=")
        finally:
            process.kill()


def test_it_serves_the_printed_link_until_interrupted(db, tmp_path):
    realistic("s").save(db)
    with viewing(db, tmp_path / "opened", "--no-browser") as (process, site, token):
        site.get("", "wrong é", 401)
        site.get("", token, 403, headers={"Host": "rebound.example"})
        with site.watch(site.get("session?id=s", token), token) as updates:
            process.send_signal(signal.SIGINT)
            assert list(updates) == []
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read() == "This link opens every session. Press Ctrl-C to stop.\n"
    assert not (tmp_path / "opened").exists()


def test_the_browser_is_given_a_link_that_works_once(sqlite_db, tmp_path):
    realistic().save(sqlite_db)
    with viewing(sqlite_db, opened := tmp_path / "opened") as (_, site, token):
        eventually(opened.exists)
        address, _, invitation = opened.read_text().strip().partition("#token=")
        assert address == site.url and invitation != token
        site.get("login", None, 303, form={"token": invitation})
        site.get("login", None, 401, form={"token": invitation})


def test_it_never_creates_a_database(cli, tmp_path, home):
    done = cli("view", "--no-browser", "--db", tmp_path / "typo.db", status=1)
    assert "typo.db" in done.stderr and not done.stdout
    cli("view", "--no-browser", status=1)
    assert not [*tmp_path.iterdir(), *home.rglob("*.db")]


def test_a_port_in_use_is_named(cli, sqlite_db):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = cli("view", "--db", sqlite_db, "--port", port, status=1)
    assert f"Cannot listen on port {port}" in done.stderr
