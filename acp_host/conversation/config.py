"""Config options: which values they take, and how choices carry over."""

from collections.abc import Iterable, Mapping
from typing import Any

from acp_host.codec import Json
from acp_host.conversation.events import objects


def choices(option: Json) -> list[Json]:
    """The values of a select option, whether or not they are grouped."""
    items = objects(option.get("options"))
    return [choice for item in items for choice in objects(item.get("options", [item]))]


def accepts(option: Json, value: Any) -> bool:
    if option.get("type") == "boolean":
        return isinstance(value, bool)
    return any(choice.get("value") == value for choice in choices(option))


def check_value(options: Iterable[Json], config_id: str, value: Any) -> None:
    """Raise ValueError unless one of the options takes this value."""
    option = next((each for each in options if each["configId"] == config_id), None)
    if option is None:
        raise ValueError(f"This session has no config option {config_id!r}")
    if not accepts(option, value):
        raise ValueError(f"{value!r} is not a value of the config option {config_id!r}")


def with_values(options: Iterable[Json], values: Mapping[str, Any]) -> list[Json]:
    """The options, each set to its entry in `values` if it takes that."""
    return [
        option | {"currentValue": values[option["configId"]]}
        if option["configId"] in values and accepts(option, values[option["configId"]])
        else option
        for option in options
    ]


def mode_option(options: Iterable[Json]) -> Json | None:
    """The option that v1 also shows as session modes."""
    return next(
        (o for o in options if o.get("category") == "mode" and o.get("type") == "select"), None
    )


def config_update(options: list[Json]) -> Json:
    return {"sessionUpdate": "config_option_update", "configOptions": options}


def commands_update(commands: list[Json]) -> Json:
    return {"sessionUpdate": "available_commands_update", "availableCommands": commands}


def options_after(options: list[Json], update: Json) -> list[Json]:
    """A session's options once it has taken an update."""
    if update["sessionUpdate"] != "config_option_update":
        return options
    return [o for o in objects(update.get("configOptions")) if isinstance(o.get("configId"), str)]
