"""How a session's owner carries out each command, whichever process its client is connected to.

A handler adds events and leaves waiting for their commit to its caller, so that a reply in the
inbox goes into the same commit.
"""

from typing import Any

from acp_host.codec import Json
from acp_host.conversation import commands, queue
from acp_host.conversation.config import check_value, config_update, with_values
from acp_host.conversation.events import Fact, member
from acp_host.host.api.backend import Backend
from acp_host.host.api.containment import contained
from acp_host.host.api.relay_session import RelaySession, relayed
from acp_host.host.session import belonging
from acp_host.host.session.runner import Runner
from acp_host.host.session.shared import Subscriber
from acp_host.protocol import errors
from acp_host.protocol.errors import RpcError
from acp_host.protocol.requests import STEER
from acp_host.protocol.to_v1 import omit
from acp_host.store import coordination, sessions
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.journal import new_id


def call_interrupted() -> RpcError:
    return RpcError(errors.INTERNAL_ERROR, "The session changed hands during this call")


async def run(
    runner: Runner, command: commands.Command, actor: str, origin: Subscriber | None
) -> Json:
    await runner.ready()
    journal = runner.journal
    match command:
        case commands.Prompt():
            return {"promptId": await _prompt(runner, command, actor)}
        case commands.Withdraw(prompt_ids):
            journal.add_all(queue.drops(runner.state, prompt_ids, "withdrawn", actor))
        case commands.Cancel(extra):
            runner.cancel(actor)
            # Even with no turn: the agent may be at work that nothing has told the host of.
            if isinstance(session := runner.lifetime.session, RelaySession):
                await runner.backend.notified(session, "session/cancel", extra)
        case commands.Answer():
            runner.questions.answer(command, actor)
        case commands.Adjust(settings):
            belonging.adjust(journal, runner.backend, actor, settings)
        case commands.Prepare():
            runner.prepare(origin)
        case commands.CatchUp():
            await runner.backend_session(origin, "catch_up")
        case commands.Configure():
            return await _configure(runner, command, actor, origin)
        case commands.Retitle(title):
            journal.add({"sessionUpdate": "session_info_update", "title": title}, actor)
            return {"title": title}
        case commands.Steer():
            return {"result": await _steer(runner, command, actor)}
        case commands.Forward():
            return {"result": await _forward(runner, command, actor, origin)}
        case commands.Close():
            await runner.close(actor, Fact.CLOSED)
        case commands.Delete():
            await runner.close(actor, Fact.DELETED)
        case commands.Archive() if runner.state.archived_at is None:
            await runner.close(actor, Fact.ARCHIVED)
        case commands.Unarchive() if runner.state.archived_at is not None:
            journal.add({"sessionUpdate": Fact.UNARCHIVED}, actor)
    return {}


def take_from_inbox(runner: Runner, inbox: dict[int, Json]) -> None:
    """Start the commands that other processes have left since the last look."""
    for command_id, posted in inbox.items():
        if command_id not in runner.commands_taken and not runner.phase.is_final:
            runner.commands_taken.add(command_id)
            runner.spawn(_run_and_reply(runner, command_id, posted))


async def _run_and_reply(runner: Runner, command_id: int, posted: Json) -> None:
    reply: Json
    try:
        if posted == coordination.STARTED:
            raise call_interrupted()
        command, actor = commands.from_json(posted)
        # Any other command takes effect in the same commit as its reply, so never twice.
        if isinstance(command, commands.Forward) and not await runner.store.writing(
            lambda conn: coordination.start_call(conn, command_id)
        ):
            raise call_interrupted()
        with contained():
            reply = {"result": await run(runner, command, actor, None)}
    except UnknownSessionError:
        reply = {"unknown": True}
    except StoreError:
        raise
    except Exception as error:
        reply = {"error": RpcError.describing(error).as_json()}
    runner.journal.reply(command_id, reply)
    await runner.journal.flush()
    runner.shared.wake()


async def _prompt(runner: Runner, command: commands.Prompt, actor: str) -> str:
    """Returns the prompt's ID, or that of the earlier one which it repeats."""
    if key := command.prompt.get("key"):
        stored = await runner.services.read(lambda c, s: sessions.prompt_with_key(c, s, key))
        await runner.ready()
        if first := stored or runner.recent_keys.get(key) or queue.held_with_key(runner.state, key):
            return first
    if why := queue.refusal(runner.state, command.prompt):
        raise RpcError(errors.OVERLOADED, why)
    runner.enqueue(command, actor)
    return command.prompt["promptId"]


async def _configure(
    runner: Runner, command: commands.Configure, actor: str, origin: Subscriber | None
) -> Json:
    backend, result = runner.backend, Json()
    # Only a prompt hands a session over. Until then its options are the other backend's.
    is_foreign = origin and not await belonging.belongs(runner.shared, origin.peer.backend_names)
    for config_id, value in command.values.items():
        session = None if is_foreign else await runner.backend_session(origin)
        if session and backend.relays:
            params = {**command.extra, "configId": config_id, "value": value}
            runner.journal.chooser = actor
            try:
                result = await backend.call(session, "session/set_config_option", params)
            finally:
                runner.journal.chooser = None
            await runner.ready()
            options = result.pop("configOptions")
        else:
            with errors.as_invalid_params():
                check_value(runner.state.config_options, config_id, value)
            if session:
                await backend.configure(session, config_id, value)
            await runner.ready()
            options = with_values(runner.state.config_options, {config_id: value})
        runner.journal.add(config_update(options), actor)
    return result


async def _forward(
    runner: Runner, command: commands.Forward, actor: str, origin: Subscriber | None
) -> Any:
    backend, method, params = runner.backend, command.method, command.params
    if type(backend).call is Backend.call and type(backend).notified is Backend.notified:
        raise errors.method_not_found(method)
    session = await runner.backend_session(origin)
    hook = backend.notified if command.notification else backend.call
    if not isinstance(session, RelaySession):
        return await hook(session, method, params)
    runner.journal.add(relayed("agent", method, params=omit(params, "sessionId")), actor)
    await runner.journal.flush()
    try:
        result = await hook(session, method, params)
    except RpcError as error:
        session.record("client", method, error=error.as_json())
        raise
    if not command.notification:
        session.record("client", method, result=result)
    return result


async def _steer(runner: Runner, command: commands.Steer, actor: str) -> Any:
    """With no turn to take them, the words are a prompt, so that the host knows of every turn."""
    params, prompt = command.params, command.prompt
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
        prompt = {**prompt, "promptId": new_id("msg")}
    if member(params, "_meta", "steering", "idleBehavior") == "promptRequired":
        return result
    await _prompt(runner, commands.Prompt(prompt), actor)
    return {"outcome": "startedNewTurn"}
