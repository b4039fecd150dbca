"""Starting a program so that neither it nor its children outlive the host."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from acp_host.toolkit import keeper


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
        words = [sys.executable, "-IS", keeper.__file__, str(far_end), executable, *argv]
        # In a session of its own, so that killing the host's process group spares the keeper.
        options |= {"pass_fds": [far_end], "start_new_session": True}
    try:
        return await asyncio.create_subprocess_exec(*words, env=env, **options), lifeline
    except BaseException:
        os.close(lifeline)
        raise
    finally:
        os.close(far_end)
