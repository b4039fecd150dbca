"""From what someone gave as a PostgreSQL address to libpq's parameters, and a name to show."""

import re
from typing import Any, Final
from urllib.parse import quote, unquote

from acp_host.store.errors import StoreError

_QUERY: Final = re.compile(r"\?[a-z_]+=|$")


def parameters(address: str) -> dict[str, Any]:
    """Takes a URL, also in SQLAlchemy's forms, or libpq's `host=... dbname=...`."""
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    if match := re.match(r"[\w+]+://(.*)", address, re.DOTALL):
        address = _libpq_url(match[1])
    try:
        return dict(conninfo_to_dict(address))
    except (ProgrammingError, ValueError) as error:
        unknown = re.search(r'invalid URI query parameter: "(\w+)"', str(error))
        # The rest of what libpq says may quote the password.
        cause = f"has the unknown parameter {unknown[1]}" if unknown else "is malformed"
        raise StoreError(f"The PostgreSQL address {cause}") from None


def _libpq_url(rest: str) -> str:
    query = _QUERY.search(rest)
    assert query
    # People paste passwords as they are, so the host begins after the last @.
    credentials, at, place = rest[: query.start()].rpartition("@")
    quoted = ":".join(quote(unquote(part), safe="") for part in credentials.split(":", 1))
    options = re.sub(r"(?<=[?&])ssl=", "sslmode=", rest[query.start() :])  # asyncpg's spelling
    options = re.sub(r"(?<=sslmode=)true", "require", options, flags=re.IGNORECASE)
    # In a query, SQLAlchemy takes + for a space, and libpq refuses a second =.
    options = re.sub(
        r"(?<==)[^&]+", lambda v: v[0].replace("+", "%20").replace("=", "%3D"), options
    )
    return f"postgresql://{quoted}{at}{place}{options}"


def display_name(given: dict[str, Any]) -> str:
    user = f"{given['user']}@" if "user" in given else ""
    host, port, name = (given.get(each, "") for each in ("host", "port", "dbname"))
    if host.startswith("/"):
        return f"postgresql://{user}/{name}?host={host}" + (port and f"&port={port}")
    return f"postgresql://{user}{host}{port and f':{port}'}/{name}"
