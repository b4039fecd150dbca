"""What `chat` needs of the user's side, and the console that only reads and writes lines."""

import asyncio
import io
import sys
from abc import ABC, abstractmethod
from codecs import getincrementaldecoder
from collections import deque
from collections.abc import Sized
from dataclasses import dataclass
from typing import Protocol

import click

from acp_host.cli.page import Page, standard_page
from acp_host.cli.render import Renderer
from acp_host.cli.terminal import safe_line
from acp_host.render.wording import visible
from acp_host.tasks import Signal
from acp_host.transports.stdio import read_chunks


@dataclass(frozen=True, slots=True)
class Query:
    """One thing to type in answer to a question."""

    label: str
    choices: tuple[str, ...] = ()


class Asking(Protocol):
    @property
    def questions(self) -> Sized:
        """Those that wait for the user."""


class Console(ABC):
    page: Page
    renderer: Renderer
    session: Asking
    interactive: bool  # whether a person is typing
    echoes: bool  # whether the user's own prompts belong on the page

    def __init__(self) -> None:
        self.ended = False  # whether the user has left, or the input has run out
        self.changed = Signal()
        self._lines: deque[str] = deque()

    @property
    def exhausted(self) -> bool:
        return self.ended and not self._lines

    async def next_prompt(self) -> str | None:
        """None once there will be no more."""
        while True:
            await self.changed.until(lambda: self.exhausted or (self._lines and self._free()))
            if self.exhausted:
                return None
            if (line := self._take()).strip():
                return line

    def finish(self) -> None:
        """Write out the rest of the page, once `serve` has ended."""
        self.page.end_line()
        self.page.flush()

    def _take(self) -> str:
        self.changed.notify()
        return self._lines.popleft()

    def _free(self) -> bool:
        return True

    @abstractmethod
    async def serve(self) -> None:
        """Take input until cancelled."""

    @abstractmethod
    async def answer(self, query: Query) -> str | None:
        """None dismisses the question."""

    def end_question(self) -> None:
        self.changed.notify()

    def offer(self, text: str) -> None:
        """Give the user a prompt to edit and send again."""
        self.say(f"The dropped prompt was:\n{text}")

    @abstractmethod
    def ask_again(self, line: str, why: str) -> bool:
        """Deal with a line that is no answer. Returns whether to wait for another."""

    @abstractmethod
    def say(self, text: str, style: str = "dim") -> None:
        """Tell the user something that is no part of the conversation."""

    @abstractmethod
    def refresh(self) -> None: ...


class LineConsole(Console):
    """For pipes, files and dumb terminals. Standard output gets the conversation alone."""

    echoes = False

    def __init__(self) -> None:
        super().__init__()
        self.interactive = sys.stdin.isatty()
        self.page = standard_page()
        self.renderer = Renderer(self.page, indent="")

    async def serve(self) -> None:
        decoder = io.IncrementalNewlineDecoder(getincrementaldecoder("utf-8-sig")(), True)
        parts: list[str] = []
        try:
            async for data in read_chunks(sys.stdin.fileno()):
                *whole, rest = decoder.decode(data).split("\n")
                for end in whole:
                    self._lines.append("".join([*parts, end]))
                    parts.clear()
                parts.append(rest)
                self.changed.notify()
                await self.changed.until(lambda: not self._lines)
            if last := "".join([*parts, decoder.decode(b"", True)]).removesuffix("\n"):
                self._lines.append(last)
        except UnicodeDecodeError as error:
            raise click.ClickException(f"The input is not UTF-8 text: {error.reason}") from None
        self.ended = True
        self.changed.notify()
        await asyncio.Event().wait()

    async def next_prompt(self) -> str | None:
        if self.interactive and not self._lines:
            self._invite("> ")
        return await super().next_prompt()

    def _free(self) -> bool:
        return not self.session.questions

    async def answer(self, query: Query) -> str | None:
        self.page.line((f"│ {'  '.join(filter(None, (query.label, *query.choices)))}", "dim"))
        self.refresh()
        await self.changed.until(lambda: self._lines or self.ended)
        return self._take() if self._lines else None

    def ask_again(self, line: str, why: str) -> bool:
        if self.interactive:
            self.say(why)
            return True
        self.say(f"{line[:80]!r} is no answer, so it is kept as the next prompt. {why}")
        self._lines.appendleft(line)
        return False

    def say(self, text: str, style: str = "dim") -> None:
        self.page.end_line()
        self.refresh()
        click.echo(visible(text).removesuffix("\n"), err=True)

    def refresh(self) -> None:
        self.page.flush()

    def _invite(self, text: str) -> None:
        self.page.end_line()
        self.refresh()
        click.echo(safe_line(text), err=True, nl=False)
