"""`acp-host view`."""

import click

from acp_host.cli.options import db_option, option


@click.command()
@db_option
@option("--port", type=click.IntRange(0, 65_535), default=0, help="The default is a free one.")
@option("--no-browser", is_flag=True, help="Only print the link.")
def view(db: str | None, port: int, no_browser: bool) -> None:
    """Read and answer sessions in a browser, on this machine only."""
    import asyncio
    import socket
    import webbrowser
    from threading import Thread

    from acp_host.transports.background_control import awake
    from acp_host.viewer.local import serve

    def ready(link: str, single_use_link: str) -> None:
        click.echo(link)
        click.echo("This link opens every session. Press Ctrl-C to stop.", err=True)
        if not no_browser:  # in a thread, as some browsers' commands last as long as the browser
            Thread(target=webbrowser.open, args=[single_use_link], daemon=True).start()

    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise click.ClickException(f"Cannot listen on port {port}: {error.strerror}") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        asyncio.run(serve(db, listener, awake, ready))
