import contextlib

import pytest

from tests.real_agents.editor import Editor
from tests.real_agents.sandbox import Sandbox, why_not
from tests.support.needs import require


@pytest.fixture
def sandbox(tmp_path, offspring):
    require(not why_not(), why_not())
    with contextlib.closing(Sandbox(tmp_path)) as sandbox:
        yield sandbox


@pytest.fixture
def editor(sandbox, tmp_path):
    """`editor(agent, version, wrapped=, project=)` starts one in a project's folder."""
    with contextlib.ExitStack() as cleanup:

        def start(agent, version=1, *, wrapped=True, project="project"):
            (tmp_path / project).mkdir(exist_ok=True)
            started = Editor(sandbox, agent, version, tmp_path / project, wrapped)
            cleanup.callback(started.quit)
            return started

        yield start
