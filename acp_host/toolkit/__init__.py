"""All that a backend needs, and all that the built-in ones use. See docs/toolkit.md."""

from acp_host.codec import Json, dumps_text, loads
from acp_host.conversation.chat import NO_RESULT
from acp_host.conversation.config import config_update, with_values
from acp_host.conversation.events import REDACTED, member, objects, text_block, typed
from acp_host.conversation.fold import Entity, encode_output, from_summary, terminal_text
from acp_host.conversation.screen import as_shown
from acp_host.conversation.usage import DERIVED_META
from acp_host.host.api.backend import Backend
from acp_host.host.api.output import EndedError, ToolCall
from acp_host.host.api.peer import Peer
from acp_host.host.api.relay_session import MASK
from acp_host.host.api.secrets import Redactor
from acp_host.host.api.turn import Reply, Session, Steer, Turn
from acp_host.locations import is_loopback, write_privately
from acp_host.protocol.capabilities import Capabilities
from acp_host.protocol.errors import (
    AUTH_REQUIRED,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    NOT_FOUND,
    OVERLOADED,
    QUOTA_EXHAUSTED,
    RpcError,
)
from acp_host.protocol.to_v1 import exit_words, omit, without_controls
from acp_host.store.errors import StoreError
from acp_host.store.journal import new_id
from acp_host.toolkit.files import MAX_FILE_BYTES, path_inside, serve_file
from acp_host.toolkit.programs import launch, locate, supervised

__all__ = [
    "AUTH_REQUIRED",
    "DERIVED_META",
    "INTERNAL_ERROR",
    "INVALID_PARAMS",
    "MASK",
    "MAX_FILE_BYTES",
    "NOT_FOUND",
    "NO_RESULT",
    "OVERLOADED",
    "QUOTA_EXHAUSTED",
    "REDACTED",
    "Backend",
    "Capabilities",
    "EndedError",
    "Entity",
    "Json",
    "Peer",
    "Redactor",
    "Reply",
    "RpcError",
    "Session",
    "Steer",
    "StoreError",
    "ToolCall",
    "Turn",
    "as_shown",
    "config_update",
    "dumps_text",
    "encode_output",
    "exit_words",
    "from_summary",
    "is_loopback",
    "launch",
    "loads",
    "locate",
    "member",
    "new_id",
    "objects",
    "omit",
    "path_inside",
    "serve_file",
    "supervised",
    "terminal_text",
    "text_block",
    "typed",
    "with_values",
    "without_controls",
    "write_privately",
]
