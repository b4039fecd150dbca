"""Things that a machine may lack."""

import fcntl
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
NODE_DIR = ROOT / "tests" / "node"
SDK_DIR = NODE_DIR / "node_modules" / "@agentclientprotocol" / "sdk"
IN_CI = bool(os.environ.get("CI"))

# Installers need the user's registry settings, which the tests' throw-away HOME hides.
_USER_ENVIRONMENT = dict(os.environ)


def require(present, reason):
    """Return `present` if it is true. Otherwise skip the test, or in CI fail it."""
    if not present:
        (pytest.fail if IN_CI else pytest.skip)(reason)
    return present


def installed(folder, *command):
    """A folder that a command fills on first use, and that parallel test processes share."""
    require(shutil.which(command[0]), f"{command[0]} is not installed")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.installed").open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        if not (folder.exists() and record.seek(0, os.SEEK_END)):
            shutil.rmtree(folder, ignore_errors=True)
            done = subprocess.run(command, env=_USER_ENVIRONMENT, capture_output=True, text=True)
            require(not done.returncode, f"{folder.name} was not installed: {done.stderr[-500:]}")
            record.write("done\n")
    return folder


def why_no_typescript_sdk():
    return why_not_installed(NODE_DIR)


@functools.cache
def why_not_installed(folder):
    """Install a folder's npm packages on first use. None if they are ready, else the reason."""
    if not (shutil.which("node") and shutil.which("npm")):
        return "Node and npm are not installed"
    with (folder / "package.json").open() as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX)  # Parallel test processes share the folder.
        record = folder / "node_modules" / ".installed"
        wanted = manifest.read()
        if record.exists() and record.read_text() == wanted:
            return None
        npm = subprocess.run(
            ["npm", "install", "--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"],
            cwd=folder,
            env=_USER_ENVIRONMENT,
            capture_output=True,
            text=True,
        )
        if npm.returncode:
            return f"npm install failed in {folder.relative_to(ROOT)}: {npm.stderr[-500:]}"
        record.write_text(wanted)
    return None
