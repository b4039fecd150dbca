"""Which backend a session belongs to, and what changes in it when another takes it over."""

from hashlib import sha256

from acp_host.codec import Json, dumps
from acp_host.conversation import facts
from acp_host.conversation.config import commands_update, config_update, with_values
from acp_host.conversation.events import host_message
from acp_host.conversation.state import State
from acp_host.host.api.backend import Backend
from acp_host.host.session.shared import SharedSession
from acp_host.protocol import from_v1
from acp_host.store import sessions
from acp_host.store.journal import Journal


async def belongs(shared: SharedSession, names: tuple[str, ...]) -> bool:
    """Whether a backend that has these names can use the session without taking it over."""
    backend = shared.state.settings.get("backend")
    if not names or backend in (None, *names):
        return True
    return await shared.store.reading(lambda c: sessions.backend_name(c, shared.id)) in names


def hand_to(journal: Journal, name: str, otherwise: Json) -> None:
    """Put aside the present backend's options, and tell the user.

    `otherwise` is what the new backend's options are set to if it never had the session.
    """
    state = journal.state
    earlier = state.settings.get("backend")
    if earlier == name:
        return
    if earlier is None:
        journal.add(facts.settings(backend=name))
        return
    configs = state.settings.get("configs", {}) | {earlier: state.chosen}
    own = configs.pop(name, None)
    chosen = own if isinstance(own, dict) else otherwise
    journal.add(
        facts.settings(backend=name, configs=configs, chosen=chosen, declared=None, setup={})
    )
    if state.turns > state.in_turn:
        text = f"This session was held with {earlier}. {name} goes on from its history."
        journal.add(host_message(text))
    if state.config_options:
        journal.add(config_update([]))
    if state.commands:
        journal.add(commands_update([]))


def would_adjust(backend: Backend, state: State, settings: Json) -> bool:
    wanted = settings | _declaration(backend, state)
    current = state.settings | {"cwd": state.cwd}
    return any((current.get(name) or None) != (v or None) for name, v in wanted.items())


def adjust(journal: Journal, backend: Backend, actor: str | None, settings: Json) -> None:
    """Record a client's settings, and this backend's options and commands if they are new."""
    state, settings = journal.state, dict(settings)
    if (cwd := settings.pop("cwd", state.cwd)) != state.cwd:
        journal.add(facts.moved(cwd=cwd), actor)
    if not would_adjust(backend, state, settings):
        return
    fact = facts.settings(**settings, **_declaration(backend, state))
    if fact.get("declared") in (None, state.settings.get("declared")):
        journal.add(fact, actor)
        return
    journal.add(fact | {"chosen": (values := state.chosen)}, actor)
    options = with_values(from_v1.config_options([*backend.config_options]), values)
    if options != state.config_options:
        journal.add(config_update(options))
    if (commands := from_v1.commands([*backend.commands])) != state.commands:
        journal.add(commands_update(commands))


def _declaration(backend: Backend, state: State) -> Json:
    """A digest of the backend's options and commands, if they are the session's."""
    if backend.relays or state.settings.get("backend") not in (None, backend.name):
        return {}
    declaration = [backend.name, [*backend.config_options], [*backend.commands]]
    return {"declared": sha256(dumps(declaration)).hexdigest()[:16]}
