"""What the soak measures, from Linux's /proc, and when a series counts as flat."""

import contextlib
import json
import os
import signal
from pathlib import Path
from statistics import median

from tests.proof.soak_backends import report_path
from tests.support.processes import process_ids
from tests.support.waiting import eventually

MIB = 1024 * 1024
# How far a late figure may be above an early one. Pools of threads and connections fill slowly,
# and so does each SQLite connection's page cache.
ALLOWANCES = {
    "memory, MiB": 12,
    "Python objects": 1500,
    "descriptors": 8,
    "threads": 4,
    "asyncio tasks": 1,
    "child processes": 0,
    "WAL, MiB": 4,
}


def _stat(pid):
    """The fields of /proc/PID/stat that follow the name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu_seconds(pid):
    """Its own, and those of the children that it has waited for."""
    return sum(map(int, _stat(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def descendants(pid):
    """Zombies count too."""
    parents = {}
    for other in process_ids():
        with contextlib.suppress(OSError):
            parents[other] = int(_stat(other)[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family[1:]


def measure(pid):
    """A host's figures, and how many objects of each type it has."""
    path = report_path(pid)
    os.kill(pid, signal.SIGUSR1)
    eventually(path.exists, "a host's report")
    report = json.loads(path.read_text())
    path.unlink()
    figures = {
        "memory, MiB": int(_stat(pid)[21]) * os.sysconf("SC_PAGE_SIZE") / MIB,
        "Python objects": sum(report["types"].values()),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": len(os.listdir(f"/proc/{pid}/task")),
        "asyncio tasks": report["tasks"],
        "child processes": len(descendants(pid)),
    }
    return figures, report["types"]


def compare(samples):
    """Rows of place, figure, early, late and whether that is flat.

    The first quarter is for warming up. Early is the median of the second, and late of the last.
    """
    quarter = max(1, len(samples) // 4)
    for place, figure in samples[0]:
        series = [sample[place, figure] for sample in samples]
        early, late = median(series[quarter : 2 * quarter]), median(series[-quarter:])
        yield place, figure, early, late, late - early <= ALLOWANCES[figure]
