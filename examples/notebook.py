"""A backend with a config option, a tool call and private state."""

from acp_host import Backend, Host, Turn


class Notebook(Backend):
    config_options = (
        {"configId": "numbered", "name": "Number notes", "type": "boolean", "currentValue": False},
    )

    async def reply(self, turn: Turn) -> None:
        notes = await turn.recall("notes") or []
        async with turn.tool_call("Add a note", kind="edit", raw_input=turn.text) as call:
            if await turn.approve("Keep this note?", tool_call=call):
                notes.append(turn.text)
                await turn.remember("notes", notes)
            else:
                await call.update("Not kept", status="failed")
        for number, note in enumerate(notes, 1):
            await turn.say(f"{number}. {note}\n" if turn.config["numbered"] else f"- {note}\n")


if __name__ == "__main__":
    Host(Notebook(), db="sessions.db").run_stdio()
