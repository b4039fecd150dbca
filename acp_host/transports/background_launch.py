"""Starting a background host, for an editor that found none running."""

import os
import pickle
import select
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Final, NoReturn

from acp_host.transports import relay

if TYPE_CHECKING:
    from acp_host.host.host import Host

_LOG_EXCERPT: Final = 2000
_REQUEST_TIMEOUT: Final = 2.0

# It forks so as to be nobody's child: some editors kill their agent's whole tree.
_HOST_PROGRAM: Final = (
    "import os, sys; os.fork() and os._exit(0); "
    "sys.argv[1] in sys.path or sys.path.insert(0, sys.argv[1]); "
    "from acp_host.transports.background import main; main()"
)


@dataclass(frozen=True, slots=True)
class Plan:
    """What a new host is told. It goes over a socket, as a database's URL can hold a password."""

    make_host: Callable[[], Host]
    idle: float
    log: Path
    needs_directory: bool  # whether the editor's directory has a bearing on the host
    package: str  # the backend's, if it is the user's own
    files: list[str]  # others that it may read only when it starts


class LaunchError(Exception):
    def __init__(self, reason: str, exit_code: int = 1) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


def launch_and_relay(plan: Plan) -> NoReturn:
    """Become the relay to a host that follows the plan, or raise LaunchError."""
    from filelock import FileLock

    try:
        address = relay.addresses()[plan.needs_directory]
        lock = Path(f"{address}.lock")
        with FileLock(lock, mode=0o600):
            try:  # another editor may have won the race
                descriptor = relay.greet(address, relay.attach_greeting())[0].detach()
            except OSError as error:
                if isinstance(error, ConnectionRefusedError):  # its host was killed
                    Path(address).resolve().unlink(missing_ok=True)
                descriptor = _start(plan, address)
            lock.unlink(missing_ok=True)  # whoever comes next finds the host
    except OSError as error:
        raise LaunchError(f"{error}. With --in-process, no background host is needed") from None
    # A fresh interpreter gives back the memory of all that was imported to get here.
    os.set_inheritable(descriptor, True)
    os.execl(sys.executable, sys.executable, "-PS", relay.__file__, str(descriptor), plan.log)


def _start(plan: Plan, address: str) -> int:
    """Returns a connection that the new host has welcomed."""
    plan.log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    link, far_end = socket.socketpair()
    with link, open(plan.log, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as log:
        log_start = os.fstat(log.fileno()).st_size
        with far_end:
            subprocess.run(
                [sys.executable, "-P", "-c", _HOST_PROGRAM, Path(__file__).parents[2]],
                stdin=far_end.fileno(),
                stdout=log,
                stderr=log,
                cwd=None if plan.needs_directory else "/",
                start_new_session=True,
            )
        try:
            link.sendall(relay.frame(pickle.dumps((plan, address))))
            link.sendall(relay.frame(relay.attach_greeting()))
            answer = relay.receive_frame(link)
        except ConnectionError:
            last_words = plan.log.read_bytes()[log_start:][-_LOG_EXCERPT:].decode(errors="replace")
            raise LaunchError(f"It ended at once. See {plan.log}\n{last_words}".strip()) from None
        if answer.startswith(relay.FAILURE):
            raise LaunchError(answer[2:].decode(), exit_code=answer[1])
        return link.detach()


def refuse_first_request(reason: str) -> None:
    """Give the reason as the answer to `initialize`, which is what an editor shows."""
    from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
    from acp_host.protocol.jsonrpc import LineDecoder, Request, error_frame

    decoder = LineDecoder()
    with suppress(OSError):
        while not os.isatty(0) and select.select([0], [], [], _REQUEST_TIMEOUT)[0]:
            data = os.read(0, relay.BUFFER_SIZE)
            for message in decoder.feed(data) if data else decoder.finish():
                if isinstance(message, Request):
                    os.write(1, error_frame(message.id, RpcError(INTERNAL_ERROR, reason)))
                    return
            if not data:
                return
