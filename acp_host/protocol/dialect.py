"""How one session's log is written to one client. This is v2; v1 overrides what differs."""

from typing import Final

from acp_host.codec import Json, dumps
from acp_host.conversation import asks, rewinds, usage
from acp_host.conversation.events import (
    CLOSING,
    ENVELOPE_META,
    FACT_PREFIX,
    Entry,
    Event,
    Fact,
    Run,
    host_message,
    member,
    objects,
    rfc3339,
    unwrap,
)
from acp_host.conversation.fold import Entity
from acp_host.conversation.state import State
from acp_host.protocol.capabilities import Client
from acp_host.protocol.held_back import SEQ_META
from acp_host.protocol.to_v1 import omit

_NUMBERED_END: Final = b',"_meta":{"' + SEQ_META.encode() + b'":%d}}}\n'
_END: Final = b"}}\n"
_OF_TOKENS: Final = ("token_usage", "state_update")
_REWINDING: Final = frozenset({"rewind", "air_rewind"})

# Frames already encoded for another client of the same batch, by sequence number.
SharedFrames = dict[int, bytes]


class Dialect:
    version = 2

    def __init__(self, session_id: str, client: Client, agent_version: int | None = None) -> None:
        """`agent_version` is what the wrapped agent speaks, if the backend is one."""
        self.agent_version = agent_version
        self.features = client.features
        self._numbered = "seq" in client.features
        self.own_rewind: str | None = None  # the cursor to which it trims its view by itself
        self._has_counted = False  # whether this turn has had a `token_usage`
        self.address(session_id)

    def address(self, session_id: str) -> None:
        self.session_id, self._start = session_id, _frame_start(session_id)

    def live(self, entry: Entry, shared: SharedFrames) -> bytes:
        """The frames for one entry of the log."""
        if isinstance(entry, Run):
            return self._run(entry, shared)
        child, update = unwrap(entry.update)
        if entry.kind == Fact.REWOUND:
            return self._rewound(entry)
        if update["sessionUpdate"].startswith(FACT_PREFIX):
            return b""
        frames = [self._token_usage(entry)] if entry.kind in _OF_TOKENS else []
        for sent in self.translate(update, child):
            raw = entry.raw if sent is entry.update else None
            frames.append(self._frame(sent, child, entry.seq, raw))
        return b"".join(frames)

    def replay(self, entity: Entity) -> bytes:
        return b"" if entity.type == "note" else self.frames(entity.update, entity.child)

    def frames(self, update: Json, child: str = "", seq: int | None = None) -> bytes:
        return b"".join(self._frame(u, child, seq) for u in self.translate(update, child))

    def translate(self, update: Json, child: str) -> list[Json]:
        match update["sessionUpdate"]:
            case "prompt_suggestions_update" if "suggestions" not in self.features:
                return []
            case "session_rewound" if "rewind" not in self.features:
                return []
            case "cursor_update" if isinstance(offered := update.get("capabilities"), dict):
                is_prompts = member(update, "anchor", "messageId") == update["cursorId"]
                rewind: Json = {"rewind": {}} if is_prompts and self.features & _REWINDING else {}
                return [update | {"capabilities": omit(offered, "rewind") | rewind}]
            case "available_commands_update":
                commands = self._commands(objects(update.get("availableCommands")))
                return [update | {"availableCommands": commands}]
        return [update]

    def restart(self) -> None:
        """Forget what was sent: the client is about to get the whole history again."""

    def prime(self, entity: Entity) -> None:
        """Learn of an unfinished entity that the client joins without a replay."""

    def current(self, state: State) -> bytes:
        """What a client that attaches must know about the session as it is now."""
        updates = [state.usage] if state.usage else []
        if state.title is not None or "_meta" in state.info:
            titled = (
                {"sessionUpdate": "session_info_update", "title": state.title}
                if state.title
                else {}
            )
            updates.append(titled | state.info | {"updatedAt": rfc3339(state.updated_at)})
        return b"".join(map(self.frames, [*updates, state.status]))

    def setup(self, state: State) -> Json:
        """The lists in the response to new, load, resume and fork."""
        lists = {
            "configOptions": state.config_options,
            "availableCommands": self._commands(state.commands),
        }
        return self._agents_setup(state) | {name: items for name, items in lists.items() if items}

    def _agents_setup(self, state: State) -> Json:
        """What else the wrapped agent last answered with, such as `models`."""
        kept: Json = state.settings.get("setup") or {}
        return dict(kept) if self.agent_version == self.version else {}

    def after_setup(self, state: State) -> bytes:
        return b""

    def ask(self, ask_id: str, ask: Json) -> Json | None:
        """The params that put a question to this client, if it can answer it."""
        params: Json = {"sessionId": self.session_id} | ask["params"]
        if ask["method"] == asks.ELICITATION and params.get("mode") not in self.features:
            return None
        return params

    def _rewound(self, event: Event) -> bytes:
        cursor_id = event.update["cursorId"]
        if "rewind" in self.features:
            return self.frames(
                {"sessionUpdate": "session_rewound", "cursorId": cursor_id}, seq=event.seq
            )
        if cursor_id == self.own_rewind:
            return b""
        told = host_message(rewinds.in_words(event.update, event.actor))
        return self.frames(told | {"messageId": f"rewound_{event.seq}"}, seq=event.seq)

    def _token_usage(self, event: Event) -> bytes:
        """The earlier schema has a turn's tokens in its end, and the later in an update."""
        if event.kind == "token_usage" or event.update.get("state") != "idle":
            self._has_counted |= event.kind == "token_usage"
            return b""
        counted, self._has_counted = self._has_counted, False
        update = None if counted else usage.as_update(event.update.get("usage"))
        return self.frames(update, seq=event.seq) if update else b""

    def _commands(self, commands: list[Json]) -> list[Json]:
        return [c for c in commands if c.get("type") != "skill" or "skills" in self.features]

    def _frame(self, update: Json, child: str, seq: int | None, raw: bytes | None = None) -> bytes:
        numbered = self._numbered and seq is not None
        end = _NUMBERED_END % seq if numbered else _END
        if "_meta" in update and isinstance(around := member(update, "_meta", ENVELOPE_META), dict):
            meta = omit(update["_meta"], ENVELOPE_META)
            raw = dumps(update | {"_meta": meta} if meta else omit(update, "_meta"))
            around = omit(around, "sessionId", "update")
            if numbered:
                given = around.get("_meta")
                around["_meta"] = {**(given if isinstance(given, dict) else {}), SEQ_META: seq}
            end = b",%b}\n" % dumps(around)[1:] if around else _END
        return b"%b%b%b" % (
            _frame_start(child) if child else self._start,
            raw or dumps(update),
            end,
        )

    def _run(self, run: Run, shared: SharedFrames) -> bytes:
        if not self._numbered and run.seq in shared:
            return shared[run.seq]
        start = self._start + run.opening
        if self._numbered:
            template = start.replace(b"%", b"%%") + b"%b" + CLOSING + _NUMBERED_END
            return b"".join([template % (text, n) for n, text in enumerate(run.encoded, run.seq)])
        end = CLOSING + _END
        frames = shared[run.seq] = b"%b%b%b" % (start, (end + start).join(run.encoded), end)
        return frames


def _frame_start(session_id: str) -> bytes:
    start = b'{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":%b,"update":'
    return start % dumps(session_id)
