"""Version negotiation, and what each side offers, in words that belong to neither version."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from acp_host._version import __version__
from acp_host.codec import Json
from acp_host.protocol.errors import INVALID_PARAMS, UNSUPPORTED_VERSION, RpcError

LATEST_VERSION: Final = 2

# A client that sets this in its capabilities' `_meta` gets it in the `_meta` of every update.
SEQ_META: Final = "acp_host/seq"
REPLAY_AFTER: Final = "_acp_host/after"

_CONTENT: Final = {"image": "image", "audio": "audio", "resource": "embeddedContext"}
_V1_GATES: Final = {
    "fs/read_text_file": ("fs", "readTextFile"),
    "fs/write_text_file": ("fs", "writeTextFile"),
    "terminal": ("terminal",),
    "plans": ("plan",),
    "subagents": ("subagents",),
    "notices": ("session", "notices"),
    "compaction": ("session", "compaction"),
    "cursors": ("session", "cursors"),
    "booleans": ("session", "configOptions", "boolean"),
}
_GATES: Final = {
    "form": ("elicitation", "form"),
    "url": ("elicitation", "url"),
    "suggestions": ("session", "promptSuggestions"),
    "skills": ("session", "commands", "skill"),
    "terminal_auth": ("auth", "terminal"),
    "seq": ("_meta", SEQ_META),
}
_V2_BASELINE: Final = ("plans", "subagents", "notices", "compaction", "cursors", "booleans")


def negotiate(params: Any, highest: int) -> int:
    requested = params.get("protocolVersion") if isinstance(params, dict) else None
    if type(requested) is not int or not 0 <= requested <= 65535:
        raise RpcError(INVALID_PARAMS, "protocolVersion must be an integer from 0 to 65535")
    if requested < 1:
        data = {"requested": requested, "supported": list(range(1, highest + 1))}
        raise RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", data)
    return min(requested, highest)


def advertises(capabilities: Any, *path: str) -> bool:
    for name in path:
        capabilities = capabilities.get(name) if isinstance(capabilities, dict) else None
    return capabilities is True or isinstance(capabilities, dict)


@dataclass(frozen=True, slots=True)
class Client:
    """What a connected client said about itself."""

    name: str = ""
    features: frozenset[str] = frozenset()
    meta: Json = field(default_factory=dict)  # the `_meta` of its capabilities

    @classmethod
    def read(cls, version: int, name: str, capabilities: Json) -> "Client":
        gates = _GATES | _V1_GATES if version == 1 else _GATES
        features = {name for name, path in gates.items() if advertises(capabilities, *path)}
        meta = capabilities.get("_meta")
        return cls(
            name,
            frozenset(features.union(() if version == 1 else _V2_BASELINE)),
            meta if isinstance(meta, dict) else {},
        )

    def offers(self, method: str) -> bool:
        """Whether it serves an `fs/*`, `terminal/*` or `_`-prefixed method."""
        feature = "terminal" if method.startswith("terminal/") else method
        return method.startswith("_") or feature in self.features


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a backend can do. The host adds what it does itself, and refuses the rest."""

    content: frozenset[str] = frozenset({"image", "resource"})  # and "audio"
    mcp: frozenset[str] = frozenset({"stdio"})  # and "http", "sse"
    system_prompt: frozenset[str] = frozenset({"append"})  # and "override"
    additional_directories: bool = True
    auth_methods: Sequence[Json] = ()  # v2-shaped
    logout: bool = False
    auth_status: bool = False
    info: Json | None = None  # name, version and title
    meta: Json | None = None

    def takes(self, block: Json) -> bool:
        return block["type"] in self.content or block["type"] not in _CONTENT

    def as_result(self, version: int, client: Client) -> Json:
        """The result of `initialize`."""
        session: Json = {name: {} for name in ("delete", "title", "fork", "archive", "status")}
        if self.additional_directories:
            session["additionalDirectories"] = {}
        if self.system_prompt:
            override = "override" in self.system_prompt
            session["systemPrompt"] = {"mode": {"override": {}}} if override else {}
        auth: Json = {"status": {}} if self.auth_status else {}
        info = self.info or {"name": "acp-host", "version": __version__}
        methods = [
            method
            for method in self.auth_methods
            if method.get("type") != "terminal" or "terminal_auth" in client.features
        ]
        shared: Json = {"_meta": {**(self.meta or {}), SEQ_META: True}}
        if version == 1:
            capabilities = {
                "loadSession": True,
                "promptCapabilities": {name: t in self.content for t, name in _CONTENT.items()},
                "mcpCapabilities": {name: name in self.mcp for name in ("http", "sse")},
                "sessionCapabilities": session | {"list": {}, "resume": {}, "close": {}},
                "auth": auth | ({"logout": {}} if self.logout else {}),
            }
            return {
                "protocolVersion": 1,
                "agentInfo": info,
                "agentCapabilities": capabilities | shared,
                "authMethods": [v1 for method in methods if (v1 := _v1_auth_method(method))],
            }
        session["prompt"] = {name: {} for t, name in _CONTENT.items() if t in self.content}
        session["mcp"] = {name: {} for name in ("stdio", "http") if name in self.mcp}
        return {
            "protocolVersion": 2,
            "info": info,
            "capabilities": {"session": session, **({"auth": auth} if auth else {}), **shared},
            "authMethods": methods,
        }


def _v1_auth_method(method: Json) -> Json | None:
    result = {"id" if name == "methodId" else name: value for name, value in method.items()}
    if method.get("type") == "terminal":
        return result | {"env": {pair["name"]: pair["value"] for pair in method.get("env") or []}}
    return result if result.pop("type", "agent") == "agent" else None
