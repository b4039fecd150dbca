"""v1 shapes into the log's v2 vocabulary. What is already v2 passes through unchanged."""

from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation.config import config_update, mode_option, with_values
from acp_host.conversation.diffs import V1_DIFF_META, git_patch
from acp_host.conversation.events import objects

MAIN_PLAN: Final = "main"


def as_json(update: Any) -> Json:
    """An update given as a dictionary or as one of the official SDK's models."""
    if isinstance(update, dict):
        return update
    if not hasattr(update, "model_dump"):
        raise TypeError(f"An update must be a dict or an SDK model, not {type(update).__name__}")
    is_v1 = ".v2" not in type(update).__module__
    # Discriminators have defaults, so they are "unset"; and only v2 gives null a meaning.
    result: Json = update.model_dump(mode="json", by_alias=True, exclude_none=True)
    if not is_v1:
        given = update.model_dump(mode="json", by_alias=True, exclude_unset=True)
        result |= {name: None for name, value in given.items() if value is None}
    return result


def without_nulls(update: Json) -> Json:
    """In v1 a tool call's null field means "unchanged"; in v2 it would clear."""
    if None not in update.values():
        return update.copy()
    return {name: value for name, value in update.items() if value is not None}


def upgrade(update: Json, options: list[Json]) -> Json:
    """An update in v2's shape. `options` are the session's config options, which hold its mode."""
    match update.get("sessionUpdate"):
        case "tool_call":
            return tool_call(without_nulls(update)) | {"sessionUpdate": "tool_call_update"}
        case "tool_call_update":
            return tool_call(update)
        case "plan":
            plan = {"type": "items", "planId": MAIN_PLAN, "entries": update.get("entries")}
            rest = {name: value for name, value in update.items() if name != "entries"}
            return rest | {"sessionUpdate": "plan_update", "plan": plan}
        case "available_commands_update":
            return update | {"availableCommands": commands(update.get("availableCommands"))}
        case "config_option_update":
            return update | {"configOptions": config_options(update.get("configOptions"))}
        case "current_mode_update":
            mode = mode_option(options)
            values = {mode["configId"]: update.get("currentModeId")} if mode else {}
            return config_update(with_values(options, values))
    return update


def tool_call(update: Json) -> Json:
    content = objects(update.get("content"))
    if not any(map(_is_v1_diff, content)):
        return update
    return update | {"content": [_diff(item) if _is_v1_diff(item) else item for item in content]}


def commands(items: Any) -> list[Json]:
    result = [{"type": "command", **command} for command in objects(items)]
    for command in result:
        if isinstance(command.get("input"), dict):
            command["input"] = {"type": "text", **command["input"]}
    return result


def config_options(items: Any, modes: Json | None = None) -> list[Json]:
    """Config options, with v1's modes as one more unless an option already stands for them."""
    options = [renamed(option, "id", "configId") for option in objects(items)]
    for option in options:
        if "options" in option:
            option["options"] = [renamed(o, "group", "groupId") for o in objects(option["options"])]
    if modes and not mode_option(options):
        choices = [renamed(mode, "id", "value") for mode in objects(modes.get("availableModes"))]
        mode = {"configId": "mode", "name": "Mode", "category": "mode", "type": "select"}
        options.insert(0, mode | {"currentValue": modes.get("currentModeId"), "options": choices})
    return options


def permission(params: Json) -> Json:
    call = tool_call(without_nulls(params["toolCall"]))
    rest = {name: value for name, value in params.items() if name != "toolCall"}
    title = call.get("title") or "Allow this tool call?"
    return rest | {"title": title, "subject": {"type": "tool_call", "toolCall": call}}


def renamed(item: Json, old: str, new: str) -> Json:
    return {new if name == old else name: value for name, value in item.items()}


def _is_v1_diff(item: Json) -> bool:
    return (
        item.get("type") == "diff"
        and isinstance(item.get("newText"), str)
        and isinstance(item.get("oldText"), str | None)
    )


def _diff(item: Json) -> Json:
    path, old = item.get("path"), item.get("oldText")
    texts = {name: value for name, value in item.items() if name != "type"}
    return {
        "type": "diff",
        "changes": [{"operation": "add" if old is None else "modify", "path": path}],
        "patch": {"format": "git_patch", "text": git_patch(str(path), old, item["newText"])},
        "_meta": {V1_DIFF_META: texts},
    }
