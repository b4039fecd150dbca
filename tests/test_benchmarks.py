"""The benchmarks still run, and find their output right. No time is judged here."""

import subprocess
import sys

import pytest

from tests.support.databases import postgres_program
from tests.support.needs import ROOT, require, why_no_typescript_sdk

# Not those that install rivals, nor the audit, which takes a minute at any scale.
QUICK = "stream mix fan-out pace round-trip sharing load scale start-up disk memory remote"


@pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")
def test_a_small_run_fills_the_table_and_the_chart(tmp_path):
    postgres_program("initdb")
    require(not why_no_typescript_sdk(), why_no_typescript_sdk())
    chart = tmp_path / "chart.svg"
    options = ["--scale", "0.01", "--folder", tmp_path, "--chart", chart]
    command = [sys.executable, "-m", "benchmarks", *QUICK.split(), *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| `turn.say`, in process, v1 |" in done.stdout
    assert "the TypeScript SDK, storing nothing" in chart.read_text()
