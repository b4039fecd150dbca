"""A backend with no model, for trying out the host and its clients."""

import re
from typing import Final

import anyio

from acp_host.toolkit import Backend, Turn

_INTRODUCTION: Final = (
    "I am acp-host's echo backend. I have no model: I repeat what you say. "
    "Try /think, /tool, /ask or /slow."
)
_COMMANDS: Final = {
    "think": "Show a thought, then repeat the text",
    "tool": "Count the words in a tool call",
    "ask": "Ask for permission to shout the text",
    "slow": "Count to a number, ten to a second: time to steer, cancel, or restart the editor",
}


class Echo(Backend):
    commands = tuple(
        {"name": name, "description": description, "input": {"hint": "text"}}
        for name, description in _COMMANDS.items()
    )

    @property
    def name(self) -> str:
        return "echo"

    async def reply(self, turn: Turn) -> None:
        command, _, text = turn.text.strip().partition(" ")
        match command:
            case "/think":
                await turn.think("There is nothing to work out, so I will repeat it.")
            case "/tool":
                async with turn.tool_call("Count the words", raw_input={"text": text}) as call:
                    count = len(text.split())
                    await call.update(f"{count} words", raw_output={"words": count})
            case "/ask":
                allowed = await turn.approve("Shout it back?")
                text = (text.upper() or "HELLO") if allowed else "Then I will keep quiet."
            case "/slow":
                for number in range(1, int(text) + 1 if text.isdecimal() else 101):
                    for steer in await turn.steers():
                        await turn.say(f"You said: {steer.text}\n\n")
                    await turn.say(f"{number} ")
                    await anyio.sleep(0.1)
                return
            case _:
                text = turn.text
                if turn.number == 1:
                    await turn.say(f"{_INTRODUCTION}\n\n")
        # Word by word, as a model would; a long text goes in longer pieces.
        words = max(1, len(text) // 1000)
        for piece in re.finditer(rf"(?:\S+\s*|\s+){{1,{words}}}", text or "(no text)"):
            await turn.say(piece[0])
