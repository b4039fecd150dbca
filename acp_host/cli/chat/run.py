"""`chat` from start to end: the host, the session to open, the input, and leaving."""

import asyncio
import signal
import sys
from contextlib import suppress
from typing import Final

import click

from acp_host.cli.chat import opening, slash
from acp_host.cli.chat.console import Console, LineConsole
from acp_host.cli.chat.link import Link
from acp_host.cli.chat.plan import Plan
from acp_host.cli.chat.session import ChatSession
from acp_host.cli.page import is_screen, paint
from acp_host.cli.terminal import safe_line
from acp_host.protocol.errors import RpcError
from acp_host.render.wording import visible

_LAST_WORDS_TIMEOUT: Final = 1.0


async def run(plan: Plan) -> int:
    """Returns the exit status."""
    link = await Link.spawn(plan.command, plan.directory)
    return await _Chat(plan, link).run()


def _console() -> Console:
    if sys.stdin.isatty() and is_screen():
        from acp_host.cli.chat.editor import Editor

        return Editor()
    return LineConsole()


class _Chat:
    def __init__(self, plan: Plan, link: Link) -> None:
        self._plan = plan
        self._link = link
        self._console = _console()
        self._session = self._console.session = ChatSession(link, self._console)
        self._initialized = False
        self._early_errors: list[str] = []  # why the host did not start, if it does not
        self._interrupted = False

    async def run(self) -> int:
        session, link = self._session, self._link
        self._catch_signals()
        errors = asyncio.create_task(link.relay_errors(self._on_stderr))
        listening = asyncio.create_task(link.listen(session.receive, session.settle))
        others = self._console.serve(), self._converse(), session.leaving.wait()
        tasks = [listening, *map(asyncio.create_task, others)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            unfinished = session.busy
            if session.pending and self._plan.ends_with_us:
                session.cancel()
                unfinished = False
            await session.tasks.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            host_status = await link.close()
            await asyncio.wait([errors], timeout=_LAST_WORDS_TIMEOUT)
        self._console.finish()
        if not self._initialized and self._early_errors and not self._interrupted:
            raise opening.start_failure("".join(self._early_errors), host_status)
        try:
            for task in done:
                task.result()
            if session.fault:
                raise session.fault
            if listening in done:
                raise click.ClickException("The host has stopped")
        except RpcError as error:
            raise click.ClickException(visible(error.message)) from None
        finally:
            self._say_way_back(unfinished and listening not in done)
        failed = session.failed or self._interrupted
        return int(failed and not self._console.interactive)

    async def _converse(self) -> None:
        session, console = self._session, self._console
        await session.initialize(self._plan.max_protocol)
        self._initialized = True
        if self._early_errors:
            console.say("".join(self._early_errors))
        await self._open()
        while not self._interrupted and (line := await console.next_prompt()) is not None:
            try:
                if not await slash.run(session, line):
                    session.prompt(slash.as_prompt(line))
            except (ValueError, RpcError) as error:
                session.failed = True
                console.say(str(error), "red")
            session.settle()
            if session.leaving.is_set():
                return
            if isinstance(console, LineConsole):
                await console.changed.until(lambda: not session.pending)
        if not console.interactive:
            await console.changed.until(lambda: not session.running or session.questions)

    async def _open(self) -> None:
        console, row = self._console, await opening.find_session(self._link, self._plan)
        if console.echoes:
            console.page.line((row.get("title") or "acp-host chat", "bold"))
        if reopened := row.get("sessionId"):
            self._say_where(reopened, row["cwd"])
        await self._session.open(row["cwd"], reopened)
        if not reopened:
            self._say_where(self._session.id, row["cwd"])
        self._session.settle()

    def _say_where(self, session_id: str, cwd: str) -> None:
        if self._console.echoes:
            self._console.page.line((session_id, "cyan"), (f" · {cwd}", "dim"))

    def _catch_signals(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda caught, _: loop.call_soon_threadsafe(self._stop, caught))

    def _stop(self, number: int) -> None:
        session = self._session
        if number == signal.SIGINT and session.pending and not session.cancelling:
            session.cancel()
            self._interrupted = not self._console.interactive  # a script does not go on
        else:
            self._interrupted = True
            session.leave()

    def _on_stderr(self, text: str) -> None:
        if self._initialized:
            self._console.say(text)
        else:
            self._early_errors.append(text)

    def _say_way_back(self, unfinished: bool) -> None:
        if self._session.id:
            lead = (
                "The turn goes on without you. Come back with" if unfinished else "Come back with"
            )
            command = safe_line(self._plan.way_back(self._session.id))
            with suppress(OSError):  # the terminal has gone
                if self._console.echoes:
                    click.echo(f"\n{paint(f'{lead}:', 'dim')}\n  {command}")
                else:
                    click.echo(f"{lead}: {command}", err=True)
