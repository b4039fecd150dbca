"""`session/options`: what a session would start with. It makes, opens and changes none."""

from acp_host.codec import Json
from acp_host.conversation.config import with_values
from acp_host.conversation.state import State
from acp_host.host.client import adoption, opening
from acp_host.host.client.call import Call
from acp_host.host.client.state import ClientState
from acp_host.host.session import belonging
from acp_host.protocol import errors, from_v1, requests, to_v1
from acp_host.store.queries.lookup import first_options


async def options(connection: ClientState, call: Call) -> Json:
    request = requests.Options.read(call.params, connection.lenient)
    await opening.check_directories(
        connection, [request.cwd, *(request.additional_directories or ())]
    )
    backend, agent, named = connection.backend, connection.backend_agent, request.session_id
    asks_agent = connection.lenient and agent and agent.can("options")
    if named is not None and (await connection.is_taken(named) or not connection.lenient):
        async with connection.sessions.open(named, connection.peer.caller) as hosted:
            opening.moves(connection, hosted.state, request.cwd)
            is_own = await belonging.belongs(hosted, connection.peer.backend_names)
            state = hosted.state
            if is_own and belonging.would_adjust(backend, state, {}):
                state = _declared(connection, state.chosen)
    elif agent and asks_agent:
        result = await backend.call(connection.peer, call.method, call.params) or {}
        if agent.version == connection.version or not isinstance(result, dict):
            return result
        offered = from_v1.config_options(result.get("configOptions"), result.get("modes"))
        commands = from_v1.commands(result.get("availableCommands"))
        rest = to_v1.omit(result, "configOptions", "modes", "models", "availableCommands")
        return rest | _shown(connection, State(config_options=offered, commands=commands))
    elif named is not None and not await adoption.listed_as(connection, named):
        raise errors.session_not_found(named)
    elif backend.relays:  # only a new session would make it tell, so go by its latest one
        names, owner = connection.peer.backend_names, connection.peer.caller.owner
        state = State(
            config_options=await connection.store.reading(lambda c: first_options(c, names, owner))
        )
    else:
        state = _declared(connection, {})
    return _shown(connection, state)


def _declared(connection: ClientState, chosen: Json) -> State:
    backend = connection.backend
    offered = with_values(from_v1.config_options([*backend.config_options]), chosen)
    return State(config_options=offered, commands=from_v1.commands([*backend.commands]))


def _shown(connection: ClientState, state: State) -> Json:
    return to_v1.omit(connection.dialect_for("").setup(state), "_meta")
