"""A whole agent. Give `python shout.py` to an editor as the agent's command."""

from acp_host import Host, Turn


async def reply(turn: Turn) -> None:
    if await turn.approve("Shout it back?"):
        await turn.say(turn.text.upper())
    await turn.emit({"sessionUpdate": "usage_update", "used": 12, "size": 8000})


if __name__ == "__main__":
    Host(reply, db="sessions.db").run_stdio()
