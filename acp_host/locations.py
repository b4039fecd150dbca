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
