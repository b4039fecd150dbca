"""The tools. Each is planned first, so that the user is asked about just what it will do."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Annotated, Any, Final

from pydantic import BaseModel, Field, ValidationError
from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import ToolFailed

from acp_host.backends.model.workspace import shell
from acp_host.backends.model.workspace.project import Project
from acp_host.toolkit import MASK, Json, Redactor, RpcError, ToolCall, Turn, as_shown, exit_words

_LARGEST_RESULT: Final = 40_000  # characters
_WHOLE_DIFF: Final = 256 * 1024  # a longer file's diff has only the part that changes
_CONTEXT: Final = 3  # lines

Path = Annotated[str, Field(description="Absolute, or relative to the working directory.")]


class ReadFile(BaseModel):
    """Read a text file."""

    path: Path
    line: int = Field(1, ge=1, description="The first line to read.")
    limit: int = Field(2000, ge=1, description="How many lines.")


class Search(BaseModel):
    """Find the lines that have a text, in any letter case. With no text, list the files."""

    text: str = Field("", description="Plain text, not a regular expression.")
    names: str = Field("", description="A glob for the files, such as *.py or src/**/*.ts.")
    path: Path = "."


class EditFile(BaseModel):
    """Replace a text in a file. It must occur exactly once, unless replace_all is set."""

    path: Path
    old_text: str = Field(min_length=1)
    new_text: str
    replace_all: bool = False


class WriteFile(BaseModel):
    """Create a file, or replace all of one."""

    path: Path
    content: str


class RunCommand(BaseModel):
    """Run a shell command in the working directory. It gets no input, and nothing outlives it."""

    command: str = Field(min_length=1)
    timeout: int = Field(120, ge=1, le=3600, description="In seconds.")


_TOOLS: Final[dict[str, tuple[type[BaseModel], str]]] = {
    "read_file": (ReadFile, "read"),
    "search": (Search, "search"),
    "edit_file": (EditFile, "edit"),
    "write_file": (WriteFile, "edit"),
    "run_command": (RunCommand, "execute"),
}


@dataclass(slots=True)
class Plan:
    title: str
    work: Callable[[], Awaitable[str]]
    asks: bool
    path: str | None = None
    content: list[Json] = field(default_factory=list)  # a diff or a terminal, kept with the result


class Workspace:
    def __init__(self, turn: Turn, secrets: Redactor, window: Callable[[], int]) -> None:
        self.project = Project(turn)
        self.plans: dict[str, Plan] = {}  # by the provider's ID for the call
        self._turn = turn
        self._secrets = secrets
        self._window = window

    @property
    def room(self) -> int:
        """The characters that one result may have: about a quarter of the model's context."""
        return min(_LARGEST_RESULT, self._window())

    def tools(self) -> list[Tool[Any]]:
        async def call(ctx: RunContext[Any], /, **_: Any) -> str:
            try:
                return str(self._secrets.clean(await self.plans[ctx.tool_call_id or ""].work()))
            except (RpcError, OSError) as error:
                raise ToolFailed(self._secrets.clean(str(error))) from None

        return [
            Tool.from_schema(
                call,
                name,
                model.__doc__,
                {
                    key: v
                    for key, v in model.model_json_schema().items()
                    if key not in ("title", "description")
                },
                takes_ctx=True,
                sequential=kind in ("edit", "execute"),
                metadata={"acp": {"kind": kind}, "workspace": self},
            )
            for name, (model, kind) in _TOOLS.items()
        ]

    async def plan(self, name: str, arguments: Json, call: ToolCall) -> Plan:
        """Raises ToolFailed for a call that could not work, which is then not worth a question."""
        try:
            match _TOOLS[name][0].model_validate(arguments):
                case RunCommand() as given:
                    return self._run(given, call)
                case Search(text=text, names=names, path=where):
                    path = self.project.path(where)
                    title = f"Search for {text}" if text else f"List {names or where}"
                    return Plan(title, lambda: self._search(path, text, names), False, path)
                case ReadFile() as part:
                    path = self.project.path(part.path)
                    return Plan(f"Read {part.path}", lambda: self._read(path, part), False, path)
                case EditFile() | WriteFile() as given:
                    return await self._edit(self.project.path(given.path), given)
        except ValidationError as error:
            raise ToolFailed(
                "; ".join(f"{e['loc'][0]}: {e['msg']}" for e in error.errors())
            ) from None
        except (RpcError, OSError) as error:
            raise ToolFailed(str(error)) from None
        raise AssertionError(name)

    async def _search(self, path: str, text: str, names: str) -> str:
        if not os.path.exists(path):
            raise ToolFailed(f"There is no {path}")
        found = await asyncio.to_thread(self.project.search, path, text, names)
        return (
            found if len(found) <= self.room else f"{found[: self.room]}\n(Cut. Narrow the search.)"
        )

    async def _read(self, path: str, given: ReadFile) -> str:
        if (text := await self.project.read(path)) is None:
            raise ToolFailed(f"There is no file {path}")
        lines = text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n").split("\n")
        wanted = "\n".join(lines[given.line - 1 :][: given.limit])
        shown = wanted if len(wanted) <= self.room else wanted[: self.room].rpartition("\n")[0]
        if wanted and not shown:
            return f"{wanted[: self.room]}\n(Line {given.line} is cut here, as it is too long.)"
        last = given.line + shown.count("\n")
        if last < len(lines):
            return f"{shown}\n(That is up to line {last} of {len(lines)}.)"
        return shown or f"(Nothing there. The file has {len(lines) if text else 0} lines.)"

    async def _edit(self, path: str, given: EditFile | WriteFile) -> Plan:
        old = await self.project.read(path)
        new = given.content if isinstance(given, WriteFile) else _edited(path, old, given)
        if isinstance(given, WriteFile) and old and "\r\n" in old and "\r" not in new:
            new = new.replace("\n", "\r\n")  # the model was shown LF
        if old and MASK in new and MASK not in old and self._secrets.clean(old) != old:
            raise ToolFailed(
                f"{MASK} stands for a secret, which this would destroy. Edit around it"
            )

        async def write() -> str:
            if await self.project.read(self.project.path(path)) != old:
                raise ToolFailed(
                    f"{path} has changed meanwhile, so it was left alone. Read it again"
                )
            await self.project.write(path, new)
            return f"{'Created' if old is None else 'Changed'} {path}"

        before, after = _changed_part(old, new) if old and len(old) > _WHOLE_DIFF else (old, new)
        diff = {"type": "diff", "path": path, "oldText": before, "newText": after}
        return Plan(
            f"{'Create' if old is None else 'Edit'} {given.path}", write, True, path, [diff]
        )

    def _run(self, given: RunCommand, call: ToolCall) -> Plan:
        async def show(terminal_id: str) -> None:
            plan.content = [{"type": "terminal", "terminalId": terminal_id}]
            await call.update(content=plan.content)

        async def run() -> str:
            output, status = await shell.run(
                self._turn, given.command, given.timeout, self._secrets, show
            )
            text = self._secrets.clean(as_shown(output))
            if len(text) > self.room:
                text = f"(The start is left out.)\n{text[-self.room :]}"
            if status and status.get("exitCode") == 0:
                return text or "(no output)"
            ending = exit_words({"exitStatus": status}) or f"stopped after {given.timeout} seconds"
            raise ToolFailed(f"{text}\n[{ending}]".lstrip())

        plan = Plan(given.command, run, True)
        return plan


def _edited(path: str, text: str | None, given: EditFile) -> str:
    if text is None:
        raise ToolFailed(f"There is no file {path}")
    old, new = given.old_text, given.new_text
    if "\r\n" in text and (old not in text or "\n" not in old):  # the model was shown LF
        old, new = (each.replace("\r\n", "\n").replace("\n", "\r\n") for each in (old, new))
    if (count := text.count(old)) == 0 or (count > 1 and not given.replace_all):
        raise ToolFailed(
            f"old_text occurs {count} times in {path}. Read the file, and give it once"
        )
    return text.replace(old, new)


def _changed_part(old: str, new: str) -> tuple[str, str]:
    texts = [old.splitlines(keepends=True), new.splitlines(keepends=True)]
    for _ in ("start", "end"):
        same = sum(1 for _ in takewhile(bool, map(str.__eq__, *texts, strict=False)))
        texts = [lines[max(same - _CONTEXT, 0) :][::-1] for lines in texts]
    return "".join(texts[0]), "".join(texts[1])
