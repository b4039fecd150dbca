"""The soak, briefly, and its judgement of what is flat."""

import os
import re
import subprocess
import sys

import pytest

from tests.proof import soak_gauges as gauges
from tests.support.needs import ROOT, require


@pytest.fixture(autouse=True)
def linux():
    require(sys.platform == "linux", "the soak reads Linux's /proc")


def test_a_short_soak_is_flat():
    command = [sys.executable, "-m", "tests.proof.soak", "--minutes", "0.1", "--seed", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(name in done.stdout for name in gauges.ALLOWANCES)
    assert re.search(r"wrapping +child processes +[1-9]", done.stdout)


@pytest.mark.parametrize("figure", gauges.ALLOWANCES)
def test_steady_growth_fails_but_warming_up_and_a_spike_do_not(figure):
    def is_flat(series):
        ((*_, verdict),) = gauges.compare([{("host", figure): value} for value in series])
        return verdict

    step = gauges.ALLOWANCES[figure] + 1
    assert not is_flat([step * number / 8 for number in range(20)])
    assert is_flat([0] * 5 + [9 * step] * 14 + [99 * step])


def test_a_child_that_was_not_waited_for_is_counted():
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert child.pid in gauges.descendants(os.getpid())
    assert child.pid not in gauges.descendants(os.getpid())
