"""What can go wrong with storage."""


class StoreError(Exception):
    """The database cannot do what was asked. The message says why."""


class UnavailableError(StoreError):
    """The database is away, full or locked, whatever is asked of it."""


class NoDatabaseError(StoreError):
    """No host has used this location yet."""

    def __init__(self, database: str, message: str) -> None:
        super().__init__(message)
        self.database = database


class UnknownSessionError(StoreError, LookupError):
    def __init__(self, session_id: str) -> None:
        super().__init__(f"There is no session {session_id[:100]!r}")
        self.session_id = session_id


class ConflictError(StoreError):
    """Someone else wrote to the session first, or is running a turn in it. Nothing was written."""
