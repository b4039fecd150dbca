"""`acp-host serve`."""

import sys
from collections.abc import Callable
from typing import Any

import click

from acp_host.cli.options import Seconds, encrypted_option, host_options, make_host, option
from acp_host.locations import about_database, is_loopback, write_privately

_FILE = click.Path(exists=True, dir_okay=False)


def _address(ctx: click.Context, param: click.Parameter, text: str) -> tuple[str, int]:
    address, _, port = text.strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 65_536) or "/" in address:
        raise click.BadParameter("give HOST:PORT, such as 127.0.0.1:8765 or [::1]:8765")
    return address.strip("[]") or "127.0.0.1", int(port)


def _listed(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [item for value in values for item in value.replace(",", " ").split()]


def _limit[F: Callable[..., Any]](flag: str, default: int, meaning: str) -> Callable[[F], F]:
    kind = click.IntRange(1)
    return option(flag, type=kind, default=default, show_default=True, metavar="N", help=meaning)


@click.command()
@host_options
@option(
    "--listen",
    default="127.0.0.1:8765",
    show_default=True,
    metavar="HOST:PORT",
    callback=_address,
    help="Where to listen. Port 0 picks a free one.",
)
@option(
    "--root",
    "roots",
    multiple=True,
    type=click.Path(),
    help="A directory that clients may work in. Repeatable. The default is the current "
    "directory, unless that holds your home directory.",
)
@option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    callback=_listed,
    help="A name that clients reach this server by, besides localhost. Repeatable.",
)
@option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="URL",
    callback=_listed,
    help="A site whose pages may connect, such as https://app.example.com. Repeatable.",
)
@option("--tls-cert", type=_FILE, help="A PEM certificate chain. Turns on TLS.")
@option("--tls-key", type=_FILE, help="Its private key, if that is in a file of its own.")
@encrypted_option
@option(
    "--drain",
    type=Seconds(1),
    default=25,
    show_default=True,
    help="How soon it exits after SIGTERM. Until then, turns finish or are handed over.",
)
@_limit("--max-message-bytes", 16 * 1024 * 1024, "The largest message from a client.")
@_limit("--max-connections", 2000, "How many clients may be connected.")
@_limit("--max-user-connections", 200, "How many of them may be one user's.")
@option("--no-viewer", is_flag=True, help="Do not serve the web viewer at /.")
def serve(
    listen: tuple[str, int],
    roots: tuple[str, ...],
    hosts: list[str],
    origins: list[str],
    tls_cert: str | None,
    tls_key: str | None,
    encrypted_elsewhere: bool,
    drain: float,
    no_viewer: bool,
    **settings: Any,
) -> None:
    """Serve remote clients over WebSocket and HTTP."""
    from dataclasses import fields

    from acp_host.guard import Limits
    from acp_host.transports import server
    from acp_host.transports.asgi import App
    from acp_host.transports.stdio import run

    if tls_key and not tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert")
    limits = Limits(**{limit.name: settings.pop(limit.name) for limit in fields(Limits)})
    host = make_host(**settings)
    address, port = listen
    try:
        app = App(
            host,
            roots=roots or None,
            hosts=[address, *hosts],
            origins=origins,
            limits=limits,
            viewer=not no_viewer,
            encrypted_elsewhere=encrypted_elsewhere,
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    try:
        config = server.configure(app, tls_cert, tls_key)
    except OSError as error:
        raise click.ClickException(f"Cannot use the TLS certificate and key: {error}") from None
    try:
        listener = server.listen(address, port, host.stall_timeout)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"Cannot listen on {address}:{port}: {error}") from None

    bound, port = listener.getsockname()[:2]
    if not (tls_cert or encrypted_elsewhere or is_loopback(bound)):
        listener.close()
        raise click.UsageError(
            f"On {address}, tokens and sessions would travel in the clear. Give --tls-cert, or "
            "--encrypted-elsewhere if a TLS proxy or a VPN protects them"
        )
    name = f"[{address}]" if ":" in address else address
    url = host.info["url"] = f"{'https' if tls_cert else 'http'}://{name}:{port}/acp"

    if not no_viewer:
        site = url.replace(name, hosts[0]) if hosts and hosts[0] != "*" else url
        host.notifier.link = host.notifier.link or site.removesuffix("acp")

    def ready() -> None:
        click.echo(f"Clients may work in {', '.join(map(str, app.roots))}")
        if not no_viewer:
            click.echo(f"The viewer is at {url.removesuffix('acp')}")
        click.echo(f"Listening on {url}")

    def keep(token: str) -> None:
        _keep_token(host.store.database.name, token)

    run(server.serve(app, config, listener, drain, keep, ready))


def _keep_token(database: str, token: str) -> None:
    """Output that is no terminal usually ends up in a log."""
    if sys.stdout.isatty():
        click.echo(f"Made the admin's token. Keep it, as it is shown only once: {token}")
        return
    file = about_database("tokens", database)
    try:
        write_privately(file, f"{token}\n".encode())
    except OSError as error:
        why = f"Cannot save the first token in {file.parent}: {error.strerror}"
        raise click.ClickException(f"{why}. Make one with `acp-host token create`") from None
    click.echo(f"Made the admin's token. It is in {file}")
