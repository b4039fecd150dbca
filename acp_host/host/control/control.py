"""Answering, stopping and prompting, by the commands and the access rules of any client."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from hashlib import sha256
from typing import Final

from acp_host.codec import Json, dumps
from acp_host.conversation import asks, commands, forms
from acp_host.conversation.events import objects, text_block
from acp_host.conversation.facts import Held
from acp_host.conversation.state import State
from acp_host.host.api.caller import Caller
from acp_host.host.control import messenger
from acp_host.host.host import Host
from acp_host.protocol.errors import RpcError
from acp_host.store import activity
from acp_host.store.append import Tip
from acp_host.store.database import Connection
from acp_host.store.errors import UnknownSessionError
from acp_host.store.journal import new_id
from acp_host.store.queries import questions
from acp_host.store.queries.questions import Question
from acp_host.store.sessions import load_tip
from acp_host.store.store import Store

# Keeps a host, given as it describes itself, from resting. Raises OSError if it has gone.
Wake = Callable[[Json], AbstractContextManager[object]]

_ACTIONS: Final = {"accept": "Sent", "decline": "Declined", None: "Dismissed"}


class ControlError(Exception):
    def __init__(self, status: int, message: str) -> None:
        """`status` is HTTP's."""
        super().__init__(message)
        self.status = status


def refusal(caller: Caller, state: State) -> str | None:
    """Why a caller who sees a session may not act in it."""
    if caller.read_only:
        return "An auditor only reads"
    return None if caller.may_work_in(state.cwd) else f"{state.cwd} is outside this host's roots"


class Control:
    def __init__(
        self, store: Store, host: Host | None = None, wake: Wake = lambda _: nullcontext()
    ) -> None:
        """`host` is this process's, if it has one."""
        self._store = store
        self._host = host
        self._wake = wake

    def waiting(self, conn: Connection, caller: Caller) -> list[Question]:
        """The longest waiting first."""
        owner = None if caller.sees(None) else caller.name
        return sorted(questions.waiting(self._store.database, conn, owner), key=lambda q: q.at)

    async def pending(self, caller: Caller) -> list[Json]:
        return await self._store.reading(lambda c: [q.as_json() for q in self.waiting(c, caller)])

    async def answer(
        self,
        caller: Caller,
        ask_id: str,
        choice: str,
        fields: Mapping[str, Sequence[str]],
        *,
        is_option: bool = False,
    ) -> str:
        """`choice` is "allow", "deny" or an option. Returns the name of what was chosen."""
        gone = (
            "That question is not open. It has been answered or withdrawn, or its host has stopped"
        )
        found = await self._store.reading(lambda conn: self.waiting(conn, caller))
        question = next((each for each in found if each.id == ask_id.strip().lower()), None)
        if question is None:
            if any(each.id.startswith(ask_id.strip().lower()) for each in found):
                raise ControlError(400, "Give the question's whole ID")
            raise ControlError(404, gone)
        _check(caller, question.state)
        try:
            result = _result(question, choice, fields, is_option)
        except ValueError as error:
            raise ControlError(400, str(error)) from None
        answer = commands.Answer(question.id, result)
        if (await self._submit(caller, question.session_id, answer))["late"]:
            raise ControlError(404, gone)
        option = asks.chosen_option(question.params, result)
        return str(option.get("name")) if option else _ACTIONS[result.get("action")]

    async def stop(self, caller: Caller, session_id: str, turn: int) -> None:
        """Cancel that turn, and no later one."""
        state = (await self._store.reading(lambda c: _tip(c, caller, session_id))).state
        cancel = commands.Cancel(turn=turn)
        if not state.busy or (await self._submit(caller, session_id, cancel)).get("late"):
            raise ControlError(409, "That turn has already ended, so nothing was stopped")

    async def prompt(
        self, caller: Caller, session_id: str, text: str, key: str, steer: bool
    ) -> None:
        """The same text with the same `key` runs once."""
        if not text.strip():
            raise ControlError(400, "Type a prompt first")
        tip = await self._store.reading(lambda conn: _tip(conn, caller, session_id))
        host = await self._store.reading(lambda conn: self.host_for(conn, caller, tip))
        if host is None:
            raise ControlError(409, "No host with this session's backend is running")
        held = Held(promptId=new_id("msg"), prompt=[text_block(text)], host=host["id"], steer=steer)
        held["key"] = f"web-{sha256(dumps([caller.name, key, text])).hexdigest()[:32]}"
        try:
            with self._wake(host):
                await self._submit(caller, session_id, commands.Prompt(held), host["id"])
        except OSError:
            raise ControlError(409, "The session's host is stopping, or is out of date") from None

    def host_for(self, conn: Connection, caller: Caller, tip: Tip) -> Json | None:
        """Where a prompt would run. A remote user's never does in an editor's own host."""
        own, backend = self._host and self._host.id, tip.state.settings.get("backend")
        able = [
            host
            for host in activity.running_hosts(self._store.database, conn)
            if backend in host.get("names", [host["backend"]]) and not host.get("draining")
            if caller.local or host["id"] == own or "url" in host
        ]
        best = (tip.holder, own) if tip.state.busy else (own, tip.holder)
        return next(
            (host for id_ in best for host in able if host["id"] == id_), able[-1] if able else None
        )

    async def _submit(
        self, caller: Caller, session_id: str, command: commands.Command, to: str | None = None
    ) -> Json:
        try:
            if self._host and to in (None, self._host.id):
                async with self._host.sessions.open(session_id, caller) as hosted:
                    return await hosted.submit(command, caller.name)
            return await messenger.deliver(self._store, session_id, command, caller.name, to)
        except UnknownSessionError:
            raise _unknown() from None
        except RpcError as error:
            raise ControlError(409, error.message) from None


def _unknown() -> ControlError:
    return ControlError(404, "There is no such session, or this token may not see it")


def _check(caller: Caller, state: State) -> None:
    if why := refusal(caller, state):
        raise ControlError(403, why)


def _tip(conn: Connection, caller: Caller, session_id: str) -> Tip:
    try:
        tip = load_tip(conn, session_id)
    except UnknownSessionError:
        raise _unknown() from None
    if not caller.sees(tip.state.owner) or tip.state.deleted_at is not None:
        raise _unknown()
    _check(caller, tip.state)
    return tip


def _result(
    question: Question, choice: str, fields: Mapping[str, Sequence[str]], is_option: bool
) -> Json:
    params, word = question.params, None if is_option else choice.strip().casefold()
    if word == "deny":
        return asks.refusal(question.method, params)
    if question.method != asks.PERMISSION:
        if word != "allow":
            raise ValueError("Answer a form with allow, and its fields, or with deny.")
        content = forms.filled(params, fields)
        return {"action": "accept"} | ({} if params.get("mode") == "url" else {"content": content})
    if fields:
        raise ValueError("Only a form has fields.")
    options = objects(params.get("options"))
    # "allow" is never taken for "always", even where that is the only way to allow.
    found = (
        [o for o in options if o.get("kind") == "allow_once"]
        if word == "allow"
        else [
            *(o for o in options if o.get("optionId") == choice),
            *(
                o
                for o in options
                for name in ("optionId", "name", "kind")
                if str(o.get(name)).casefold() == word
            ),
        ]
    )
    if not found:
        offered = ", ".join(f"{o.get('optionId')} ({o.get('name')})" for o in options)
        raise ValueError(f"That is not on offer. The options are: {offered}")
    return asks.selection(found[0])
