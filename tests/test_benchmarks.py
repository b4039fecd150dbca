"""The benchmarks still run, and find their output right. No time is judged here."""

import subprocess
import sys

import pytest

from tests.support.databases import postgres_program
from tests.support.needs import ROOT, require, why_no_typescript_sdk


# Not those that install rivals, nor audit, neighbours and claude, which are slow at any scale.
# The first of each group also times the baseline, which the chart must show.
@pytest.mark.parametrize(
    ("names", "row"),
    [
        ("stream", "`turn.say`, in process, v1"),
        ("remote scale", "`turn.say`, WebSocket"),
        ("load pace adoption corrections", "1 sessions at 50 updates/s each, a WebSocket each"),
        ("fan-out round-trip sharing", "an idle host, PostgreSQL"),
        ("mix start-up disk memory", "memory: an idle host"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")
def test_a_small_run_fills_the_table_and_the_chart(tmp_path, names, row):
    postgres_program("initdb")
    require(not why_no_typescript_sdk(), why_no_typescript_sdk())
    chart = tmp_path / "chart.svg"
    options = ["--scale", "0.01", "--folder", tmp_path, "--chart", chart]
    command = [sys.executable, "-m", "benchmarks", *names.split(), *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"| {row} |" in done.stdout
    assert "the TypeScript SDK, storing nothing" in chart.read_text()
