"""How one session's log is written to one client. This is v2; v1 overrides what differs."""

from typing import Final

from acp_host.codec import Json, dumps
from acp_host.conversation import asks
from acp_host.conversation.events import (
    CLOSING,
    FACT_PREFIX,
    Entry,
    Run,
    objects,
    rfc3339,
    unwrap,
)
from acp_host.conversation.fold import Entity
from acp_host.conversation.state import State
from acp_host.protocol.capabilities import SEQ_META, Client

_NUMBERED_END: Final = b',"_meta":{"' + SEQ_META.encode() + b'":%d}}}\n'
_END: Final = b"}}\n"

# Frames already encoded for another client of the same batch, by sequence number.
SharedFrames = dict[int, bytes]


class Dialect:
    version = 2

    def __init__(self, session_id: str, client: Client) -> None:
        self.session_id = session_id
        self.features = client.features
        self._numbered = "seq" in client.features
        self._start = _frame_start(session_id)

    def live(self, entry: Entry, shared: SharedFrames) -> bytes:
        """The frames for one entry of the log."""
        if isinstance(entry, Run):
            return self._run(entry, shared)
        child, update = unwrap(entry.update)
        if update["sessionUpdate"].startswith(FACT_PREFIX):
            return b""
        frames = []
        for sent in self.translate(update, child):
            raw = entry.raw if sent is entry.update else dumps(sent)
            frames.append(self._frame(raw, child, entry.seq))
        return b"".join(frames)

    def replay(self, entity: Entity) -> bytes:
        return b"" if entity.type == "note" else self.frames(entity.update, entity.child)

    def frames(self, update: Json, child: str = "", seq: int | None = None) -> bytes:
        return b"".join(self._frame(dumps(u), child, seq) for u in self.translate(update, child))

    def translate(self, update: Json, child: str) -> list[Json]:
        match update["sessionUpdate"]:
            case "prompt_suggestions_update" if "suggestions" not in self.features:
                return []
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
            updates.append(state.info | {"updatedAt": rfc3339(state.updated_at)})
        return b"".join(map(self.frames, [*updates, state.status]))

    def setup(self, state: State) -> Json:
        """The lists in the response to new, load, resume and fork."""
        lists = {
            "configOptions": state.config_options,
            "availableCommands": self._commands(state.commands),
        }
        return {name: items for name, items in lists.items() if items}

    def after_setup(self, state: State) -> bytes:
        return b""

    def ask(self, ask_id: str, ask: Json) -> Json | None:
        """The params that put a question to this client, if it can answer it."""
        params: Json = {"sessionId": self.session_id} | ask["params"]
        if ask["method"] == asks.ELICITATION and params.get("mode") not in self.features:
            return None
        return params

    def _commands(self, commands: list[Json]) -> list[Json]:
        return [c for c in commands if c.get("type") != "skill" or "skills" in self.features]

    def _frame(self, update: bytes, child: str, seq: int | None) -> bytes:
        end = _NUMBERED_END % seq if self._numbered and seq is not None else _END
        return b"%b%b%b" % (_frame_start(child) if child else self._start, update, end)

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
