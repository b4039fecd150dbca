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


def about_database(kind: str, database: str, name: str = "") -> Path:
    """Where this user keeps something that belongs with a database, but not in it."""
    from hashlib import sha256

    place = database if "://" in database else str(Path(database).resolve())
    return state_directory() / kind / sha256(ascii((place, name)).encode()).hexdigest()[:32]


def viewer_address(database: str) -> Path:
    """Has the address of `acp-host view`, while that runs."""
    return about_database("viewers", database)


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


def is_loopback(name: str | None) -> bool:
    """Whether a host's name or address can only mean this machine."""
    from ipaddress import ip_address

    try:
        return name == "localhost" or ip_address(name or "").is_loopback
    except ValueError:
        return False
