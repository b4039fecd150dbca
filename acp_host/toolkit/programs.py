"""Starting a program so that neither it nor its children outlive the host."""

import asyncio
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

_KEEPER: Final = str(Path(__file__).with_name("keeper.py"))


def locate(program: str, env: Mapping[str, str]) -> str | None:
    """Where the editor would find a program."""
    return shutil.which(program, path=env.get("PATH", os.defpath))


def supervised(executable: str, argv: Sequence[str], lifeline: int) -> list[str]:
    """A command line that runs the program until the other end of that descriptor is closed."""
    return [sys.executable, "-IS", _KEEPER, str(lifeline), executable, *argv]


async def launch(
    executable: str, argv: Sequence[str], env: Mapping[str, str], **options: Any
) -> tuple[asyncio.subprocess.Process, int]:
    """Returns the process and its lifeline: close that descriptor to end them all."""
    # The host's own settings, such as a database's password, are none of its business.
    env = {name: value for name, value in env.items() if not name.startswith("ACP_HOST_")}
    far_end, lifeline = os.pipe()
    if sys.platform == "win32":
        words = [executable, *argv[1:]]
    else:
        words = supervised(executable, argv, far_end)
        # In a session of its own, so that killing the host's process group spares the keeper.
        options |= {"pass_fds": [far_end], "start_new_session": True}
    try:
        return await asyncio.create_subprocess_exec(*words, env=env, **options), lifeline
    except BaseException:
        os.close(lifeline)
        raise
    finally:
        os.close(far_end)
