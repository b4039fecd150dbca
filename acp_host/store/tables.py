"""The schema. `events` is the truth; the projections can be rebuilt from it.

Times are milliseconds since the epoch, or 0 if unknown. Events and entities are keyed by
`position(session, seq)`, so that a session's rows are adjacent and in order without a second index.
"""

from typing import Final

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TextClause,
    false,
    text,
)

from acp_host.conversation.events import MAX_SEQ

REVISION: Final = "0002"

# SQLite makes a key the row ID only if its type is spelled INTEGER.
Key = BigInteger().with_variant(Integer(), "sqlite")

# Literal, because SQLite uses a partial index only for a query that repeats its condition.
IS_BUSY: Final = text("busy")
IS_OPEN: Final = text("open")
IS_UNFINISHED: Final = text("status NOT IN ('completed', 'failed', 'cancelled')")
_HAS_MESSAGE: Final = text("message_id IS NOT NULL")

metadata = MetaData()


def position(session: int, seq: int) -> int:
    return session << 32 | seq


def _partial(name: str, condition: TextClause, *columns: str) -> Index:
    # Naming PostgreSQL's option here would import its dialect at every start; env.py adds it.
    return Index(name, *columns, sqlite_where=condition)


def in_session(key: ColumnElement[int], session: int) -> ColumnElement[bool]:
    """The events or entities of one session, as a range of their keys."""
    return key.between(position(session, 0), position(session, MAX_SEQ))


