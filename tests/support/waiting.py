"""Ways to wait for something without guessing how long it takes."""

import time

PATIENCE = 60  # Seconds. Only a failing test waits this long.


def eventually(check, what=None, timeout=PATIENCE):
    """Poll until `check()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or check}"
        time.sleep(0.01)
    return value


class Gate:
    """Holds the scripted backend at one step until the test lets it through.

    It is a pair of files, so it works across processes.
    """

    def __init__(self, path):
        self.path = path
        self.step = ("wait", str(path))
        self.stubborn_step = ("wait_ignoring_cancel", str(path))

    @property
    def reached(self):
        return self.path.with_suffix(".reached").exists()

    def wait_until_reached(self):
        eventually(lambda: self.reached, "the backend to reach a gate")

    def open(self):
        self.path.touch()
