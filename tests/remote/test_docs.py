"""The examples in docs/serving.md."""

import re
import shlex
import subprocess

from starlette.testclient import TestClient

from tests.remote.test_relay import INITIALIZE, lines
from tests.support.needs import ROOT
from tests.support.processes import ACP_HOST
from tests.support.waiting import PATIENCE

PAGE = (ROOT / "docs" / "serving.md").read_text()


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_commands(tmp_path):
    starting, connecting, managing = examples("sh")
    # A free port stands in for 8765, and the server runs beside the later commands.
    script = f"""
        set -e
        mkfifo printed
        {starting.strip().replace(":8765", ":0")} > printed &
        trap 'kill $!; wait' EXIT
        url=$(sed -n '/^Listening on /{{s///p;q;}}' printed)
        {connecting.replace("http://127.0.0.1:8765/acp", "$url")}
        {managing}
    """.replace("acp-host", shlex.join(ACP_HOST))
    done = subprocess.run(
        ["sh", "-c", script],
        input=lines(INITIALIZE),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r'"agentInfo".*acph_.* ada\n.* eve\nRevoked \w+ \(eve\)', done.stdout, re.S)


def test_the_mounted_app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [code], names = examples("python"), {}
    exec(code, names)
    with TestClient(names["app"], "http://localhost") as client:
        assert client.get("/agent/health").json() == {"status": "ok"}
