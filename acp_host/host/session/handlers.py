"""How a session's owner carries out each command, whichever process its client is connected to.

A handler adds events and leaves waiting for their commit to its caller, so that a reply in the
inbox goes into the same commit.
"""

from functools import partial
from typing import Any

from acp_host.codec import Json
from acp_host.conversation import commands, queue, rewinds
from acp_host.conversation.events import Fact
from acp_host.host.api.backend import Backend
from acp_host.host.api.containment import contained
from acp_host.host.api.relay_session import RelaySession, relayed
from acp_host.host.api.secrets import described
from acp_host.host.session import belonging, configuring
from acp_host.host.session.runner import Runner
from acp_host.host.session.shared import Subscriber
from acp_host.protocol import errors
from acp_host.protocol.errors import RpcError
from acp_host.protocol.to_v1 import omit
from acp_host.store import coordination, sessions
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.queries import rewinding


def call_interrupted() -> RpcError:
    return RpcError(errors.INTERNAL_ERROR, "The session changed hands during this call")


async def run(
    runner: Runner, command: commands.Command, actor: str, origin: Subscriber | None
) -> Json:
    await runner.ready()
    journal = runner.journal
    match command:
        case commands.Prompt():
            return await _prompt(runner, command, actor)
        case commands.Withdraw(prompt_ids):
            too_late = runner.turn.offered if runner.turn else ()
            in_time = (each for each in prompt_ids if each not in too_late)
            journal.add_all(dropped := queue.drops(runner.state, in_time, "withdrawn", actor))
            return {"withdrawn": bool(dropped)}
        case commands.Cancel(turn=int(meant)) if meant != runner.state.turns:
            return {"late": True}
        case commands.Cancel(extra):
            runner.cancel(actor)
            # Even with no turn: the agent may be at work that nothing has told the host of.
            if isinstance(session := runner.lifetime.session, RelaySession):
                await runner.backend.notified(session, "session/cancel", extra)
        case commands.Answer():
            runner.attendance.reset()
            return {"late": not runner.questions.answer(command, actor)}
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
        case commands.Rewind(prompt_id):
            return await _rewind(runner, prompt_id, actor)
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
        reply = {"error": described(error).as_json()}
    runner.journal.reply(command_id, reply)
    await runner.journal.flush()
    runner.shared.wake()


async def _prompt(runner: Runner, command: commands.Prompt, actor: str) -> Json:
    """Returns its `promptId`, or that of the one which it repeats, and whether it `steers`."""
    prompt_id = None
    if key := command.prompt.get("key"):
        stored = await runner.services.read(lambda c, s: sessions.prompt_with_key(c, s, key))
        await runner.ready()
        prompt_id = (
            stored or runner.services.recent_keys.get(key) or queue.held_with_key(runner.state, key)
        )
    if not prompt_id:
        if command.needs_turn and not runner.is_working:
            return {"promptId": None}
        if why := queue.refusal(runner.state, command.prompt):
            raise RpcError(errors.OVERLOADED, why)
        runner.attendance.reset()
        runner.enqueue(command, actor)
        prompt_id = command.prompt["promptId"]
    held = runner.state.held.get(prompt_id)
    is_retry = prompt_id != command.prompt["promptId"]
    return {"promptId": prompt_id, "steers": held["steer"] if held else is_retry}


async def _rewind(runner: Runner, prompt_id: str, actor: str) -> Json:
    """Returns the `reason` why it cannot be done, or the dropped `prompt` and changed `files`."""
    while not (reason := rewinds.refusal(runner.state)):
        state = runner.state.copy()
        await runner.journal.flush()
        with errors.as_invalid_params():
            plan = await runner.services.read(
                partial(rewinding.plan, state=state, prompt_id=prompt_id, actor=actor)
            )
        await runner.ready()
        now = runner.state
        if (now.turns, now.rewinds, now.busy) == (state.turns, state.rewinds, False):
            runner.journal.add_all(plan.drafts)
            return {"prompt": plan.prompt, "files": plan.files}
    return {"reason": reason}


async def _configure(
    runner: Runner, command: commands.Configure, actor: str, origin: Subscriber | None
) -> Json:
    result = Json()
    # Only a prompt hands a session over. Until then its options are the other backend's.
    is_foreign = origin and not await belonging.belongs(runner.shared, origin.peer.backend_names)
    for config_id, value in command.values.items():
        session = None if is_foreign else await runner.backend_session(origin)
        params = {**command.extra, "configId": config_id, "value": value}
        result = await configuring.choose(
            runner.node, runner.journal, session, params, actor, runner.ready
        )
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
