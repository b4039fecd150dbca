"""What clients may send. Models validate; content itself is stored and passed on as raw JSON."""

import os.path
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo
from pydantic.alias_generators import to_camel

from acp_host.codec import Json
from acp_host.protocol.errors import INVALID_PARAMS, RpcError

STEER = "_session/steering"
ADAPTERS_REWIND = "_session/rewind"
QUEUE = "_acp_host/queue"
WITHDRAW = "_acp_host/withdraw"
PROMPTS = "_acp_host/prompts"
DROPPED_META = "acp_host/dropped"  # in the result of a rewind

MAX_PATH_BYTES = 2048
MAX_DIRECTORIES = 4096
MAX_DIRECTORIES_BYTES = 256 * 1024
MAX_TITLE_LENGTH = 1000
MAX_KEY_LENGTH = 255

_BLOCK_FIELDS = {
    "text": ("text",),
    "image": ("data", "mimeType"),
    "audio": ("data", "mimeType"),
    "resource_link": ("name", "uri"),
    "resource": (),
}
_SERVER_FIELDS = {"stdio": "command", "http": "url", "sse": "url"}


def _strictly(check: Callable[[Any], object]) -> AfterValidator:
    """A check that is left to the agent where one is wrapped. The context says whether it is."""

    def validate(value: Any, info: ValidationInfo) -> Any:
        if not info.context:
            check(value)
        return value

    return AfterValidator(validate)


def _storable(path: str) -> str:
    if len(path.encode()) > MAX_PATH_BYTES or "\0" in path:
        raise ValueError(f"a path must be at most {MAX_PATH_BYTES} bytes long, with no NUL")
    return path


def _few(paths: list[str]) -> list[str]:
    """They are part of the session's state, and of its row in every list."""
    if len(paths) > MAX_DIRECTORIES or len("".join(paths).encode()) > MAX_DIRECTORIES_BYTES:
        raise ValueError(
            f"at most {MAX_DIRECTORIES} directories, of {MAX_DIRECTORIES_BYTES} bytes in all"
        )
    return paths


def _absolute(path: str) -> None:
    if not os.path.isabs(path):
        raise ValueError(f"{path!r} is not an absolute path")


def _filled(items: list[Any]) -> None:
    if not items:
        raise ValueError("the list needs at least one item")


def _require_strings(holder: Json, what: str, *names: str) -> None:
    for name in names:
        if not isinstance(holder.get(name), str):
            raise ValueError(f"{what} needs a string {name!r}")


def _block(block: Json) -> None:
    block_type = block.get("type")
    if not isinstance(block_type, str) or block_type not in _BLOCK_FIELDS:
        raise ValueError(f"unsupported content type {str(block_type)[:100]!r}")
    _require_strings(block, f"{block_type} content", *_BLOCK_FIELDS[block_type])
    if block_type == "resource":
        resource = block.get("resource")
        if not isinstance(resource, dict):
            raise ValueError("resource content needs an object 'resource'")
        _require_strings(resource, "a resource", "uri", "blob" if "blob" in resource else "text")


def _all_text(blocks: list[Json]) -> None:
    if any(block["type"] != "text" for block in blocks):
        raise ValueError("a system prompt must be text")


def _server(server: Any) -> None:
    if not isinstance(server, dict):
        raise ValueError("an MCP server must be an object")
    transport = server.get("type", "stdio")
    if not isinstance(transport, str) or transport not in _SERVER_FIELDS:
        raise ValueError(f"unsupported MCP transport {str(transport)[:100]!r}")
    _require_strings(server, "an MCP server", "name", _SERVER_FIELDS[transport])
    for name in ("env", "headers"):
        pairs = server.get(name) or []
        if not isinstance(pairs, list) or not all(isinstance(pair, dict) for pair in pairs):
            raise ValueError(f"an MCP server's {name} must be a list of names and values")
        for pair in pairs:
            _require_strings(pair, f"each entry of {name}", "name", "value")


