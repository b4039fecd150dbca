"""The methods that send a prompt, to queue or to steer, and those that withdraw one."""

from contextlib import suppress

from acp_host.codec import Json
from acp_host.conversation import commands
from acp_host.conversation.events import member, text_of
from acp_host.conversation.facts import Held
from acp_host.host.client import passing, setup
from acp_host.host.client.attachment import Attachment
from acp_host.host.client.call import Call
from acp_host.host.client.state import ClientState
from acp_host.protocol import errors, requests
from acp_host.protocol.dialect_v1 import V1Dialect
from acp_host.protocol.errors import INVALID_PARAMS, RpcError
from acp_host.protocol.to_v1 import omit
from acp_host.store import sessions
from acp_host.store.errors import StoreError
from acp_host.store.journal import new_id


async def prompt(connection: ClientState, call: Call) -> None:
    if connection.version == 1:
        request, steers = requests.Prompt.read(call.params, connection.lenient), False
        key = request.idempotency_key if connection.peer.returns else None
    else:
        request = requests.PromptV2.read(call.params, connection.lenient)
        key, steers = request.idempotency_key, _steers(connection, request)
    attachment = connection.attached(request.session_id)
    held = await _held(connection, attachment, request, key, steers)
    call.prompt_id, attachment.prompts[held["promptId"]] = held["promptId"], call
    first = (await _submit(attachment, commands.Prompt(held, call.overtaken)))["promptId"]
    if first != held["promptId"]:
        assert key
        if connection.version == 1:  # it was still on its way when the relay connected again
            raise RpcError(errors.INTERNAL_ERROR, "The prompt has arrived. Load the session again")
        call.prompt_id = first
        attachment.retries.append(first)
        connection.apart(call, _share_outcome(attachment, first, key))


def _steers(connection: ClientState, request: requests.PromptV2) -> bool:
    """Unless the client says, it is what a wrapped agent would do. A command waits for its turn."""
    if request.delivery:
        return request.delivery == "steer"
    agent = connection.backend_agent
    return bool(agent and agent.steers_with_prompts and not text_of(request.prompt).startswith("/"))


async def steer(connection: ClientState, call: Call) -> Json | None:
    """The adapters' extension, which is answered as soon as the words are on disk."""
    if any(call.session_id in each.children for each in connection.attachments.values()):
        await passing.pass_on(connection, call)
        return None
    request = requests.Prompt.read(call.params, connection.lenient)
    if (if_idle := member(request.meta, "steering", "idleBehavior")) not in (
        None,
        "promptRequired",
    ):
        raise RpcError(INVALID_PARAMS, "idleBehavior can only be 'promptRequired'")
    request.meta = omit(request.meta or {}, "steering")
    attachment = connection.attached(request.session_id)
    held = await _held(connection, attachment, request, request.idempotency_key, True)
    if isinstance(attachment.dialect, V1Dialect):
        attachment.dialect.own_steers.add(held["promptId"])
    accepted = await _submit(attachment, commands.Prompt(held, call.overtaken, bool(if_idle)))
    if accepted["promptId"] is None:
        return {"outcome": "promptRequired", "reason": "noRunningTurn"}
    if call.overtaken:
        raise RpcError(errors.CANCELLED, "The prompt was cancelled before it ran")
    return {"outcome": "injected" if accepted["steers"] else "startedNewTurn"}


async def _held(
    connection: ClientState,
    attachment: Attachment,
    request: requests.Prompt,
    key: str | None,
    steers: bool,
) -> Held:
    for block in () if connection.lenient else request.prompt:
        if not connection.capabilities.takes(block):
            raise RpcError(INVALID_PARAMS, f"This agent does not take {block['type']} content")
    await setup.use_own_backend(attachment)
    held = Held(promptId=new_id("msg"), prompt=request.prompt, host=connection.host_id)
    if key:
        held["key"] = key
    if steers:
        held["steer"] = True
    if request.meta:
        held["meta"] = request.meta
    if connection.lenient and request.model_extra:
        held["extra"] = request.model_extra
    if attachment.hosted.state.background and connection.peer.backend_names:
        held["backend"] = connection.peer.backend_names[0]
    return held


async def _submit(attachment: Attachment, command: commands.Prompt) -> Json:
    prompt_id, origins, accepted = command.prompt["promptId"], attachment.hosted.origins, Json()
    origins[prompt_id] = attachment
    try:
        accepted = await attachment.submit(command, wait=False)
    finally:
        if accepted.get("promptId") != prompt_id:
            attachment.prompts.pop(prompt_id, None)
            origins.pop(prompt_id, None)
    return accepted


async def _share_outcome(attachment: Attachment, prompt_id: str, key: str) -> Json:
    """Answer a retry as the first attempt is answered."""
    hosted = attachment.hosted
    await hosted.changed.until(lambda: prompt_id not in hosted.state.held or attachment.detached)
    attachment.retries.remove(prompt_id)
    if prompt_id in hosted.state.held and not hosted.purged:
        raise left_held()
    inserted = await hosted.store.reading(lambda c: sessions.prompt_with_key(c, hosted.key, key))
    if inserted != prompt_id:
        raise RpcError(errors.CANCELLED, "The prompt was cancelled before it ran")
    return {"messageId": prompt_id}


def left_held() -> RpcError:
    return RpcError(errors.INTERNAL_ERROR, "The prompt could not be withdrawn, and may still run")


async def withdraw_request(connection: ClientState, call: Call) -> None:
    attachment = connection.attachments.get(call.session_id or "")
    if attachment and call.prompt_id and not call.done:
        with suppress(StoreError):  # the prompt stays held, and so its request stays open
            await attachment.submit(commands.Withdraw([call.prompt_id]), wait=False)


async def withdraw(connection: ClientState, call: Call) -> Json:
    """By the prompt's ID, so that its sender can do it from any connection."""
    request = requests.Withdraw.read(call.params)
    attachment = connection.attached(request.session_id)
    held = attachment.hosted.state.held.get(request.prompt_id)
    if held and held["actor"] != connection.peer.caller.name:
        raise RpcError(INVALID_PARAMS, f"Only {held['actor']} can withdraw that prompt")
    return await attachment.submit(commands.Withdraw([request.prompt_id] if held else []))
