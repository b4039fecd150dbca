"""The entry point. An editor whose background host is running never gets as far as click."""

import sys


def main() -> None:
    # For a terminal login, an editor adds this to its command line. After `--` it is an agent's.
    if sys.argv[-1] == "--login" and "--" not in sys.argv and sys.argv[1] in ("stdio", "--login"):
        sys.argv[1:] = ["login"]
    if sys.argv[1:2] == ["stdio"] and sys.platform != "win32":
        from acp_host.transports.relay import relay_if_running

        relay_if_running()

    import gc

    # Imports and batches make many objects and little garbage, so collecting often is waste.
    gc.set_threshold(100_000)
    from acp_host import cli

    cli.main(prog_name="acp-host")


if __name__ == "__main__":
    main()
