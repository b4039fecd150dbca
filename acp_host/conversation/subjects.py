"""What a permission request is about, whichever way its agent spells that."""

import re
import shlex
from dataclasses import dataclass
from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.events import member, objects, typed
from acp_host.conversation.fold import Entity

_PATH_ARGUMENTS: Final = ("path", "file_path", "filePath", "filepath", "notebook_path")
_SHELLS: Final = ("sh", "bash", "zsh", "dash")
_SHELL_FOLDERS: Final = ("", "/bin", "/usr/bin")


@dataclass(frozen=True, slots=True)
class Subject:
    title: str
    kind: str | None  # of the tool call: read, edit, execute...
    tool: str | None
    command: str | None
    paths: tuple[str, ...]
    directory: str | None  # in which the command runs, if the request says


def with_call(params: Json, call: Entity | None) -> Json:
    """A request that has all of its tool call, where it may only have named it."""
    if call is None or member(params, "subject", "type") == "command":
        return params
    whole = {name: value for name, value in call.update.items() if name != "sessionUpdate"}
    return params | {"subject": {"type": "tool_call", "toolCall": whole}}


def subject_of(params: Json) -> Subject:
    call = asks.subject_tool_call(params) or {}
    is_command = member(params, "subject", "type") == "command"
    given = params["subject"] if is_command else call.get("rawInput")
    changes = (c for item in objects(call.get("content")) for c in objects(item.get("changes")))
    places = (*objects(call.get("locations")), *changes)
    paths = [place.get(name) for place in places for name in ("path", "oldPath")]
    paths += (member(given, name) for name in _PATH_ARGUMENTS)
    return Subject(
        asks.title_of(params),
        "execute" if is_command else typed(call, "kind", str),
        typed(call, "name", str) or typed(member(call, "_meta", "claudeCode"), "toolName", str),
        _command(member(given, "command") or member(given, "cmd")),
        tuple(dict.fromkeys(path for path in paths if path and isinstance(path, str))),
        typed(given, "cwd", str) or typed(given, "workdir", str),
    )


def _command(given: Any) -> str | None:
    """As it would be typed. Some agents give its words, or the shell that they run it in."""
    if isinstance(given, list):
        given = shlex.join(map(str, given))
    if not isinstance(given, str):
        return None
    program, _, rest = given.partition(" ")
    folder, _, name = program.rpartition("/")
    flag, _, script = rest.partition(" ")
    if name in _SHELLS and folder in _SHELL_FOLDERS and flag in ("-c", "-lc"):
        # Only where the script is one word, quoted so that the outer shell does nothing with it.
        if script and shlex.quote(script) == script:
            return script
        if re.fullmatch(r"""'[^']*+'(?:"'"'[^']*+')*+""", script):
            return script[1:-1].replace("'\"'\"'", "'")
    return given
