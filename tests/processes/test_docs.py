"""The examples in docs/editors.md and docs/processes.md."""

import json
import re
import shlex
import shutil
import sysconfig

from tests.support.needs import ROOT, require
from tests.support.processes import ACP_HOST
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert found
    return found


def test_the_editors_settings_and_the_commands_work(editor, connect, cli, tmp_path):
    script = shutil.which("acp-host", path=sysconfig.get_path("scripts"))
    require(script, "the package is not installed")
    for settings in examples("editors.md", "json"):
        (agent,) = json.loads(settings)["agent_servers"].values()
        client = connect(ProcessWire([script, *agent["args"]], agent["env"], cwd=tmp_path), 1)
        assert client.prompt(client.new_session(), "/slow 2") == "1 2 "

    (commands,) = examples("editors.md", "sh")
    text, data, stop, stop_all = (cli(*shlex.split(c)[1:]).stdout for c in commands.splitlines())
    assert text.count("background") == len(json.loads(data)["hosts"]) == 2
    assert "Stopped 2" in stop and "No background host" in stop_all


def test_the_postgres_example_starts_a_node(postgres_db, status, tmp_path):
    (example,) = examples("processes.md", "sh")
    export, command = map(shlex.split, example.splitlines())
    env = {export[1].partition("=")[0]: postgres_db, "ACP_HOST_LISTEN": "127.0.0.1:0"}
    node = ProcessWire([*ACP_HOST, *command[1:]], env, cwd=tmp_path)
    try:
        (host,) = eventually(lambda: status(postgres_db)["hosts"], "the node to start")
        assert host["pid"] == node.process.pid
    finally:
        node.close()
