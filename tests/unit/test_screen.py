import pytest

from acp_host.conversation.screen import as_shown


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("\x1b[32mok\x1b[0m\r\nnext\n", "ok\nnext\n"),
        (" 10%\r 50%\r100%\ndone", "100%\ndone"),
        ("a long line\rshort\x1b[K\n", "short\n"),
        ("abc\rx", "xbc"),
        ("a 1\nb 1\n\x1b[2A\x1b[2Ka 2\n\x1b[2Kb 2\n", "a 2\nb 2\n"),
        ("\x1b[?25l|\b/\b-\x1b[1G\x1b[0Jdone\x1b[?25h", "done"),
        ("kept\n\x1b[2J", "kept\n\x1b[2J"),
        ("x" * 900 + "\ry", "x" * 900 + "y"),
    ],
    ids=range(8),
)
def test_output_is_as_a_terminal_leaves_it(output, shown):
    assert as_shown(output) == shown
