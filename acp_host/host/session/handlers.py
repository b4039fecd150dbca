"""What a session's owner does for a client, whichever process that client is connected to.

A command is JSON, because it may travel through the inbox. It adds events and leaves waiting for
their commit to its caller, so that an inbox reply goes into the same commit.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Final

from acp_host.codec import Json, dumps
from acp_host.conversation.config import check_value, config_update, with_values
from acp_host.conversation.events import Fact, member
from acp_host.host.api.backend import Backend
from acp_host.host.api.relay_session import RelaySession, relayed
from acp_host.host.session import belonging
from acp_host.host.session.runner import Runner
from acp_host.host.session.shared import Subscriber
from acp_host.protocol import errors
from acp_host.protocol.errors import RpcError
from acp_host.protocol.to_v1 import omit
from acp_host.store import coordination, sessions
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.journal import new_id

STEER: Final = "_session/steering"
MAX_HELD: Final = 100
MAX_HELD_BYTES: Final = 128 * 1024 * 1024


def call_interrupted() -> RpcError:
    return RpcError(errors.INTERNAL_ERROR, "The session changed hands during this call")


async def run(runner: Runner, command: Json, origin: Subscriber | None) -> Json:
    await runner.settled()
    return await _COMMANDS[command["verb"]](runner, command, origin) or {}


def take_from_inbox(runner: Runner, inbox: dict[int, Json]) -> None:
    """Start the commands that other processes have left since the last look."""
    for command_id, command in inbox.items():
        if command_id not in runner.commands_taken and not runner.stopped:
            runner.commands_taken.add(command_id)
            runner.spawn(_run_and_reply(runner, command_id, command))


async def _run_and_reply(runner: Runner, command_id: int, command: Json) -> None:
    reply: Json
    try:
        # Any other command takes effect in the same commit as its reply, so never twice.
        if command["verb"] == "call" and not await runner.shared.store.writing(
            lambda conn: coordination.start_call(conn, command_id)
        ):
            raise call_interrupted()
        reply = {"result": await run(runner, command, None)}
    except UnknownSessionError:
        reply = {"unknown": True}
    except StoreError:
        raise
    except Exception as error:
        reply = {"error": RpcError.describing(error).as_json()}
    runner.journal.reply(command_id, reply)
    await runner.journal.flush()
    runner.shared.wake()


async def _adjust(runner: Runner, command: Json, origin: Subscriber | None) -> None:
    belonging.adjust(runner.journal, runner.backend, command["actor"], command["settings"])


async def _prepare(runner: Runner, command: Json, origin: Subscriber | None) -> None:
    runner.prepare(origin)


async def _catch_up(runner: Runner, command: Json, origin: Subscriber | None) -> None:
    await runner.backend_session(origin, "catch_up")


async def _prompt(runner: Runner, command: Json, origin: Subscriber | None) -> Json:
    if key := command.get("key"):
        stored = await runner.services.read(lambda c, s: sessions.prompt_with_key(c, s, key))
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


async def _withdraw(runner: Runner, command: Json, origin: Subscriber | None) -> None:
    runner.drop(command["prompts"], "withdrawn", command["actor"])


async def _cancel(runner: Runner, command: Json, origin: Subscriber | None) -> None:
    runner.cancel(command["actor"])
    if not runner.turn:
        runner.services.report_state()
    # Even with no turn: the agent may be at work that nothing has told the host of.
    if isinstance(session := runner.lifetime.session, RelaySession):
        await runner.backend.notified(session, "session/cancel", command.get("extra", {}))


async def _answer(runner: Runner, command: Json, origin: Subscriber | None) -> None:
    runner.services.questions.answer(command["askId"], command["result"], command["actor"])


async def _configure(runner: Runner, command: Json, origin: Subscriber | None) -> Json:
    backend, result = runner.backend, Json()
    # Only a prompt hands a session over. Until then its options are the other backend's.
    is_foreign = origin and not await belonging.belongs(runner.shared, origin.peer.backend_names)
    for config_id, value in command["values"].items():
        session = None if is_foreign else await runner.backend_session(origin)
        if session and backend.relays:
            params = {**command.get("extra", {}), "configId": config_id, "value": value}
            result = await backend.call(session, "session/set_config_option", params)
            await runner.settled()
            options = result.pop("configOptions")
        else:
            with errors.as_invalid_params():
                check_value(runner.state.config_options, config_id, value)
            if session:
                await backend.configure(session, config_id, value)
            await runner.settled()
            options = with_values(runner.state.config_options, {config_id: value})
        runner.journal.add(config_update(options), command["actor"])
    return result


async def _retitle(runner: Runner, command: Json, origin: Subscriber | None) -> Json:
    title = {"title": command["title"]}
    runner.journal.add({"sessionUpdate": "session_info_update", **title}, command["actor"])
    return title


async def _call(runner: Runner, command: Json, origin: Subscriber | None) -> Json:
    backend, method, params = runner.backend, command["method"], command["params"]
    if type(backend).call is Backend.call and type(backend).notified is Backend.notified:
        raise errors.method_not_found(method)
    if "prompt" in command:
        return {"result": await _steer(runner, command, origin)}
    session = await runner.backend_session(origin)
    hook = backend.notified if command.get("notification") else backend.call
    if not isinstance(session, RelaySession):
        return {"result": await hook(session, method, params)}
    fact = relayed("agent", method, params=omit(params, "sessionId"))
    runner.journal.add(fact, command["actor"])
    await runner.journal.flush()
    try:
        result = await hook(session, method, params)
    except RpcError as error:
        session.record("client", method, error=error.as_json())
        raise
    if not command.get("notification"):
        session.record("client", method, result=result)
    return {"result": result}


async def _steer(runner: Runner, command: Json, origin: Subscriber | None) -> Any:
    """Words for the running turn. With none, they are a prompt, so the host knows of every turn."""
    params, prompt, actor = command["params"], command["prompt"], command["actor"]
    result = {"outcome": "promptRequired", "reason": "noRunningTurn"}
    if runner.turn and (session := runner.lifetime.session):
        said = {"sessionUpdate": "user_message", "content": prompt["prompt"]}
        runner.journal.add(said | {"messageId": prompt["promptId"]}, actor)
        await runner.journal.flush()
        meta = (params.get("_meta") or {}) | {"steering": {"idleBehavior": "promptRequired"}}
        try:
            result = await runner.backend.call(session, STEER, params | {"_meta": meta})
        except RpcError as error:
            await session.tell(f"The agent did not take that message: {error.message}")
            raise
        if member(result, "outcome") != "promptRequired":
            return result
        await session.tell("The turn was over before the agent could take that message.")
        prompt = prompt | {"promptId": new_id("msg")}
    if member(params, "_meta", "steering", "idleBehavior") == "promptRequired":
        return result
    await _prompt(runner, prompt | {"actor": actor}, origin)
    return {"outcome": "startedNewTurn"}


async def _end(runner: Runner, command: Json, origin: Subscriber | None) -> None:
    fact = _ENDINGS[command["verb"]]
    if fact != Fact.ARCHIVED or runner.state.archived_at is None:
        await runner.wind_down(command["actor"])
        runner.journal.add({"sessionUpdate": fact}, command["actor"])


async def _unarchive(runner: Runner, command: Json, origin: Subscriber | None) -> None:
    if runner.state.archived_at is not None:
        runner.journal.add({"sessionUpdate": Fact.UNARCHIVED}, command["actor"])


_ENDINGS: Final = {"close": Fact.CLOSED, "archive": Fact.ARCHIVED, "delete": Fact.DELETED}
_COMMANDS: Final[dict[str, Callable[[Runner, Json, Subscriber | None], Awaitable[Json | None]]]] = {
    "prompt": _prompt,
    "withdraw": _withdraw,
    "cancel": _cancel,
    "answer": _answer,
    "adjust": _adjust,
    "prepare": _prepare,
    "catch_up": _catch_up,
    "configure": _configure,
    "retitle": _retitle,
    "call": _call,
    "unarchive": _unarchive,
    **dict.fromkeys(_ENDINGS, _end),
}
