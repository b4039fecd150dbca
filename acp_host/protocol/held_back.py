"""All that does not pass between a client and a wrapped agent. docs/agents.md gives the reasons."""

from typing import Any, Final

from acp_host.codec import Json

# A client that sets this in its capabilities' `_meta` gets it in the `_meta` of every update.
SEQ_META: Final = "acp_host/seq"
# The same for `QUEUE` notifications, which list the held prompts.
QUEUE_META: Final = "acp_host/queue"
AIR_REWIND: Final = "sessionRewind"  # among a JetBrains AIR client's capabilities

# The host does these for every session, so what the agent says of them is beside the point.
SERVED: Final = (
    "list",
    "resume",
    "close",
    "delete",
    "title",
    "fork",
    "archive",
    "status",
    "options",
)
# The host has its own cursors, replays and rewinds.
UPDATES: Final = ("cursor_update", "replay_complete", "session_rewound")
# These would read or change the agent's history behind the log's back.
METHODS: Final = ("_session/read", "_session/rewind", "session/rewind")

# JetBrains AIR's names for those, and for ways into the agent's own list of sessions.
_AIR: Final = (
    *(AIR_REWIND, "sessionTranscriptText", "loadReplayEnd", "sessionIndex"),
    *("sessionBatchGet", "sessionListSubscribe", "sessionArchive", "sessionRename"),
)
_ADVERTISED: Final[Json] = {
    "session": {"cursors": None, "rewind": None},
    "_meta": {
        SEQ_META: None,
        QUEUE_META: None,
        "sessionRead": None,
        "jetbrains": {"air": {"capabilities": _AIR}},
    },
}


def unadvertised(offer: Json) -> Json:
    """Capabilities, or the top level of an `initialize`, less what is held back."""
    kept: Json = _less(offer, _ADVERTISED)
    return kept


def _less(value: Any, unwanted: Any) -> Any:
    if isinstance(value, list) and isinstance(unwanted, tuple):
        return [item for item in value if item not in unwanted]
    if isinstance(value, dict) and isinstance(unwanted, dict):
        kept = (name for name in value if unwanted.get(name, ...) is not None)
        return {name: _less(value[name], unwanted.get(name)) for name in kept}
    return value
