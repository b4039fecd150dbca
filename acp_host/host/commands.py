"""What a session's owner does for a client, whichever process that client is connected to.

A command is JSON, because it may travel through the inbox. It adds events and leaves waiting for
their commit to its caller, so that an inbox reply goes into the same commit.
"""

from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import TYPE_CHECKING, Final

from acp_host.codec import Json, dumps
from acp_host.conversation.config import check_value, config_update, with_values
from acp_host.conversation.events import Fact
from acp_host.conversation.state import State
from acp_host.host.backend import Backend
from acp_host.protocol import errors, from_v1
from acp_host.protocol.errors import RpcError
from acp_host.store import sessions
from acp_host.store.errors import StoreError

if TYPE_CHECKING:
    from acp_host.host.attachment import Attachment
    from acp_host.host.runner import Runner

MAX_HELD: Final = 100
MAX_HELD_BYTES: Final = 128 * 1024 * 1024


def call_interrupted() -> RpcError:
    return RpcError(errors.INTERNAL_ERROR, "The session changed hands during this call")


async def run(runner: "Runner", command: Json, origin: "Attachment | None") -> Json:
    await runner.settled()
    return await _COMMANDS[command["verb"]](runner, command, origin) or {}


def outage_error(cause: StoreError) -> RpcError:
    return RpcError(
        errors.INTERNAL_ERROR, f"The turn could not be saved, so it was stopped: {cause}"
    )


def _declared(backend: Backend) -> str:
    declaration = [backend.name, [*backend.config_options], [*backend.commands]]
    return sha256(dumps(declaration)).hexdigest()[:16]


def would_adjust(backend: Backend, state: State, settings: Json) -> bool:
    wanted = settings | {"declared": _declared(backend)}
    return any((state.settings.get(name) or None) != (v or None) for name, v in wanted.items())


def adjust(runner: "Runner", actor: str | None, settings: Json) -> None:
    """Record a client's settings, and this backend's options and commands if they are new."""
    backend, state, journal = runner.live.host.backend, runner.state, runner.journal
    if not would_adjust(backend, state, settings):
        return
    fact = {"sessionUpdate": Fact.SETTINGS, **settings, "declared": _declared(backend)}
    if fact["declared"] == state.settings.get("declared"):
        journal.add(fact, actor)
        return
    # Choices are kept even for options that this backend lacks, for when the other one is back.
    chosen = state.settings.get("chosen", {}) | state.config
    first = {} if state.turns else {"backend": backend.name}
    journal.add(fact | first | {"chosen": chosen}, actor)
    options = with_values(from_v1.config_options([*backend.config_options]), chosen)
    if options != state.config_options:
        journal.add(config_update(options))
    if (commands := from_v1.commands([*backend.commands])) != state.commands:
        journal.add({"sessionUpdate": "available_commands_update", "availableCommands": commands})


async def _adjust(runner: "Runner", command: Json, origin: "Attachment | None") -> None:
    adjust(runner, command["actor"], command["settings"])


async def _prompt(runner: "Runner", command: Json, origin: "Attachment | None") -> Json:
    if key := command.get("key"):
        live = runner.live
        stored = await live.host.store.reading(lambda c: sessions.prompt_with_key(c, live.key, key))
        await runner.settled()
        held = (prompt_id for prompt_id, p in runner.state.held.items() if p["key"] == key)
        if earlier := stored or runner.recent_keys.get(key) or next(held, None):
            return {"promptId": earlier}
    if len(runner.state.held) >= MAX_HELD:
        raise RpcError(errors.OVERLOADED, f"This session already holds {MAX_HELD} prompts")
    prompt = {name: value for name, value in command.items() if name not in ("verb", "actor")}
    waiting = sum(each["size"] for each in runner.state.held.values())
    if waiting and waiting + len(dumps(prompt)) > MAX_HELD_BYTES:
        why = f"A session holds at most {MAX_HELD_BYTES} bytes of prompts"
        raise RpcError(errors.OVERLOADED, why)
    runner.enqueue(prompt, command["actor"])
    return {"promptId": command["promptId"]}


async def _withdraw(runner: "Runner", command: Json, origin: "Attachment | None") -> None:
    runner.drop(command["prompts"], "withdrawn", command["actor"])


async def _cancel(runner: "Runner", command: Json, origin: "Attachment | None") -> None:
    runner.cancel(command["actor"])


async def _answer(runner: "Runner", command: Json, origin: "Attachment | None") -> None:
    runner.questions.answer(command["askId"], command["result"], command["actor"])


async def _configure(runner: "Runner", command: Json, origin: "Attachment | None") -> None:
    for config_id, value in command["values"].items():
        session = await runner.backend_session(origin)
        with errors.as_invalid_params():
            check_value(runner.state.config_options, config_id, value)
        await runner.live.host.backend.configure(session, config_id, value)
        await runner.settled()
        options = with_values(runner.state.config_options, {config_id: value})
        runner.journal.add(config_update(options), command["actor"])


async def _retitle(runner: "Runner", command: Json, origin: "Attachment | None") -> Json:
    title = {"title": command["title"]}
    runner.journal.add({"sessionUpdate": "session_info_update", **title}, command["actor"])
    return title


async def _call(runner: "Runner", command: Json, origin: "Attachment | None") -> Json:
    backend = runner.live.host.backend
    if type(backend).call is Backend.call and type(backend).notified is Backend.notified:
        raise errors.method_not_found(command["method"])
    session = await runner.backend_session(origin)
    hook = backend.notified if command.get("notification") else backend.call
    return {"result": await hook(session, command["method"], command["params"])}


async def _end(runner: "Runner", command: Json, origin: "Attachment | None") -> None:
    fact = _ENDINGS[command["verb"]]
    if fact != Fact.ARCHIVED or runner.state.archived_at is None:
        await runner.wind_down(command["actor"])
        runner.journal.add({"sessionUpdate": fact}, command["actor"])


async def _unarchive(runner: "Runner", command: Json, origin: "Attachment | None") -> None:
    if runner.state.archived_at is not None:
        runner.journal.add({"sessionUpdate": Fact.UNARCHIVED}, command["actor"])


_ENDINGS: Final = {"close": Fact.CLOSED, "archive": Fact.ARCHIVED, "delete": Fact.DELETED}
_COMMANDS: Final[
    dict[str, Callable[["Runner", Json, "Attachment | None"], Awaitable[Json | None]]]
] = {
    "prompt": _prompt,
    "withdraw": _withdraw,
    "cancel": _cancel,
    "answer": _answer,
    "adjust": _adjust,
    "configure": _configure,
    "retitle": _retitle,
    "call": _call,
    "unarchive": _unarchive,
    **dict.fromkeys(_ENDINGS, _end),
}
