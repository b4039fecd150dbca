"""The fault runner, briefly: on the product, and on a host that breaks its promise."""

import subprocess
import sys

import pytest

from tests.proof.faults import AIMS, FAULTS
from tests.support.databases import postgres_program
from tests.support.needs import ROOT


def run(kills, *options):
    command = [sys.executable, "-m", "tests.proof.faults", "--kills", str(kills), "--seed", "1"]
    done = subprocess.run([*command, *options], cwd=ROOT, capture_output=True, text=True)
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
    assert counts["rewinds"]


@pytest.mark.parametrize("during", AIMS)
def test_aimed_kills_cost_nothing(during):
    status, counts = run(1, "--workers", "1", "--during", during)
    assert status == 0 and counts["kills"]


def test_it_notices_a_host_that_sends_before_it_commits():
    status, counts = run(6, "--workers", "1", "--hasty")
    assert status == 1 and counts["delivered updates lost"]
