"""Slips in a backend's code that would otherwise pass in silence, or fail obscurely."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import wraps
from typing import Any, NoReturn

from acp_host.conversation.config import accepts
from acp_host.protocol import from_v1


class DeclarationError(ValueError):
    """A backend offers an option or a command that no client could show."""


def check_declarations(config_options: Any, commands: Any) -> None:
    for member, items in (("config_options", config_options), ("commands", commands)):
        if isinstance(items, dict) or not all(isinstance(item, dict) for item in items):
            raise DeclarationError(f"A backend's {member} must be a list of dictionaries")
    for command in commands:
        _require(command, "command", "name", "description")
    for option in from_v1.config_options([*config_options]):
        _require(option, "config option", "configId", "name", "type")
        value = option.get("currentValue")
        if option["type"] in ("boolean", "select") and not accepts(option, value):
            expected = "True or False"
            if option["type"] == "select":
                expected = 'one of its options, each like {"value": "ask", "name": "Ask"}'
            raise DeclarationError(
                f"The currentValue of the config option {option['configId']!r} is its default. "
                f"It must be {expected}, not {value!r}"
            )


def check_permission_options(options: list[Any]) -> None:
    if not options:
        raise DeclarationError("A permission request needs at least one option")
    for option in options:
        _require(option, "permission option", "optionId", "name", "kind")


def _require(item: Any, what: str, *names: str) -> None:
    fields = item if isinstance(item, dict) else {}
    if missing := [name for name in names if not isinstance(fields.get(name), str)]:
        raise DeclarationError(f"The {what} {item!r:.200} needs text for: {', '.join(missing)}")


def awaitable[T](reply: Awaitable[T]) -> Awaitable[T]:
    """What calling a reply function gave. Only that tells, as a lambda may return a coroutine."""
    if not inspect.isawaitable(reply):
        raise TypeError(
            "A reply must be an `async def` with no `yield`. Send text with `await turn.say(text)`"
        )
    return reply


def must_await[**P, T](
    ask: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """A coroutine is true, so without this `if turn.approve(...)` would approve unasked."""

    @wraps(ask)
    def asking(*args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return _Unanswered(ask.__name__, ask(*args, **kwargs))

    return asking


class _Unanswered[T](Coroutine[Any, Any, T]):
    """A coroutine, so that it can be a task, which refuses to be tested or compared."""

    def __init__(self, name: str, asking: Coroutine[Any, Any, T]) -> None:
        self._name = name
        self._asking = asking

    def __await__(self) -> Generator[Any, None, T]:
        return self._asking.__await__()

    def send(self, value: Any) -> Any:
        return self._asking.send(value)

    def throw(self, *error: Any) -> Any:
        return self._asking.throw(*error)

    def close(self) -> None:
        self._asking.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._asking, name)  # asyncio and anyio inspect a task's `cr_*` members

    def __bool__(self) -> NoReturn:
        self.close()
        raise TypeError(f"Nobody was asked: {self._name}() needs `await` before it")

    def __eq__(self, other: object) -> bool:
        return bool(self) if isinstance(other, str | bool) else self is other

    __hash__ = object.__hash__
