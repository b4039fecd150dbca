"""Asking background hosts how they are, and to stop."""

import platform
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Final

from acp_host.codec import Json, loads
from acp_host.transports import relay

_STOP_TIMEOUT: Final = 30.0


def socket_of(host: Json) -> str | None:
    """Where a host from the database's list listens, if it is a background one on this machine."""
    return host.get("socket") if host["machine"] == platform.node() else None


def all_sockets() -> list[str]:
    """Those of this user's background hosts, whatever their databases."""
    return sorted(map(str, Path(relay.socket_folder()).glob(f"*{relay.SOCKET_SUFFIX}")))


def describe(socket: str) -> Json | None:
    """None if it does not answer."""
    with suppress(OSError):
        link, answer = relay.greet(socket, relay.DESCRIBE)
        link.close()
        description: Json = loads(answer)
        return description
    return None


def stop(sockets: Iterable[str]) -> tuple[int, list[str]]:
    """Stop hosts and wait for their processes to end. Returns how many did, and those stuck."""
    stopping, stuck = {}, []
    with ExitStack() as links:
        # All are told first, so that none takes over the work that another is ending.
        for socket in sockets:
            try:
                stopping[socket] = links.enter_context(closing(relay.greet(socket, relay.STOP)[0]))
            except FileNotFoundError, ConnectionError:
                pass  # it has ended, or is about to
            except OSError:
                stuck.append(socket)
        for socket, link in stopping.items():
            link.settimeout(_STOP_TIMEOUT)
            try:
                link.recv(1)
            except TimeoutError:
                stuck.append(socket)
    return len(stopping.keys() - stuck), stuck


@contextmanager
def awake(host: Json) -> Iterator[None]:
    """An idle background host follows the database only while it has an editor, so be one."""
    socket = socket_of(host)
    with closing(relay.greet(socket, relay.attach_greeting())[0]) if socket else nullcontext():
        yield
