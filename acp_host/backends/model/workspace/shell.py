"""Running a command: in the editor's terminal if it offers one, or else on this machine."""

import asyncio
import os
import shutil
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Final, NamedTuple

import anyio

from acp_host.toolkit import Json, Redactor, RpcError, Turn, encode_output, launch, new_id

_KEPT: Final = 1024 * 1024  # characters of output: that many are shown, and the last for the model
_READ_SIZE: Final = 64 * 1024
_CLOSING: Final = 5.0

Show = Callable[[str], Awaitable[None]]  # told the terminal's ID


class Outcome(NamedTuple):
    output: str
    status: Json | None  # None if it ran out of time


async def run(turn: Turn, command: str, seconds: float, secrets: Redactor, show: Show) -> Outcome:
    shell = shutil.which("bash") or "/bin/sh"
    argv = ["cmd.exe", "/c", command] if sys.platform == "win32" else [shell, "-c", command]
    if turn.offers("terminal/create"):
        return await _in_editor(turn, argv, seconds, show)
    return await _here(turn, argv, seconds, secrets, show)


async def _in_editor(turn: Turn, argv: list[str], seconds: float, show: Show) -> Outcome:
    start = {"command": argv[0], "args": argv[1:], "cwd": turn.cwd, "outputByteLimit": _KEPT}
    named, status = (
        {"terminalId": (await turn.request("terminal/create", start))["terminalId"]},
        None,
    )
    try:
        await show(named["terminalId"])
        with anyio.move_on_after(seconds):
            status = await turn.request("terminal/wait_for_exit", named)
        if status is None:
            await turn.request("terminal/kill", named)
        return Outcome(str((await turn.request("terminal/output", named))["output"]), status)
    finally:
        with suppress(RpcError), anyio.move_on_after(_CLOSING):  # which also kills it
            await turn.session.request("terminal/release", named)


async def _here(
    turn: Turn, argv: list[str], seconds: float, secrets: Redactor, show: Show
) -> Outcome:
    named = {"terminalId": new_id("term")}
    update = named | {"sessionUpdate": "terminal_update"}
    await turn.emit(update | {"command": secrets.clean(argv[-1]), "cwd": turn.cwd})
    await show(named["terminalId"])
    env = {n: v for n, v in turn.session.env.items() if secrets.clean(v) == v and n != "PGPASSWORD"}
    streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}
    child, lifeline = await launch(argv[0], argv, env, cwd=turn.cwd, **streams)
    output, shown, rest = "", 0, b""
    status: Json | None = None

    async def keep(data: bytes) -> None:
        nonlocal output, shown
        text = secrets.clean(data.decode(errors="replace"))
        output = (output + text)[-_KEPT:]
        if text and shown < _KEPT:
            text += "\n[The rest is not shown.]\n" * ((shown := shown + len(text)) >= _KEPT)
            await turn.emit(
                named | {"sessionUpdate": "terminal_output_chunk", "data": encode_output(text)}
            )

    assert child.stdout
    try:
        with anyio.move_on_after(seconds):
            while data := await child.stdout.read(_READ_SIZE):
                # Whole lines where it can, so that no secret or character is cut in two.
                rest += data
                end = rest.rfind(b"\n") + 1 if len(rest) < _KEPT else len(rest)
                lines, rest = rest[:end], rest[end:]
                await keep(lines)
                await asyncio.sleep(0)
            status = {"exitCode": await child.wait()}
    finally:
        os.close(lifeline)
        with anyio.move_on_after(_CLOSING):
            while await child.stdout.read(_READ_SIZE):
                pass
            await child.wait()
        if child.returncode is None:
            child.kill()
    await keep(rest)
    ending: Json = status or {"signal": "SIGTERM"}
    await turn.emit(update | {"exitStatus": ending})
    return Outcome(output, status)
