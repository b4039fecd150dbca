"""Setting a session's config options, within what the policy permits."""

from collections.abc import Awaitable, Callable

from acp_host.codec import Json
from acp_host.conversation.config import check_value, choices, config_update, with_values
from acp_host.conversation.events import host_message
from acp_host.host.api.turn import Session
from acp_host.host.cluster.node import Node
from acp_host.protocol import errors
from acp_host.store.journal import Journal


async def choose(
    node: Node,
    journal: Journal,
    session: Session | None,
    params: Json,
    actor: str,
    ready: Callable[[], Awaitable[None]],
) -> Json:
    """Carry out a `session/set_config_option`. Returns what else a wrapped agent answers."""
    backend, config_id, value, result = node.backend, params["configId"], params["value"], Json()
    if node.policy and config_id in (each["configId"] for each in _modes(journal)):
        node.policy.check_mode(value)
    if session and backend.relays:
        journal.chooser = actor
        try:
            result = await backend.call(session, "session/set_config_option", params)
        finally:
            journal.chooser = None
        await ready()
        options = result.pop("configOptions")
    else:
        with errors.as_invalid_params():
            check_value(journal.state.config_options, config_id, value)
        if session:
            await backend.configure(session, config_id, value)
        await ready()
        options = with_values(journal.state.config_options, {config_id: value})
    journal.add(config_update(options), actor)
    return result


async def keep_to_policy(node: Node, journal: Journal, session: Session) -> None:
    """Before a turn, leave a mode that was set by the agent, or with no policy in force."""
    if not (policy := node.policy):
        return
    for option in _modes(journal):
        if not policy.permits(mode := option.get("currentValue")) and (
            value := policy.fallback(each.get("value") for each in choices(option))
        ):
            params = {"configId": option["configId"], "value": value}
            await choose(node, journal, session, params, "policy: modes", journal.flush)
            text = f"This host's policy does not permit the mode {mode}, so it is now {value}."
            journal.add(host_message(text))
    for option in _modes(journal):
        policy.check_mode(option.get("currentValue"))


def _modes(journal: Journal) -> list[Json]:
    options = journal.state.config_options
    return [
        o
        for o in options
        if o.get("type") == "select" and "mode" in (o.get("category"), o["configId"])
    ]
