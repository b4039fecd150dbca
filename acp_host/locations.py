"""Where things are kept by default."""

from pathlib import Path


def default_database() -> Path:
    import platformdirs

    return platformdirs.user_data_path("acp-host", appauthor=False) / "sessions.db"


def cache_directory() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("acp-host", appauthor=False)


def default_log() -> Path:
    import platformdirs

    return platformdirs.user_log_path("acp-host", appauthor=False) / "host.log"


def state_directory() -> Path:
    import platformdirs

    return platformdirs.user_state_path("acp-host", appauthor=False)


def write_privately(path: Path, data: bytes) -> None:
    """Replace a file in one step, with one that only this user can read."""
    from tempfile import NamedTemporaryFile

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(data)
    Path(file.name).replace(path)


def is_postgres(location: str) -> bool:
    """Whether a database is named by a PostgreSQL URL, or by libpq's `keyword=value` pairs."""
    import re

    keywords = "host|hostaddr|port|dbname|user|password|service|sslmode"
    return bool(re.match(rf"postgres(ql)?(\+\w+)?://|\s*({keywords})\s*=", location, re.IGNORECASE))