sessions = Table(
    "sessions",
    metadata,
    Column("key", Key, primary_key=True),
    Column("session_id", Text, nullable=False, unique=True),
    Column("head", BigInteger, nullable=False),
    Column("chain", LargeBinary, nullable=False),
    # The host that may append, and a number that changes whenever that does.
    Column("holder", Text),
    Column("epoch", BigInteger, nullable=False),
    Column("imported", BigInteger),  # the last event that came from an export
    # It is still being made, and may yet change its ID or be discarded, so the feed lacks it.
    Column("unlisted", Boolean, nullable=False, server_default=false()),
    # The rest is projected.
    Column("busy", Boolean, nullable=False),
    Column("owner", Text),
    Column("cwd", Text, nullable=False),
    Column("directories", Text),
    Column("title", Text),
    Column("backend", Text),
    Column("forked_from", Text),
    Column("turns", Integer, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("updated_at", BigInteger, nullable=False),
    Column("archived_at", BigInteger),
    Column("deleted_at", BigInteger),
    Column("adopted", Boolean, nullable=False, server_default=false()),
    Column("activity", Text, nullable=False, server_default="idle"),
    Column("inherited", BigInteger, nullable=False, server_default="0"),
    _partial("sessions_busy", IS_BUSY, "holder"),
    Index("sessions_by_time", "updated_at", "key"),
    Index("sessions_by_cwd", "cwd", "updated_at", "key"),
    Index("sessions_by_owner", "owner", "updated_at", "key"),
    sqlite_autoincrement=True,  # a purged session's key is never given to another
)

# A row holds one update, or several chunks of text:
#   whole       `body` is the update. A text chunk repeats its text in `text`, for the views.
#   difference  `ref` and `body`: the update is built from that of row `ref` (see delta.py).
#   first text  no `body`: a plain text chunk, rebuilt from `kind`, `message_id` and `text`.
#   packed      `chunks` more like row `ref`, of which `key` is the last (see packing.py).
#   more text   as format 0001 wrote it: one more like row `ref`, `at` milliseconds later.
events = Table(
    "events",
    metadata,
    Column("key", Key, primary_key=True, autoincrement=False),
    Column("at", BigInteger, nullable=False),
    Column("ref", BigInteger),
    Column("text", Text),
    Column("turn", Integer),
    Column("kind", Text),
    Column("message_id", Text),
    Column("actor", Text),
    Column("body", Text),
    Column("chunks", Integer),  # 0 unless it is packed, and null in the rows of format 0001
    Column("times", Text),
    _partial("events_by_message", _HAS_MESSAGE, "message_id"),  # for the views
)

# The newest chunks of text, in the order of their commits, until they are packed into `events`.
tail = Table(
    "tail",
    metadata,
    Column("lane", Integer, primary_key=True, autoincrement=False),
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("at", BigInteger, nullable=False),
    Column("ref", BigInteger, nullable=False),
    Column("text", Text, nullable=False),
    Column("chunks", Integer, nullable=False),
    sqlite_with_rowid=False,
)

# What each commit added to which session: the order of the feed (see commits.py).
commits = Table(
    "commits",
    metadata,
    Column("position", Key, primary_key=True),
    Column("spans", Text),
    Column("merged", LargeBinary),  # in place of `spans`: those of many commits, up to this one
)

# The sessions that were written anew under another key, by a redaction or a large import.
rekeyed = Table(
    "rekeyed",
    metadata,
    Column("old", Key, primary_key=True, autoincrement=False),
    Column("session", BigInteger, nullable=False),
)

# Projections.

states = Table(
    "states",
    metadata,
    Column("session", Key, primary_key=True, autoincrement=False),
    Column("body", Text, nullable=False),
)

# An entity as it stood at `last_seq`. While it is `open`, the log has more of its chunks.
# Questions and errors have rows too, so that they can be searched for, but are no entities.
entities = Table(
    "entities",
    metadata,
    Column("key", Key, primary_key=True, autoincrement=False),
    Column("session", BigInteger, nullable=False),
    Column("child", Text, nullable=False),
    Column("type", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("turn", Integer),
    Column("last_seq", BigInteger, nullable=False),
    Column("at", BigInteger, nullable=False),
    Column("updated_at", BigInteger, nullable=False),
    Column("open", Boolean, nullable=False),
    Column("status", Text),
    Column("body", Text, nullable=False),  # less the content or output if `text` is all of it
    Column("text", Text),
    # The event that has the large fields which `body` lacks, and its size.
    Column("source", BigInteger),
    Column("source_bytes", BigInteger),
    Column("audit", Text),  # see conversation/audit.py
    Index("entities_by_id", "id", "session"),
    _partial("entities_open", IS_OPEN, "session"),
    _partial("entities_unfinished", IS_UNFINISHED, "session"),
)

_HAS_KEY = text("idempotency_key IS NOT NULL")
turns = Table(
    "turns",
    metadata,
    Column("session", BigInteger, primary_key=True),
    Column("turn", Integer, primary_key=True),
    Column("message_id", Text, nullable=False),
    Column("actor", Text),
    Column("idempotency_key", Text),  # as JSON, which can hold NUL
    Column("first_seq", BigInteger, nullable=False),
    Column("last_seq", BigInteger),
    Column("started_at", BigInteger, nullable=False),
    Column("ended_at", BigInteger),
    Column("stop_reason", Text),
    Column("error", Text),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("context_used", BigInteger),
    Column("context_size", BigInteger),
    Column("total_cost", Double),  # of the whole session so far
    Column("currency", Text),
    Column("chain", LargeBinary),
    Column("agent", Text),
    Column("interrupted", Boolean, nullable=False, server_default=false()),
    Column("cost", Double),
    Column("total_tokens", BigInteger),
    Column("cached_tokens", BigInteger),
    Column("cache_write_tokens", BigInteger),
    Column("model", Text),  # the one that had the most tokens
    Column("models", Text),  # the tokens of each as JSON, if there are several
    Column("rewound", BigInteger),  # the event that dropped it from the conversation
    Index("turns_by_message", "message_id"),
    _partial("turns_by_key", _HAS_KEY, "session", "idempotency_key"),
    sqlite_with_rowid=False,
)

permissions = Table(
    "permissions",
    metadata,
    Column("session", BigInteger, primary_key=True),
    Column("ask_id", Text, primary_key=True),
    Column("seq", BigInteger, nullable=False),
    Column("turn", Integer),
    Column("title", Text),
    Column("tool_call_id", Text),
    Column("asked_at", BigInteger, nullable=False),
    Column("outcome", Text),  # the chosen option's kind, or "cancelled"
    Column("option_id", Text),
    Column("decided_by", Text),
    Column("decided_at", BigInteger),
    Column("rule", Text),  # what an "always allow" is taken to cover
)

PROJECTIONS: Final = (states, entities, turns, permissions)

# The sessions whose projections an earlier format wrote, until they have been rebuilt.
stale = Table("stale", metadata, Column("session", Key, primary_key=True, autoincrement=False))

# The entities whose text is not yet all in the full-text index. A search reads them instead.
unindexed = Table(
    "unindexed",
    metadata,
    Column("key", Key, primary_key=True, autoincrement=False),
    Column("version", BigInteger, nullable=False),  # tells one text of it from the next
    Column("done", BigInteger, nullable=False),  # characters
)

# Coordination between processes. None of it is history.

hosts = Table(
    "hosts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("beat", BigInteger, nullable=False),
    Column("info", Text, nullable=False),
)

presence = Table(
    "presence",
    metadata,
    Column("session", BigInteger, primary_key=True),
    Column("host", Text, primary_key=True),
    Column("clients", Integer, nullable=False),
    Column("passed", Text, nullable=False),  # asks that none of these clients will answer
    Column("offers", Text),  # the features that they lend to the session's backend
    sqlite_with_rowid=False,
)

inbox = Table(
    "inbox",
    metadata,
    Column("id", Key, primary_key=True),
    Column("session", BigInteger, nullable=False),
    Column("sender", Text, nullable=False),
    Column("command", Text, nullable=False),
    Column("reply", Text),
    sqlite_autoincrement=True,
)

# Keys whose rows have no session: an import that is under way, or an erasure.
detached = Table(
    "detached",
    metadata,
    Column("session", Key, primary_key=True, autoincrement=False),
    Column("worker", Text, nullable=False),  # holds a lock, as a host does
)

# Records that outlive sessions.

tokens = Table(
    "tokens",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("revoked_at", BigInteger),
)

# The sessions of wrapped agents that the log has or once had, so that none is adopted twice.
agent_sessions = Table(
    "agent_sessions",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("agent", Text, primary_key=True),
    Column("agent_session_id", Text, primary_key=True),
    Column("seq", BigInteger, nullable=False),  # of the last event that names it
    Index("agent_sessions_by_agent", "agent", "agent_session_id"),
    sqlite_with_rowid=False,
)

purges = Table(
    "purges",
    metadata,
    Column("id", Key, primary_key=True),
    Column("session_id", Text, nullable=False),
    Column("events", BigInteger, nullable=False),
    Column("chain", LargeBinary, nullable=False),
    Column("actor", Text),
    Column("purged_at", BigInteger, nullable=False),
)
