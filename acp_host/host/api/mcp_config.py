"""Reading MCP servers from a file in the `mcpServers` format that editors and agents share."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from acp_host.codec import Json

_VARIABLE: Final = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?}")


class McpConfigError(ValueError):
    """A file of MCP servers cannot be used. The message has none of its values."""


class _Server(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)
    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    url: Annotated[str, Field(validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))] = ""
    headers: dict[str, str] = {}
    disabled: bool = False
    cwd: str | None = None


def read_servers(location: str | os.PathLike[str]) -> list[Json]:
    """In the protocol's v2 shape."""
    path = Path(location).expanduser()
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise McpConfigError(f"Cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise McpConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    except UnicodeDecodeError:
        raise McpConfigError(f"{path} is not UTF-8 text") from None
    match document:
        case {"mcpServers": dict(named)} | {"servers": dict(named)}:
            found = (_server(path, name, given) for name, given in named.items())
            return [server for server in found if server]
    raise McpConfigError(f'{path} needs an object "mcpServers", with a member for each server')


def _server(path: Path, name: str, given: Any) -> Json | None:
    def refusal(why: str) -> McpConfigError:
        return McpConfigError(f"{path}, server {name!r}: {why}")

    def variable(found: re.Match[str]) -> str:
        if (value := os.environ.get(found[1]) or found[2]) is None:
            raise refusal(f"the variable {found[1]} is not set")
        return value

    def expanded(text: str) -> str:
        return _VARIABLE.sub(variable, text)

    def pairs(settings: dict[str, str]) -> list[Json]:
        return [{"name": key, "value": expanded(value)} for key, value in settings.items()]

    try:
        server = _Server.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise refusal(": ".join([*map(str, first["loc"]), first["msg"]])) from None
    if server.disabled:
        return None
    if bool(server.command) == bool(server.url):
        raise refusal("give either a command or a url")
    if server.cwd:
        raise refusal("cwd is not supported, as a server starts in its session's directory")
    if server.url:
        kind, url = "sse" if server.type == "sse" else "http", expanded(server.url)
        return {"type": kind, "name": name, "url": url, "headers": pairs(server.headers)}
    program = os.path.expanduser(expanded(server.command))
    # Found now, or a session's own directory could supply it.
    command = shutil.which(
        path.parent.absolute() / program if os.path.dirname(program) else program
    )
    if command is None:
        raise refusal(f"there is no program {server.command}")
    launch = {"command": os.path.abspath(command), "args": [*map(expanded, server.args)]}
    return {"type": "stdio", "name": name, **launch, "env": pairs(server.env)}
