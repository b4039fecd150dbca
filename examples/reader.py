"""A backend that reads the file that a prompt names. Run `acp-host chat --backend reader:reply`."""

import asyncio

from acp_host.toolkit import Redactor, Turn, serve_file


async def reply(turn: Turn) -> None:
    secrets = Redactor()
    secrets.add_environment(turn.session.env)
    path = f"{turn.cwd}/{turn.text}"
    async with turn.tool_call(f"Read {turn.text}", kind="read"):
        found = await asyncio.to_thread(serve_file, "fs/read_text_file", {"path": path}, [turn.cwd])
    await turn.say(secrets.clean(found["content"]))
