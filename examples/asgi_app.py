"""An agent mounted in your own web app, with your own users.

    API_KEYS=ada:secret python examples/asgi_app.py 8000

Clients connect to ws://127.0.0.1:8000/agent/acp, and the viewer is at /agent/.
"""

import os
import secrets
import sys

import uvicorn
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from acp_host import App, Caller, Host, Turn

KEYS = dict(entry.split(":", 1) for entry in os.environ["API_KEYS"].split(","))


async def reply(turn: Turn) -> None:
    await turn.say(f"{turn.actor} said: {turn.text}")


async def authenticate(token: str) -> Caller | None:
    for name, key in KEYS.items():
        if secrets.compare_digest(key.encode(), token.encode()):
            return Caller(name)
    return None


agent = App(Host(reply, db="sessions.db"), authenticate=authenticate)

app = Starlette(
    routes=[Route("/", PlainTextResponse("Your own pages")), Mount("/agent", agent)],
    lifespan=agent.lifespan,  # starts and stops the host
)


class Server(uvicorn.Server):
    async def shutdown(self, sockets=None):
        await agent.host.stop()  # uvicorn would wait for the open streams, which this ends
        await super().shutdown(sockets)


if __name__ == "__main__":
    Server(uvicorn.Config(app, port=int(sys.argv[1]), ws_per_message_deflate=False)).run()
