"""v1 shapes into the log's v2 vocabulary. What is already v2 passes through unchanged."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation.config import config_update, mode_option, with_values
from acp_host.conversation.events import objects

# Holds the texts of a v1 diff, which v2 has no field for.
V1_DIFF_META: Final = "acp_host/texts"
MAIN_PLAN: Final = "main"

_CONTEXT_LINES: Final = 3
_MAX_COMPARED_LINES: Final = 2000  # line matching is quadratic at worst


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
    header = f"diff --git {path} {path}\n--- {'/dev/null' if old is None else path}\n+++ {path}\n"
    return {
        "type": "diff",
        "changes": [{"operation": "add" if old is None else "modify", "path": path}],
        "patch": {"format": "git_patch", "text": header + "".join(_hunks(old, item["newText"]))},
        "_meta": {V1_DIFF_META: texts},
    }


def _lines(text: str | None) -> list[str]:
    *lines, last = (text or "").split("\n")
    ending = [f"{last}\n\\ No newline at end of file\n"] if last else []
    return [f"{line}\n" for line in lines] + ending


def _hunks(old_text: str | None, new_text: str) -> Iterator[str]:
    old, new = _lines(old_text), _lines(new_text)
    skipped = max(0, _common_lines(old, new) - _CONTEXT_LINES)
    old, new = old[skipped:], new[skipped:]
    if ending := max(0, _common_lines(old[::-1], new[::-1]) - _CONTEXT_LINES):
        old, new = old[:-ending], new[:-ending]
    groups: list[list[Any]] = [[("replace", 0, len(old), 0, len(new))]]
    if max(len(old), len(new)) <= _MAX_COMPARED_LINES:
        groups = list(SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES))
    for group in groups:
        spans = [(group[0][side], group[-1][side + 1] - group[0][side]) for side in (1, 3)]
        yield "@@ -{} +{} @@\n".format(*(f"{skipped + at + bool(n)},{n}" for at, n in spans))
        for operation, old_start, old_end, new_start, new_end in group:
            sign = " " if operation == "equal" else "-"
            yield from (sign + line for line in old[old_start:old_end])
            if operation != "equal":
                yield from ("+" + line for line in new[new_start:new_end])


def _common_lines(old: list[str], new: list[str]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))
