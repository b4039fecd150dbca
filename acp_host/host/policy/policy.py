"""`Policy`: what answers permission requests, and the modes that it permits."""

import os
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

from acp_host.codec import Json, storable
from acp_host.conversation import asks
from acp_host.conversation.events import objects
from acp_host.host.api import hooks
from acp_host.host.policy import file
from acp_host.host.policy.rules import ACTIONS, PermissionRequest, deciding
from acp_host.protocol.errors import INVALID_PARAMS, RpcError
from acp_host.tasks import logger

Decide = Callable[[PermissionRequest], str | Awaitable[str | None] | None]
Source = str | os.PathLike[str] | Decide

# The modes in which the agents that we know ask as much as they ever do.
ASKING_MODES: Final = ("ask", "default", "read-only", "build", "plan")


class Decision(NamedTuple):
    result: Json
    actor: str


class Policy:
    """`source` is a TOML file, or a function that returns "allow", "deny", or "ask" or None.

    `modes` are those that users may choose, besides the ones that ask.
    """

    def __init__(self, source: Source, *, modes: Iterable[str] = ()) -> None:
        self._modes = [*ASKING_MODES, *([modes] if isinstance(modes, str) else modes)]
        self._function = source if callable(source) else None
        if not callable(source):
            self._rules, permitted = file.read(Path(source).expanduser())
            self._modes += permitted

    async def decide(self, request: PermissionRequest) -> Decision | None:
        """None leaves it to a person."""
        try:
            action, name = await self._action(request)
        except Exception:
            logger.exception("The policy failed, so it denies")
            action, name = "deny", "failed"
        actor = f"policy: {storable(name):.100}"
        if action == "deny":
            return Decision(asks.refusal(asks.PERMISSION, request.params), actor)
        option = action == "allow" and asks.option_of_kind(request.params, "allow_once")
        return Decision(asks.selection(option), actor) if option else None

    async def _action(self, request: PermissionRequest) -> tuple[str, str]:
        if self._function is None:
            rule = await hooks.call(partial(deciding, self._rules), request)
            return (rule.action, rule.name) if rule else ("ask", "")
        action = await hooks.call(self._function, request)
        if action not in (*ACTIONS, None):
            raise ValueError(f"A policy returns allow, deny, ask or None, not {action!r:.100}")
        return action or "ask", getattr(self._function, "__name__", type(self._function).__name__)

    def permits(self, mode: object) -> bool:
        return mode in self._modes

    def check_mode(self, mode: object) -> None:
        if not self.permits(mode):
            raise RpcError(INVALID_PARAMS, f"This host's policy does not permit the mode {mode!r}")

    def fallback(self, offered: Iterable[object]) -> str | None:
        return next(
            iter(sorted(filter(self.permits, map(str, offered)), key=self._modes.index)), None
        )


def without_always(params: Json) -> Json:
    """After an "always" the agent would stop asking, and so the policy would see nothing."""
    if not asks.option_of_kind(params, "allow_once"):
        return params
    kept = [each for each in objects(params["options"]) if each.get("kind") != "allow_always"]
    return params | {"options": kept}
