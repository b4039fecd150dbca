"""Version negotiation, and what each side offers, in words that belong to neither version."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from acp_host._version import __version__
from acp_host.codec import Json
from acp_host.conversation.events import member, objects
from acp_host.protocol.errors import INVALID_PARAMS, UNSUPPORTED_VERSION, RpcError
from acp_host.protocol.from_v1 import renamed
from acp_host.protocol.held_back import AIR_REWIND, QUEUE_META, SEQ_META, SERVED, unadvertised
from acp_host.protocol.to_v1 import omit

LATEST_VERSION: Final = 2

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
    "token_usage": ("session", "tokenUsage"),
    "terminal_output": ("_meta", "terminal_output"),
}
_GATES: Final = {
    "form": ("elicitation", "form"),
    "url": ("elicitation", "url"),
    "suggestions": ("session", "promptSuggestions"),
    "skills": ("session", "commands", "skill"),
    "terminal_auth": ("auth", "terminal"),
    "rewind": ("session", "rewind"),
    "seq": ("_meta", SEQ_META),
    "queue": ("_meta", QUEUE_META),
}
_V1_FLAGS: Final = ("fs/read_text_file", "fs/write_text_file", "terminal", "terminal_auth")
_HOST_INFO: Final = {"name": "acp-host", "version": __version__}
_V2_BASELINE: Final = (
    "plans",
    "subagents",
    "notices",
    "compaction",
    "cursors",
    "booleans",
    "token_usage",
)
_INTRODUCTION: Final = (
    *("protocolVersion", "info", "capabilities", "authMethods"),
    *("clientInfo", "clientCapabilities", "agentInfo", "agentCapabilities"),
)


def negotiate(params: Any, highest: int) -> int:
    requested = params.get("protocolVersion") if isinstance(params, dict) else None
    if type(requested) is not int or not 0 <= requested <= 65535:
        raise RpcError(INVALID_PARAMS, "protocolVersion must be an integer from 0 to 65535")
    if requested < 1:
        data = {"requested": requested, "supported": list(range(1, highest + 1))}
        raise RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", data)
    return min(requested, highest)


def advertises(capabilities: Any, *path: str) -> bool:
    offer = member(capabilities, *path)
    return offer is True or isinstance(offer, dict)


def air_capabilities(meta: Any) -> list[Any]:
    listed = member(meta, "jetbrains", "air", "capabilities")
    return listed if isinstance(listed, list) else []


def air_meta(capabilities: list[Any]) -> Json:
    return {"jetbrains": {"air": {"version": 1, "capabilities": capabilities}}}


@dataclass(frozen=True, slots=True)
class Client:
    """What a connected client said about itself."""

    name: str = ""
    features: frozenset[str] = frozenset()
    meta: Json = field(default_factory=dict)  # the `_meta` of its capabilities
    info: Json = field(default_factory=dict)  # name, version and title
    version: int = LATEST_VERSION  # of the protocol
    capabilities: Json = field(default_factory=dict)  # as it sent them
    extra: Json = field(default_factory=dict)  # the other params of its `initialize`

    @classmethod
    def read(cls, version: int, info: Json, capabilities: Json, params: Json) -> Client:
        gates = _GATES | _V1_GATES if version == 1 else _GATES
        features = {name for name, path in gates.items() if advertises(capabilities, *path)}
        meta = capabilities.get("_meta")
        if AIR_REWIND in air_capabilities(meta):
            features.add("air_rewind")
        return cls(
            str(info.get("name", "")),
            frozenset(features.union(() if version == 1 else _V2_BASELINE)),
            meta if isinstance(meta, dict) else {},
            info,
            version,
            capabilities,
            omit(params, *_INTRODUCTION),
        )

    def as_params(self, version: int) -> Json:
        """The params of an `initialize` that introduces this client to an agent."""
        capabilities = self.capabilities
        if version != self.version:
            capabilities = _merged(omit(capabilities, "fs", "terminal"), self._gates(version))
        info = _HOST_INFO | self.info
        names = ("clientInfo", "clientCapabilities") if version == 1 else ("info", "capabilities")
        introduction = {names[0]: info, names[1]: unadvertised(capabilities)}
        return self.extra | {"protocolVersion": version} | introduction

    def _gates(self, version: int) -> Json:
        """Its features as the other version spells them."""
        gates: Json = {}
        for name, (*parents, last) in (_GATES | _V1_GATES if version == 1 else _GATES).items():
            if name in self.features:
                holder = gates
                for parent in parents:
                    holder = holder.setdefault(parent, {})
                holder[last] = True if version == 1 and name in _V1_FLAGS else {}
        return gates

    def offers(self, method: str) -> bool:
        """Whether it may serve a method. Only `fs/*` and `terminal/*` have to be advertised."""
        feature = "terminal" if method.startswith("terminal/") else method
        return not method.startswith(("fs/", "terminal/")) or feature in self.features


@dataclass(frozen=True, slots=True)
class Agent:
    """A wrapped agent's answer to `initialize`, which clients get with the host's own offer."""

    version: int
    names: tuple[str, ...]  # that the log may know it by, best first; none if it never started
    capabilities: Json = field(default_factory=dict)
    extra: Json = field(default_factory=dict)  # the rest of the result, such as `_meta`

    def can(self, action: str) -> bool:
        """Whether it has a method on sessions, such as "load", "fork" or "delete"."""
        if self.version > 1:
            baseline = action in ("load", "resume", "close", "list")
            return baseline or advertises(self.capabilities, "session", action)
        path = ("loadSession",) if action == "load" else ("sessionCapabilities", action)
        return advertises(self.capabilities, *path)

    @property
    def has_steering_method(self) -> bool:
        return advertises(self.extra, "_meta", "steering", "supported")

    @property
    def has_delivery(self) -> bool:
        return advertises(self.capabilities, "session", "prompt", "delivery", "steer")

    @property
    def steers_with_prompts(self) -> bool:
        """Whether it takes a plain prompt into its running turn. Claude does without saying so."""
        says = self.has_steering_method or advertises(self.capabilities, "session", "steering")
        is_claude = any(name.endswith("claude-agent-acp") for name in self.names)
        return self.version > 1 and (says or is_claude)

    def offer(self, version: int) -> Json:
        """Its capabilities in the shape of a version, less those that the host decides."""
        own = "sessionCapabilities" if self.version == 1 else "session"
        session = omit(_object(self.capabilities.get(own)), *SERVED)
        rest = omit(self.capabilities, own, "loadSession")
        if version == self.version:
            return rest | {own: session}
        for v1, v2 in (("promptCapabilities", "prompt"), ("mcpCapabilities", "mcp")):
            given = _object(session.pop(v2, None) if version == 1 else rest.pop(v1, None))
            other = "stdio" if version == 1 else "sse"  # the transport that it cannot advertise
            offered = [
                name for name in omit(given, other, "_meta", "delivery") if advertises(given, name)
            ]
            if version == 1:
                rest[v1] = dict.fromkeys(offered, True)
            else:
                session[v2] = {name: {} for name in offered}
        return rest | {"sessionCapabilities" if version == 1 else "session": session}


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
    agent: Agent | None = None  # for the host: set if the backend is a wrapped agent

    @classmethod
    def read(cls, version: int, result: Json, names: tuple[str, ...]) -> Capabilities:
        """What an agent offers, from the result of its `initialize`."""
        v1 = version == 1
        offered = unadvertised(_object(result.get("agentCapabilities" if v1 else "capabilities")))
        session = ("sessionCapabilities" if v1 else "session",)
        prompt = ("promptCapabilities",) if v1 else ("session", "prompt")
        mcp = ("mcpCapabilities",) if v1 else ("session", "mcp")
        transports = {name for name in ("stdio", "http", "sse") if advertises(offered, *mcp, name)}
        modes = {"append": (), "override": ("mode", "override")}
        methods = objects(result.get("authMethods"))
        methods = [_v2_auth_method(method) for method in methods] if v1 else methods
        info = result.get("agentInfo" if v1 else "info")
        meta = offered.get("_meta")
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
            info=info if isinstance(member(info, "name"), str) else None,
            meta=meta if isinstance(meta, dict) else None,
            agent=Agent(version, names, offered, unadvertised(omit(result, *_INTRODUCTION))),
        )

    def takes(self, block: Json) -> bool:
        return block["type"] in self.content or block["type"] not in _CONTENT

    def as_result(self, version: int, client: Client) -> Json:
        """The result of `initialize`."""
        result = self._own_result(version, client)
        extra = self.agent.extra if self.agent else {}
        meta: Json = {"steering": {"supported": True}}
        if "air_rewind" in client.features:
            meta |= air_meta([*air_capabilities(extra.get("_meta")), AIR_REWIND])
        if self.agent:
            name = "agentCapabilities" if version == 1 else "capabilities"
            result[name] = _merged(self.agent.offer(version), result[name])
        return _merged(extra, {"_meta": meta}) | result

    def _own_result(self, version: int, client: Client) -> Json:
        session: Json = {
            name: {} for name in ("delete", "title", "fork", "archive", "status", "options")
        }
        if self.additional_directories:
            session["additionalDirectories"] = {}
        if self.system_prompt:
            override = "override" in self.system_prompt
            session["systemPrompt"] = {"mode": {"override": {}}} if override else {}
        auth: Json = {"status": {}} if self.auth_status else {}
        info = _HOST_INFO | (self.info or {})
        methods = [
            method
            for method in self.auth_methods
            if method.get("type") != "terminal"
            or "terminal_auth" in client.features
            or advertises(method, "_meta", "terminal-auth")  # the older form names its own command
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
                "authMethods": list(map(_v1_auth_method, methods)),
            }
        session["prompt"] = {name: {} for t, name in _CONTENT.items() if t in self.content}
        session["prompt"]["delivery"] = {"steer": {}, "queue": {}}
        session["mcp"] = {name: {} for name in ("stdio", "http") if name in self.mcp}
        return {
            "protocolVersion": 2,
            "info": info,
            "capabilities": {"session": session, **({"auth": auth} if auth else {}), **shared},
            "authMethods": methods,
        }


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _merged(base: Json, over: Json) -> Json:
    both = (name for name in over if isinstance(over[name], dict) and _object(base.get(name)))
    return base | over | {name: _merged(base[name], over[name]) for name in both}


def _v2_auth_method(method: Json) -> Json:
    result = {"type": "agent", **renamed(method, "id", "methodId")}
    if isinstance(env := method.get("env"), dict):
        result["env"] = [{"name": name, "value": value} for name, value in env.items()]
    return result


def _v1_auth_method(method: Json) -> Json:
    result = renamed(method, "methodId", "id")
    if method.get("type") == "terminal":
        return result | {"env": {pair["name"]: pair["value"] for pair in method.get("env") or []}}
    return omit(result, "type") if result.get("type") == "agent" else result
