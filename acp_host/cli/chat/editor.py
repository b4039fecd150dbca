"""The console for a terminal: the conversation scrolls by above a line that is being edited."""

import asyncio
import os
import sys
from collections.abc import Iterable
from typing import Any, Final

from prompt_toolkit import ANSI, Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import (
    BufferControl,
    CompletionsMenu,
    ConditionalContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.output import ColorDepth, create_output
from prompt_toolkit.styles import Style

from acp_host.cli import describe
from acp_host.cli.chat import slash
from acp_host.cli.chat.console import Console, Query
from acp_host.cli.chat.session import ChatSession
from acp_host.cli.page import Screen, paint
from acp_host.cli.render import Renderer
from acp_host.cli.terminal import safe_line

_REDRAW_INTERVAL: Final = 0.02
_SPINNER: Final = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_SPIN_INTERVAL: Final = 0.1
_MENU_STYLE: Final = {
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion": "bg:default ansicyan",
    "completion-menu.completion.current": "bg:default ansicyan reverse",
    "completion-menu.meta.completion": "bg:default fg:default",
    "completion-menu.meta.completion.current": "bg:default fg:default",
}


class Editor(Console, Completer):
    interactive = True
    echoes = True
    page: Screen
    session: ChatSession

    def __init__(self) -> None:
        super().__init__()
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        self._rows: list[str] = []  # finished, and waiting for the next redraw
        self.page = Screen(self._rows.append)
        self.renderer = Renderer(self.page, clip=True)
        self._query: Query | None = None
        self._answers: asyncio.Queue[str | None] = asyncio.Queue()
        self._draft = Document()
        self._about_to_leave = False
        self._spins = 0
        self._buffer = Buffer(
            completer=self,
            complete_while_typing=True,
            accept_handler=self._accept,
            on_text_changed=lambda _: setattr(self, "_about_to_leave", False),
        )
        output = create_output()
        output.enable_cpr = False  # type: ignore[attr-defined]
        self._app: Application[None] = Application(
            Layout(self._layout()),
            Style.from_dict(_MENU_STYLE),
            key_bindings=self._keys(),
            erase_when_done=True,
            min_redraw_interval=_REDRAW_INTERVAL,
            before_render=self._print_rows,
            color_depth=ColorDepth.MONOCHROME if os.environ.get("NO_COLOR") else None,
            output=output,
        )

    async def serve(self) -> None:
        spinning = asyncio.create_task(self._spin())
        try:
            await self._app.run_async(handle_sigint=False, set_exception_handler=False)
        except EOFError:  # the terminal has gone
            pass
        finally:
            spinning.cancel()

    def finish(self) -> None:
        self.page.end_line()
        sys.stdout.write("".join(self._rows))
        super().finish()

    async def answer(self, query: Query) -> str | None:
        # What was being typed is put aside: it was not meant as an answer.
        if self._query is None:
            self._draft = self._buffer.document
            self._buffer.reset()
        self._query = query
        self.refresh()
        return await self._answers.get()

    def end_question(self) -> None:
        # Lines typed ahead are prompts: they must never answer a question that is yet to come.
        while not self._answers.empty():
            self._lines.append(self._answers.get_nowait() or "")
        self._query = None
        self._buffer.reset(self._draft)
        self.refresh()
        super().end_question()

    def offer(self, text: str) -> None:
        self._buffer.reset(Document(text))
        self.refresh()

    def ask_again(self, line: str, why: str) -> bool:
        self.page.block(why, "red", "│ ")
        return True

    def say(self, text: str, style: str = "dim") -> None:
        self.renderer.aside(text, style)
        self.refresh()

    def refresh(self) -> None:
        self._app.invalidate()

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterable[Completion]:
        typed = document.text_before_cursor
        for text, about in () if self._query else slash.completions(self.session, typed):
            yield Completion(safe_line(text), -len(typed), display_meta=safe_line(about))

    def _accept(self, buffer: Buffer) -> bool:
        if self._query:
            self._answers.put_nowait(buffer.text)
            buffer.reset()  # so that it stays out of the history
        else:
            self._lines.append(buffer.text)
            self.changed.notify()
        return False

    def _keys(self) -> KeyBindings:
        keys = KeyBindings()

        @keys.add("enter")
        def send(_: KeyPressEvent) -> None:
            self._buffer.validate_and_handle()

        @keys.add("escape", "enter")
        def new_line(_: KeyPressEvent) -> None:
            self._buffer.newline(copy_margin=False)

        @keys.add("c-c")
        def interrupt(_: KeyPressEvent) -> None:
            if self.session.busy:
                self.session.cancel()
            elif self._buffer.text:
                self._buffer.reset()
            elif self._about_to_leave or not self.session.ready:
                self.session.leave()
            else:
                self._about_to_leave = True
                if self.session.version == 1:  # which cannot tell of another client's turn
                    self.session.cancel()

        @keys.add("c-d", filter=Condition(lambda: not self._buffer.text))
        def end(_: KeyPressEvent) -> None:
            if self._query:
                self._answers.put_nowait(None)
            else:
                self.ended = True
                self.changed.notify()

        @keys.add("c-z")
        def suspend(_: KeyPressEvent) -> None:
            self._app.suspend_to_background()

        return keys

    def _layout(self) -> HSplit:
        def mark(line: int, wraps: int) -> ANSI:
            text, style = ("└ > ", "bold yellow") if self._query else ("> ", "bold cyan")
            return ANSI("  " if line or wraps else paint(text, style))

        fitted: dict[str, Any] = {"wrap_lines": True, "dont_extend_height": True}
        return HSplit(
            [
                Window(FormattedTextControl(lambda: ANSI("\n".join(self._above()))), **fitted),
                Window(BufferControl(self._buffer), get_line_prefix=mark, **fitted),
                CompletionsMenu(max_height=8),
                ConditionalContainer(
                    Window(FormattedTextControl(lambda: ANSI(self._hint())), **fitted),
                    ~has_completions,
                ),
            ]
        )

    def _above(self) -> Iterable[str]:
        if tail := self.page.tail:
            yield tail
        if self._query:
            if (asked := self.session.on_show) and not self.renderer.is_last(asked.params):
                yield "\n" + paint(safe_line(describe.question(asked.params)), "bold yellow")
            for text in filter(None, (*self._query.choices, self._query.label)):
                yield paint("│ ", "dim") + safe_line(text)
            return
        yield ""
        for number, held in enumerate(self.session.queue, 1):
            yield paint(safe_line(f"  {number}. {slash.queued(held)}"), "dim")

    def _hint(self) -> str:
        session = self.session
        if self._query:
            facts = ["Enter answers", "Ctrl-D dismisses", "Ctrl-C cancels the turn"]
        elif session.busy:
            doing = "Cancelling" if session.cancelling else "Working · Ctrl-C cancels"
            facts = [f"{_SPINNER[self._spins % len(_SPINNER)]} {doing}"]
        elif self._about_to_leave:
            facts = ["Press Ctrl-C again to leave"]
        else:
            facts = (
                ["/help", "Ctrl-D leaves", *session.summary()] if session.ready else ["Starting…"]
            )
        return paint(safe_line(f"  {' · '.join(facts)}"), "dim")

    async def _spin(self) -> None:
        while True:
            await asyncio.sleep(_SPIN_INTERVAL)
            if self.session.busy and not self._query:
                self._spins += 1
                self.refresh()

    def _print_rows(self, app: Application[None]) -> None:
        """Not by `run_in_terminal`, which would leave raw mode and let keys echo in between."""
        if self._rows:
            app.renderer.erase()
            app.output.write_raw("".join(self._rows))
            self._rows.clear()
