"""`acp-host token`."""

from typing import TYPE_CHECKING

import click

from acp_host.cli.options import db_option, option

if TYPE_CHECKING:
    from acp_host.store.tokens import Role


@click.group()
def token() -> None:
    """Make, list and revoke the tokens of remote clients."""


@token.command()
@click.argument("name")
@option(
    "--role",
    type=click.Choice(["user", "auditor", "admin"], case_sensitive=False),
    default="user",
    show_default=True,
    help="A user has their own sessions, an auditor reads all, and an admin may change all.",
)
@db_option
def create(name: str, role: Role, db: str | None) -> None:
    """Print a new token for NAME. Tokens with the same name share their sessions."""
    from acp_host.locations import default_database
    from acp_host.store import tokens
    from acp_host.store.opening import open_database

    location = default_database() if db is None else db
    with open_database(location) as database, database.write() as conn:
        known = any(other.name == name for other in tokens.list_all(conn))
        try:
            secret = tokens.create(conn, name, role)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
    click.echo(secret)
    shared = " It opens the sessions of that name's earlier tokens." if known else ""
    click.echo(f"This token for {name} ({role}) is shown only once.{shared}", err=True)


@token.command("list")
@db_option
@option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_tokens(db: str | None, as_json: bool) -> None:
    """List the tokens, without their secrets."""
    from acp_host.cli.terminal import open_existing, print_json
    from acp_host.conversation.events import rfc3339
    from acp_host.store import tokens

    with open_existing(db) as database, database.read() as conn:
        found = tokens.list_all(conn)
    rows = [
        {
            "id": entry.id,
            "role": entry.role,
            "created_at": rfc3339(entry.created_at),
            "revoked_at": None if entry.revoked_at is None else rfc3339(entry.revoked_at),
            "name": entry.name,
        }
        for entry in found
    ]
    if as_json:
        print_json(rows)
        return
    line = "{:12}  {:7}  {:24}  {:24}  {}".format
    click.echo(line("ID", "ROLE", "CREATED", "REVOKED", "NAME"))
    for row in rows:
        click.echo(line(*(value or "-" for value in row.values())))


@token.command()
@click.argument("which", metavar="NAME_OR_ID")
@db_option
def revoke(which: str, db: str | None) -> None:
    """Revoke one token by its ID, or all of a name's. Their connections end on every server."""
    from acp_host.cli.terminal import open_existing
    from acp_host.store import tokens

    with open_existing(db) as database, database.write() as conn:
        found = tokens.revoke(conn, which.strip())
    if not found:
        # What was typed is not repeated, as it may be a secret.
        raise click.ClickException("No token has that name or ID. See `acp-host token list`")
    for entry in found:
        state = "Revoked" if entry.revoked_at is None else "Already revoked:"
        click.echo(f"{state} {entry.id} ({entry.name})")
