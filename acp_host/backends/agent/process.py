"""An agent's process, as a pair of byte streams."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final

from acp_host.toolkit import Redactor, launch, locate, without_controls
from acp_host.wrapping import log_agent_output

_BUFFER_SIZE: Final = 256 * 1024
_READ_SIZE: Final = 16 * 1024  # what is parsed at once then stays in the processor's cache
_LONGEST_LINE: Final = 64 * 1024
_TAIL_LENGTH: Final = 2000
_EXIT_DEADLINE: Final = 4.0  # longer than the keeper takes


class Process:
    def __init__(
        self, child: asyncio.subprocess.Process, lifeline: int, redactor: Redactor
    ) -> None:
        assert child.stdin and child.stdout and child.stderr
        self._child = child
        self._stdin, self._stdout = child.stdin, child.stdout
        self._lifeline = lifeline
        self._redactor = redactor
        self._tail = ""
        self._listening = asyncio.create_task(self._follow(child.stderr))

    @classmethod
    async def start(
        cls, command: Sequence[str], env: Mapping[str, str], redactor: Redactor
    ) -> Process:
        """Raises OSError if it cannot be started."""
        redactor.add_environment(env)
        redactor.add_arguments(command)
        executable = locate(command[0], env)
        if executable is None:
            where = "at that path" if os.path.dirname(command[0]) else "on the client's PATH"
            raise FileNotFoundError(f"there is no such program {where}")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        child, lifeline = await launch(executable, command, env, limit=_BUFFER_SIZE, **pipes)
        return cls(child, lifeline, redactor)

    async def read(self) -> bytes:
        return await self._stdout.read(_READ_SIZE)

    def write(self, frame: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(frame)

    async def close(self) -> tuple[int | None, str]:
        self._stdin.close()
        os.close(self._lifeline)
        try:
            async with asyncio.timeout(_EXIT_DEADLINE):
                while await self.read():
                    pass
                await self._child.wait()
                await self._listening
        except TimeoutError:
            with suppress(ProcessLookupError):
                self._child.kill()
        finally:
            self._listening.cancel()
        return self._child.returncode, self._tail.strip()

    async def _follow(self, stderr: asyncio.StreamReader) -> None:
        unfinished = b""
        while data := await stderr.read(_LONGEST_LINE):
            # Whole lines only, so that no secret is cut in two before it is looked for.
            lines, _, unfinished = (unfinished[-_LONGEST_LINE:] + data).rpartition(b"\n")
            self._keep(lines)
            await asyncio.sleep(0)
        self._keep(unfinished)

    def _keep(self, lines: bytes) -> None:
        if lines:
            text = self._redactor.clean(without_controls(lines.decode(errors="replace")))
            self._tail = f"{self._tail}\n{text}"[-_TAIL_LENGTH:]
            log_agent_output(text)
