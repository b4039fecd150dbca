"""How `chat` and `run` begin: with the host, and the session to open."""

import os.path
from collections.abc import AsyncIterator
from typing import Any, Final

import click

from acp_host.cli.chat.link import Link
from acp_host.cli.chat.plan import Plan
from acp_host.cli.terminal import safe_line
from acp_host.codec import Json
from acp_host.conversation.events import ID_PREFIX_META
from acp_host.render.wording import visible

_SHOWN_CANDIDATES: Final = 5


def start_failure(said: str, status: int | None) -> click.ClickException:
    """The host's own error, without its advice on how to use `stdio`."""
    if said.startswith(("Usage:", "Error: ")):
        said = said.partition("Error: ")[2]
    failure = click.UsageError if status == click.UsageError.exit_code else click.ClickException
    return failure(visible(said).strip())


async def find_session(link: Link, plan: Plan) -> Json:
    """Its row in the host's list, or only the `cwd` of a new one."""
    row: Json = {"cwd": plan.cwd}
    if plan.prefix is not None:
        row = await _named(link, plan.prefix)
    elif plan.latest:
        row = await _latest(link, plan)
    if plan.is_local and not os.path.isdir(row["cwd"]):  # the project was moved
        row["cwd"] = plan.cwd
    return row


async def _sessions(link: Link, **params: Any) -> AsyncIterator[Json]:
    """Asked of the host, whose database may be on another machine."""
    while True:
        page = await link.request("session/list", params)
        for row in page["sessions"]:
            yield row
        if not page.get("nextCursor"):
            return
        params["cursor"] = page["nextCursor"]


async def _named(link: Link, prefix: str) -> Json:
    typed, found = prefix.strip(), []
    async for row in _sessions(link, archived="include", _meta={ID_PREFIX_META: typed}):
        if row["sessionId"] == typed:
            return row
        if typed:
            found.append(row)
    if len(found) == 1:
        return found[0]
    names = ", ".join(row["sessionId"] for row in found[:_SHOWN_CANDIDATES])
    why = f"Several sessions begin with {prefix!r}, such as {names}"
    raise click.ClickException(safe_line(why if found else f"There is no session {prefix!r}"))


async def _latest(link: Link, plan: Plan) -> Json:
    # One with no title has had no prompt, so there is nothing in it to continue.
    async for row in _sessions(link, cwd=plan.cwd):
        if row.get("title"):
            return row
    why = f"There is no session to continue in {plan.cwd}"
    async for row in _sessions(link):
        if row.get("title"):
            why += f". The latest is in {row['cwd']}:\n  {plan.way_back(row['sessionId'])}"
            break
    raise click.ClickException(visible(why))
