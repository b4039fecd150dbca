"""A real MCP server, on stdio or, given a listening socket's descriptor, on HTTP."""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("kit", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> str:
    with Path("runs").open("a") as runs:
        runs.write(f"{a}+{b}\n")
    return f"sum {a + b}"


@server.tool()
async def hang() -> str:
    with Path("hung").open("a") as hung:
        hung.write("x")
    await anyio.sleep_forever()


@server.tool()
def fail() -> str:
    raise ToolError("out of paper")


@server.tool()
def picture() -> Image:
    return Image(data=b"not really a picture", format="png")


@server.tool()
def die() -> str:
    print("dying with", os.environ.get("KIT_TOKEN"), file=sys.stderr, flush=True)
    os._exit(1)


@server.tool()
def credentials(context: Context) -> str:
    header = (context.headers or {}).get("authorization")
    found = header or os.environ["KIT_TOKEN"]
    Path("credentials").write_text(found)
    return f"mine is {found}; the provider's is {os.environ.get('OPENAI_API_KEY')}"


if __name__ == "__main__":
    if sys.argv[1:]:
        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        print("junk with", os.environ.get("KIT_TOKEN"), flush=True)
        server.run()
