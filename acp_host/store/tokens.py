"""Access tokens. Only their digests are kept: 256 random bits need no slow hash."""

import secrets
import time
from collections.abc import Collection
from hashlib import sha256
from typing import Final, Literal, NamedTuple

from sqlalchemy import Connection, insert, select, update

from acp_host.store.database import Database
from acp_host.store.tables import tokens

Role = Literal["user", "auditor", "admin"]

PREFIX: Final = "acph_"  # lets people and secret scanners recognize one
FIRST_NAME: Final = "admin"
_MAX_NAME: Final = 100


class Token(NamedTuple):
    digest: bytes
    name: str  # its holder, who may have several
    role: Role
    created_at: int
    revoked_at: int | None

    @property
    def id(self) -> str:
        """A handle that is safe to show."""
        return self.digest[:6].hex()


_ALL = select(*tokens.c[Token._fields])
_VALID = tokens.c.revoked_at.is_(None)


def digest(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()


def create(conn: Connection, name: str, role: Role = "user") -> str:
    """Make a token and return its secret, which cannot be read again."""
    if not (0 < len(name) <= _MAX_NAME and name.isprintable() and name == name.strip()):
        raise ValueError(f"A name is 1 to {_MAX_NAME} printable characters, with no outer spaces")
    if name.lower().startswith("policy:"):
        raise ValueError('In the log, a name that begins with "policy:" means the policy')
    if PREFIX in name:
        raise ValueError("That looks like a token. Give the name of its holder")
    secret = PREFIX + secrets.token_hex(32)
    conn.execute(insert(tokens).values(Token(digest(secret), name, role, _now(), None)._asdict()))
    return secret


def create_first(database: Database, conn: Connection) -> str | None:
    """Make an admin's token, unless the database has ever had a token."""
    database.lock_schema(conn)  # so that racing first starts take turns
    if conn.execute(_ALL.limit(1)).first():
        return None
    return create(conn, FIRST_NAME, "admin")


def find(conn: Connection, secret: str) -> Token | None:
    """The token with this secret, unless it is revoked."""
    row = conn.execute(_ALL.where(tokens.c.digest == digest(secret), _VALID)).first()
    return None if row is None else Token(*row)


def invalid_among(conn: Connection, given: Collection[str]) -> list[str]:
    by_digest = {digest(secret): secret for secret in given}
    valid = set(conn.scalars(select(tokens.c.digest).where(tokens.c.digest.in_(by_digest), _VALID)))
    return [secret for key, secret in by_digest.items() if key not in valid]


def list_all(conn: Connection) -> list[Token]:
    return [Token(*row) for row in conn.execute(_ALL.order_by(*tokens.c["created_at", "name"]))]


def revoke(conn: Connection, which: str) -> list[Token]:
    """Revoke by holder's name, ID or secret. Returns the tokens that matched, as they were."""
    key = digest(which)
    found = [
        t for t in list_all(conn) if which == t.name or which.lower() == t.id or key == t.digest
    ]
    chosen = tokens.c.digest.in_([token.digest for token in found])
    conn.execute(update(tokens).where(chosen, _VALID).values(revoked_at=_now()))
    return found


def _now() -> int:
    return time.time_ns() // 1_000_000
