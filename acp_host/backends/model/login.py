"""`--backend model`: the models and keys that `acp-host login` has saved."""

import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Final

import platformdirs
from pydantic import BaseModel, ValidationError

from acp_host.backends.errors import SpecError
from acp_host.backends.model.backend import ModelBackend, check_installed
from acp_host.backends.model.resources import Resources
from acp_host.toolkit import (
    AUTH_REQUIRED,
    Capabilities,
    Json,
    Peer,
    RpcError,
    Session,
    config_update,
    with_values,
    write_privately,
)

_MISSING: Final = "No model is set up. Log in from your editor, or run `acp-host login`"
_LABEL: Final = "Choose a model and enter its key"


def login_file() -> Path:
    return platformdirs.user_config_path("acp-host", appauthor=False) / "login.json"


class Saved(BaseModel):
    models: list[str] = []  # the first is the default
    env: dict[str, str] = {}  # each provider's key and address

    @classmethod
    def load(cls) -> Saved:
        """Raises ValueError if the file is damaged."""
        try:
            return cls.model_validate_json(login_file().read_text("utf-8-sig"))
        except FileNotFoundError:
            return cls()
        except OSError, UnicodeDecodeError, ValidationError:  # which would quote the key
            raise ValueError(f"Cannot read {login_file()}. Mend it, or delete it") from None

    def save(self) -> None:
        write_privately(login_file(), self.model_dump_json(indent=2).encode())


class LoggedIn(ModelBackend):
    """It looks at the file again for each session, as a login happens in another process."""

    may_lack_models = True

    def __init__(self) -> None:
        check_installed()
        super().__init__()
        self._saved = Saved()
        self._refresh()

    def _refresh(self) -> str | None:
        """Returns why no session can open."""
        try:
            self._saved = Saved.load()
            self.offer(self._saved.models)
        except (ValueError, SpecError) as error:
            return str(error)
        return None if self.models else _MISSING

    def _check(self) -> None:
        if why := self._refresh():
            raise RpcError(AUTH_REQUIRED, why)

    def environment(self, given: Mapping[str, str]) -> Mapping[str, str]:
        """A saved key goes only to the address that was saved with it."""
        return {**given, **self._saved.env}

    async def initialize(self, peer: Peer) -> Capabilities:
        self._refresh()
        in_terminal: Json = {
            "type": "terminal",
            "methodId": "login",
            "name": _LABEL,
            "args": ["--login"],
        }
        if peer.client.meta.get("terminal-auth"):
            own = {"command": sys.executable, "args": ["-P", "-m", "acp_host", "login"]}
            in_terminal["_meta"] = {"terminal-auth": own | {"label": _LABEL}}
        saved = {
            "type": "agent",
            "methodId": "saved",
            "name": "Use what `acp-host login` has saved",
        }
        return replace(self.capabilities, auth_methods=[in_terminal, saved], logout=True)

    async def login(self, peer: Peer, method_id: str) -> None:
        self._check()

    async def logout(self, peer: Peer) -> None:
        login_file().unlink(missing_ok=True)

    @asynccontextmanager
    async def open(self, session: Session) -> AsyncIterator[Resources]:
        earlier = self.config_options
        self._check()
        if self.config_options != earlier:
            await session.emit(config_update(with_values(self.config_options, session.config)))
        async with super().open(session) as resources:
            yield resources