Path = Annotated[str, AfterValidator(_storable), _strictly(_absolute)]
Blocks = list[Annotated[Json, _strictly(_block)]]


class Params(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, strict=True, defer_build=True, extra="allow"
    )

    meta: Annotated[Json | None, Field(alias="_meta")] = None

    @property
    def extra(self) -> Json:
        """`_meta`, and the fields that the host has no use for."""
        return (self.model_extra or {}) | ({} if self.meta is None else {"_meta": self.meta})

    @classmethod
    def read(cls, params: Any, lenient: bool = False) -> Self:
        try:
            return cls.model_validate({} if params is None else params, context=lenient)
        except ValidationError as error:
            # Never quote the input: it may hold an MCP server's secrets.
            first = error.errors(include_input=False)[0]
            where = ".".join(map(str, first["loc"])) or "params"
            why = first["msg"].removeprefix("Value error, ")
            raise RpcError(INVALID_PARAMS, f"Invalid {where}: {why}") from None


class InitializeV1(Params):
    client_capabilities: Json | None = None
    client_info: Json | None = None


class Implementation(Params):
    name: str
    version: str


class InitializeV2(Params):
    info: Implementation
    capabilities: Json | None = None


def introduction(params: Json, version: int) -> tuple[Json, Json]:
    """The client's info and capabilities, from an `initialize` that agreed on this version."""
    try:
        if version == 1:
            v1 = InitializeV1.read(params)
            return v1.client_info or {}, v1.client_capabilities or {}
        v2 = InitializeV2.read(params)
        return params["info"], v2.capabilities or {}
    except RpcError:
        if params["protocolVersion"] == version:
            raise
        return {}, {}  # a later version's shapes are not ours to judge


class Login(Params):
    method_id: str


class SessionParams(Params):
    session_id: str


class ConfigValue(Params):
    config_id: str
    value: str | bool
    type: Literal["id", "boolean"] | None = None


class SystemPrompt(Params):
    mode: Literal["append", "override"]
    content: Annotated[Blocks, _strictly(_all_text)]


class NewSession(Params):
    cwd: Path
    additional_directories: Annotated[list[Path], AfterValidator(_few)] | None = None
    mcp_servers: list[Annotated[Any, _strictly(_server)]] | None = None
    system_prompt: SystemPrompt | None = None
    config_options: list[ConfigValue] | None = None


class ResumeSession(NewSession):
    session_id: str
    replay_from: Json | None = None


class ForkSession(NewSession):
    session_id: str
    cursor_id: str | None = None


class ListSessions(Params):
    cwd: Path | None = None
    cursor: str | None = None
    archived: Literal["exclude", "include", "only"] | None = None


class Prompt(SessionParams):
    prompt: Annotated[Blocks, _strictly(_filled)]
    idempotency_key: Annotated[str, Field(min_length=1, max_length=MAX_KEY_LENGTH)] | None = None


class PromptV2(Prompt):
    delivery: Literal["steer", "queue"] | None = None


class Withdraw(SessionParams):
    prompt_id: str


class Reattach(SessionParams):
    seq: Annotated[int, Field(ge=0)]  # the last event that the editor has had
    since: Annotated[int, Field(ge=0)]  # the same, when it sent the first of these prompts
    prompts: dict[str, int | str]  # the IDs of its unanswered ones, by idempotency key
    own: Annotated[str, Field(min_length=1)]  # how the keys begin that the relay makes


class Rewind(SessionParams):
    cursor_id: str


class Options(Params):
    cwd: Path
    additional_directories: Annotated[list[Path], AfterValidator(_few)] | None = None
    session_id: str | None = None


class SetConfigOption(ConfigValue):
    session_id: str


class SetMode(SessionParams):
    mode_id: str


class SetTitle(SessionParams):
    title: Annotated[str, Field(max_length=MAX_TITLE_LENGTH, pattern=r"\S")]
