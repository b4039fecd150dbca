"""Fuzz one target with atheris: `python -m tests.proof.fuzz TARGET --seconds N`.

It needs the `fuzz` extra. A finding is saved as crash-HASH; give that file to run it again.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

PARSERS = ("framing", "requests", "dialects", "differences", "cursors", "feed", "policies")
NAMES = (*PARSERS, "updates", "imports")
INPUT_BYTES = 400


def seeded_inputs(count, seed=0):
    rng = random.Random(seed)
    return [rng.randbytes(rng.randrange(INPUT_BYTES)) for _ in range(count)]


def fuzz(options):
    import atheris

    with atheris.instrument_imports(include=["acp_host"]):
        from tests.proof.fuzz_targets import Targets

    corpus = options.scratch / "corpus"
    corpus.mkdir()
    for number, data in enumerate(seeded_inputs(50, seed=None)):
        (corpus / str(number)).write_bytes(data)
    flags = [f"-max_total_time={options.seconds}", f"-max_len={INPUT_BYTES}", "-len_control=0"]
    with Targets(options.scratch / "log.db", options.scratch / "copy.db") as targets:
        arguments = [sys.argv[0], *flags, str(options.finding or corpus)]
        atheris.Setup(arguments, getattr(targets, options.target))
        atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=NAMES)
    parser.add_argument("finding", nargs="?")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scratch:
        return fuzz(options)
    # atheris ends its process without unwinding, so the cleaning up is left to a parent.
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--scratch", scratch]
        return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
