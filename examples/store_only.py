"""Only the log, for an agent that speaks the protocol itself."""

import asyncio

from acp_host import Store


def chunk(kind: str, text: str) -> dict[str, object]:
    return {"sessionUpdate": kind, "content": {"type": "text", "text": text}}


async def main() -> None:
    async with Store("sessions.db") as store:
        session_id = await store.create(".")
        seq = await store.append(session_id, chunk("user_message_chunk", "Hello?"))
        for word in ("Hello ", "there."):
            update = chunk("agent_message_chunk", word)
            seq = await store.append(session_id, update, expected_seq=seq)
            # It is on disk now, so it is safe to send.
        await store.append(session_id, {"sessionUpdate": "state_update", "state": "idle"})
        for message in await store.transcript(session_id):
            print(message.type, message.text)


asyncio.run(main())
