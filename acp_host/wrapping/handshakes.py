"""An agent's last answer to `initialize`, kept on disk so that a replay waits for no process."""

from contextlib import suppress
from hashlib import sha256

from acp_host.codec import Json, dumps, loads
from acp_host.locations import cache_directory, write_privately
from acp_host.protocol.capabilities import Capabilities, Client
from acp_host.wrapping.instance import read_handshake


class KeptHandshake:
    def __init__(self, identity: object, revision: object, client: Client) -> None:
        name = _digest(identity, client.name, client.version)
        self._path = cache_directory() / "agents" / f"{name}.json"
        self._fingerprint = _digest(revision, client.as_params(client.version))

    def read(self, nameless: tuple[str, ...]) -> tuple[Capabilities | None, bool]:
        """The answer, and whether the agent would still give it."""
        try:
            kept = loads(self._path.read_bytes())
            answer = read_handshake(dict(kept["result"]), nameless)
            return answer, kept["fingerprint"] == self._fingerprint
        except OSError, ValueError, KeyError, TypeError:
            return None, False

    def write(self, result: Json) -> None:
        with suppress(OSError, TypeError):  # then the agent is asked again next time
            write_privately(self._path, dumps({"fingerprint": self._fingerprint, "result": result}))


def _digest(*parts: object) -> str:
    return sha256(ascii(parts).encode()).hexdigest()[:32]
