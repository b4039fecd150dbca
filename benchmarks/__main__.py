"""Runs the measurements and prints a Markdown table. Wrong output stops it with an error."""

import argparse
import os
import platform
import sqlite3
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import (
    auditing,
    features,
    footprint,
    history,
    latency,
    neighbours,
    pace,
    remote,
    streaming,
)
from benchmarks.chart import bar_chart
from benchmarks.rig import Rig
from tests.support.needs import ROOT

MEASUREMENTS = {
    "stream": streaming.one_client,
    "mix": streaming.python_sdk,
    "model": streaming.model_hosts,
    "fan-out": streaming.many_clients,
    "pace": pace.many_sessions,
    "round-trip": latency.round_trip,
    "sharing": latency.another_process,
    "load": history.load,
    "scale": history.many_stored_sessions,
    "start-up": footprint.start_up,
    "disk": footprint.disk,
    "memory": footprint.memory_use,
    "store": history.store_alone,
    "remote": remote.transports,
    "neighbours": neighbours.pauses,
    "adoption": features.adoption,
    "corrections": features.corrections,
    "claude": features.claude,
    "audit": auditing.audit,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"any of: {', '.join(MEASUREMENTS)}")
    parser.add_argument("--node", default="node", help="the baseline's Node; use version 26")
    parser.add_argument("--scale", type=float, default=1, help="shrink the work, for a quick check")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    parser.add_argument(
        "--rivals", type=Path, default=ROOT / ".venv" / "rivals", help="where to install them"
    )
    parser.add_argument("--folder", help="where to put the databases; it must be on a real disk")
    options = parser.parse_args()
    if unknown := set(options.only) - set(MEASUREMENTS):
        parser.error(f"no such measurement: {', '.join(unknown)}")

    node = subprocess.check_output([options.node, "--version"], text=True).strip()
    versions = f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, Node {node}"
    print(f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, {versions}\n")
    print("| work | result |\n|---|---|")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, ExitStack() as cleanup:
        settings = {"node": options.node, "rivals": options.rivals, "scale": options.scale}
        rig = Rig(Path(folder).resolve(), cleanup, **settings)
        for name in options.only or MEASUREMENTS:
            MEASUREMENTS[name](rig)
    if rates := rig.baselines:
        rate = statistics.median(rates)
        result = f"{rate:,.0f}/s, from {min(rates):,.0f} to {max(rates):,.0f} during the run"
        rig.report("TS: the TypeScript SDK, storing nothing", result, rate=rate)
    if options.chart:
        options.chart.write_text(bar_chart(rig.rows))


main()
