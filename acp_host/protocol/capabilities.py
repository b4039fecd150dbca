"""Version negotiation, and what each side offers, in words that belong to neither version."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from acp_host._version import __version__
from acp_host.codec import Json
from acp_host.conversation.events import objects
from acp_host.protocol.errors import INVALID_PARAMS, UNSUPPORTED_VERSION, RpcError
from acp_host.protocol.from_v1 import renamed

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
_V1_FLAGS: Final = ("fs/read_text_file", "fs/write_text_file", "terminal", "terminal_auth")
_HOST_INFO: Final = {"name": "acp-host", "version": __version__}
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
    info: Json = field(default_factory=dict)  # name, version and title
    version: int = LATEST_VERSION  # of the protocol

    @classmethod
    def read(cls, version: int, info: Json, capabilities: Json) -> "Client":
        gates = _GATES | _V1_GATES if version == 1 else _GATES
        features = {name for name, path in gates.items() if advertises(capabilities, *path)}
        meta = capabilities.get("_meta")
        return cls(
            str(info.get("name", "")),
            frozenset(features.union(() if version == 1 else _V2_BASELINE)),
            meta if isinstance(meta, dict) else {},
            info,
            version,
        )

    def as_params(self, version: int, without: Collection[str] = ()) -> Json:
        """The params of an `initialize` that introduces this client to an agent."""
        capabilities: Json = {}
        for name, (*parents, last) in (_GATES | _V1_GATES if version == 1 else _GATES).items():
            if name in self.features and name not in without and name != "seq":
                holder = capabilities
                for parent in parents:
                    holder = holder.setdefault(parent, {})
                holder[last] = True if version == 1 and name in _V1_FLAGS else {}
        if meta := {name: value for name, value in self.meta.items() if name != SEQ_META}:
            capabilities["_meta"] = meta
        info = self.info if self.info.keys() >= _HOST_INFO.keys() else _HOST_INFO
        names = ("clientInfo", "clientCapabilities") if version == 1 else ("info", "capabilities")
        return {"protocolVersion": version, names[0]: info, names[1]: capabilities}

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
    # The `_`-prefixed methods that any remote user may call without naming a session.
    public_methods: frozenset[str] = frozenset()
    info: Json | None = None  # name, version and title
    meta: Json | None = None

    @classmethod
    def read(cls, version: int, result: Json) -> "Capabilities":
        """What an agent offers, from the result of its `initialize`."""
        v1 = version == 1
        offered = result.get("agentCapabilities" if v1 else "capabilities")
        session = ("sessionCapabilities" if v1 else "session",)
        prompt = ("promptCapabilities",) if v1 else ("session", "prompt")
        mcp = ("mcpCapabilities",) if v1 else ("session", "mcp")
        transports = {name for name in ("stdio", "http", "sse") if advertises(offered, *mcp, name)}
        modes = {"append": (), "override": ("mode", "override")}
        methods = objects(result.get("authMethods"))
        methods = [_v2_auth_method(method) for method in methods] if v1 else methods
        info = result.get("agentInfo" if v1 else "info")
        meta = offered.get("_meta") if isinstance(offered, dict) else None
        return cls(
            content=frozenset(t for t in _CONTENT if advertises(offered, *prompt, _CONTENT[t])),
            mcp=frozenset(transports | {"stdio"} if v1 else transports),
            system_prompt=frozenset(
                mode
                for mode in modes
                if advertises(offered, *session, "systemPrompt", *modes[mode])
            ),
            additional_directories=advertises(offered, *session, "additionalDirectories"),
            auth_methods=methods,
            # In v2, logging out comes with logging in.
            logout=advertises(offered, "auth", "logout") if v1 else bool(methods),
            auth_status=advertises(offered, "auth", "status"),
            info=info if isinstance(info, dict) and info.keys() >= _HOST_INFO.keys() else None,
            meta=meta if isinstance(meta, dict) else None,
        )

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
        info = self.info or _HOST_INFO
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


def _v2_auth_method(method: Json) -> Json:
    result = {"type": "agent", **renamed(method, "id", "methodId")}
    if isinstance(env := method.get("env"), dict):
        result["env"] = [{"name": name, "value": value} for name, value in env.items()]
    return result


def _v1_auth_method(method: Json) -> Json | None:
    result = renamed(method, "methodId", "id")
    if method.get("type") == "terminal":
        return result | {"env": {pair["name"]: pair["value"] for pair in method.get("env") or []}}
    return result if result.pop("type", "agent") == "agent" else None
