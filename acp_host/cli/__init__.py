"""The `acp-host` command. Each subcommand's module is imported only when it is needed."""

import errno
import io
import sys
from importlib import import_module
from typing import Any, Final

import click

from acp_host._version import __version__
from acp_host.store.errors import StoreError

# Command -> the module of this package that defines it.
_COMMANDS: Final = {
    "chat": "chat",
    "run": "run",
    **dict.fromkeys(("pending", "answer"), "answering"),
    "list": "listing",
    "show": "show",
    "search": "search",
    "usage": "usage",
    "view": "view",
    "events": "events",
    "stdio": "stdio",
    "serve": "serve",
    "login": "login",
    "token": "token",
    "status": "status",
    "stop": "stop",
    **dict.fromkeys(("export", "import"), "transfer"),
    **dict.fromkeys(("verify", "rebuild"), "integrity"),
    **dict.fromkeys(("delete", "restore", "purge"), "removal"),
    "redact": "redact",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        members = vars(import_module(f"acp_host.cli.{_COMMANDS[cmd_name]}")).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        # With PYTHONUNBUFFERED there is no buffer, and a write may then take only part of its data.
        if isinstance(raw := sys.stdout.buffer, io.RawIOBase):
            encoding, errors = sys.stdout.encoding, sys.stdout.errors
            sys.stdout = io.TextIOWrapper(
                io.BufferedWriter(raw), encoding, errors, line_buffering=True
            )
        try:
            super().invoke(ctx)
            sys.stdout.flush()  # while click can still keep quiet about a closed pipe
        except StoreError as error:
            from acp_host.render.wording import visible

            raise click.ClickException(visible(str(error))) from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            from acp_host.cli.terminal import discard_output

            discard_output()
            raise click.ClickException(f"Cannot write: {error.strerror}") from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="acp-host")
def main() -> None:
    """A durable, multi-client session host for Agent Client Protocol agents."""
