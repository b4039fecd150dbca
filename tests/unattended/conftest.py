import json

import pytest

from tests.support.processes import ACP_HOST
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire


@pytest.fixture
def pending(cli):
    """`pending(*options)` waits until there are questions, and returns them."""

    def pending(*options, count=1, **more):
        def listed():
            found = json.loads(cli("pending", "--json", *options, **more).stdout)
            return len(found) >= count and found

        return eventually(listed, "a question")

    return pending


@pytest.fixture
def relay(connect):
    """`relay(url, token, version)` is an editor on `acp-host stdio --url`."""

    def start(url, token, version=2, *options):
        command = [*ACP_HOST, "stdio", "--url", url, *options]
        return connect(ProcessWire(command, {"ACP_HOST_TOKEN": token}), version)

    return start
