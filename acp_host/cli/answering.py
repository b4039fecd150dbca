"""`acp-host pending` and `acp-host answer`."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from acp_host.cli.options import db_option, option
from acp_host.cli.remote import call_remote, is_remote, url_options
from acp_host.codec import Json

if TYPE_CHECKING:
    from acp_host.host.api.caller import Caller
    from acp_host.host.control.control import Control


@click.command()
@db_option
@url_options
@option("--json", "as_json", is_flag=True, help="Print JSON.")
def pending(db: str | None, url: str | None, as_json: bool, **_: Any) -> None:
    """List the questions that wait for an answer, the oldest first."""
    from acp_host.cli.terminal import print_json, quiet_in_closed_pipe

    found = call_remote("pending") if is_remote(url) else _locally(db, lambda c, me: c.pending(me))
    with quiet_in_closed_pipe():
        if as_json:
            print_json(found)
        elif found:
            for question in found:
                _show(question)
        else:
            hint = "`list --state interrupted` has the turns that have lost their host"
            click.echo(f"No running host waits for an answer. {hint}.", err=True)


@click.command()
@click.argument("ask_id", metavar="ID")
@click.argument("choice", metavar="allow|deny|OPTION")
@click.argument("values", nargs=-1, metavar="[FIELD=VALUE...]")
@db_option
@url_options
def answer(
    ask_id: str, choice: str, values: tuple[str, ...], db: str | None, url: str | None, **_: Any
) -> None:
    """Answer one question. `allow` and `deny` are for this once. A form also takes its fields."""
    from acp_host.cli.terminal import safe_line

    fields: dict[str, list[str]] = {}
    for name, found, value in (each.partition("=") for each in values):
        if not found:
            raise click.UsageError("Give a form's fields as FIELD=VALUE")
        fields.setdefault(name, []).append(value)
    if is_remote(url):
        chosen = call_remote("answer", {"id": ask_id, "answer": choice, "fields": fields})["chosen"]
    else:
        chosen = _locally(db, lambda control, me: control.answer(me, ask_id, choice, fields))
    click.echo(f"Answered: {safe_line(chosen)}")


def _locally[T](db: str | None, act: Callable[[Control, Caller], Awaitable[T]]) -> T:
    import asyncio

    from acp_host.cli.terminal import safe_line
    from acp_host.host.api.caller import Caller
    from acp_host.host.control.control import Control, ControlError
    from acp_host.store.store import Store

    async def run() -> T:
        async with Store(db, create=False) as store:
            return await act(Control(store), Caller.this_user())

    try:
        return asyncio.run(run())
    except ControlError as error:
        raise click.ClickException(safe_line(error)) from None


def _show(question: Json) -> None:
    from datetime import datetime

    from acp_host.cli import describe
    from acp_host.cli.page import standard_page
    from acp_host.cli.terminal import safe_line
    from acp_host.cli.times import local_time
    from acp_host.conversation.forms import fields_of

    page, since = standard_page(), local_time(datetime.fromisoformat(question["asked_at"]))
    page.line((question["id"], "cyan"), (f"  {safe_line(question['title'])}", "bold"))
    where = (since, question["session_id"], question["owner"], question["session_title"])
    page.line((f"  {safe_line(' · '.join(filter(None, where)))}", "dim"))
    call = question["tool_call"]
    about = (
        [detail.text for detail in describe.details(call, True)] if call else [question["command"]]
    )
    for text in filter(None, (question["description"], question["url"], *about)):
        page.block(str(text), "", "  ")
    for field in fields_of({"requestedSchema": question["schema"]}):
        is_list = field.kind == "array"
        values = ("," if is_list else "|").join(field.choices) or field.kind
        limits = [
            f"{n} {v}" for n, v in field.schema.items() if n.startswith(("min", "max", "default"))
        ]
        notes = ", ".join(["any of these"] * is_list + ["required"] * field.required + limits)
        page.line((safe_line(f"  {field.name}={values}  "), ""), (safe_line(notes), "dim"))
    options = [f"{each['id']} ({each['name']})" for each in question["options"]]
    page.line((safe_line(f"  Answers: {', '.join(options or ['allow', 'deny'])}"), "dim"))
    page.line()
    page.flush()
