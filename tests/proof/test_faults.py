"""The fault runner, briefly: on the product, and on a copy that breaks its promise."""

import shutil
import subprocess
import sys

import pytest

from tests.proof.faults import FAULTS
from tests.support.databases import postgres_program
from tests.support.needs import ROOT


def run(kills, *options, cwd=ROOT):
    command = [sys.executable, "-m", "tests.proof.faults", "--kills", str(kills), "--seed", "1"]
    done = subprocess.run([*command, *options], cwd=cwd, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    lines = (line.replace(",", "").split(": ") for line in done.stdout.splitlines())
    return done.returncode, {name: int(value) for name, value in lines if value.isdigit()}


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_kills_at_random_moments_cost_nothing(database):
    if database == "postgres":
        postgres_program("initdb")
    status, counts = run(6, "--database", database, "--workers", "1")
    assert {name: counts[name] for name in FAULTS} == dict.fromkeys(FAULTS, 0)
    assert (status, counts["kills"], counts["databases verified"]) == (0, 6, 1)
    assert counts["updates delivered"] > 1000 and counts["tools run"] and counts["turns cut short"]


def test_it_notices_a_host_that_sends_before_it_commits(tmp_path):
    for name in ("acp_host", "migrations", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("node_modules"))
    (tmp_path / "tests/node/node_modules").symlink_to(ROOT / "tests/node/node_modules")
    writer = tmp_path / "acp_host/store/writer.py"
    commit = "        failures = await "
    early = (
        "        for batch, journal in batches.items():\n"
        "            batch.entries and journal.tip.key and journal.on_commit(batch.entries)\n"
        "        await asyncio.sleep(0.05)\n"
    )
    assert writer.read_text().count(commit) == 1
    writer.write_text(writer.read_text().replace(commit, early + commit))
    status, counts = run(6, "--workers", "1", cwd=tmp_path)
    assert status == 1 and counts["delivered updates lost"]
