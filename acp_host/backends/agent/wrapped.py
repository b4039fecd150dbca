"""`WrappedAgent`: any program that speaks ACP on its standard input and output."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Final

from acp_host.backends.agent.process import Process
from acp_host.toolkit import Json, Peer, Redactor, locate
from acp_host.wrapping import START_TIMEOUT, AgentBackend, Channel

# Set by a terminal login, so that `acp-host stdio -- AGENT` gives way to the agent itself.
LOGIN_VARIABLE: Final = "ACP_HOST_AGENT_LOGIN"

_LAUNCHER: Final = re.compile(r"(node|npx|bunx?|pnpx|uvx|python[\d.]*|ruby|(ba)?sh)(\.exe|\.cmd)?")
_PACKAGE: Final = re.compile(r"(@?[a-z][a-z\d._/-]{0,99})(@[\w.^~-]+)?")  # and its version


class WrappedAgent(AgentBackend):
    """`command` runs in the environment of the client that it serves.

    It has `start_timeout` seconds to answer `initialize`, and twice that to open a session.
    `terminal_login` says that clients reach this host by a command line that honours
    `LOGIN_VARIABLE`.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        start_timeout: float = START_TIMEOUT,
        terminal_login: bool = False,
    ) -> None:
        if isinstance(command, str | bytes) or not command:
            raise ValueError("An agent's command is a list: the program, then its arguments")
        super().__init__(start_timeout)
        self.identity = self._command = [os.fspath(word) for word in command]
        self._terminal_login = terminal_login

    @property
    def name(self) -> str:
        # No more than the first word: a whole command line given as one word may hold a key.
        program = self._command[0]
        word = program if os.path.exists(program) else next(iter(program.split()), "")
        return os.path.basename(word).partition("=")[0] or "agent"

    @property
    def nameless(self) -> tuple[str, ...]:
        """A launcher starts many agents, so its script or package tells them apart."""
        given = next((word for word in self._command[1:] if not word.startswith("-")), "")
        if _LAUNCHER.fullmatch(self.name):
            if os.path.isfile(given):
                return os.path.basename(given), self.name
            if package := _PACKAGE.fullmatch(given):
                return package[1], self.name
        return (self.name,)

    async def open_channel(self, peer: Peer | None, redactor: Redactor) -> Channel:
        return await Process.start(self._command, _environment(peer), redactor)

    def auth_method(self, peer: Peer, method: Json) -> Json | None:
        if method.get("type") == "terminal" and self._terminal_login and peer.caller.local:
            marker = {"name": LOGIN_VARIABLE, "value": "1"}
            return method | {"env": [*(method.get("env") or ()), marker]}
        return super().auth_method(peer, method)

    def revision(self, peer: Peer) -> object:
        """As far as can be seen from outside: its files, and its environment."""
        env = _environment(peer)
        words = [locate(self._command[0], env) or "", *self._command[1:]]
        files = [os.stat(word) for word in words if os.path.isfile(word)]
        versions = [(file.st_ino, file.st_mtime_ns, file.st_size) for file in files]
        return versions, sorted(env.items())


def _environment(peer: Peer | None) -> Mapping[str, str]:
    return peer.caller.env if peer else os.environ
