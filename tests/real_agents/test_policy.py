"""A policy, against the requests that published agents make."""

import json

import pytest

from tests.real_agents.sandbox import NAMES, command_of
from tests.support.databases import sql


@pytest.mark.parametrize("agent", NAMES)
@pytest.mark.parametrize("action", ["allow", "deny"])
def test_a_script_runs_under_a_policy(sandbox, tmp_path, agent, action):
    (project := tmp_path / "project").mkdir()
    (policy := tmp_path / "policy.toml").write_text(
        f'[[rule]]\nkind = "execute"\ncommand = "touch *"\naction = "{action}"'
    )
    prompt = f"Please #refused!{project}"
    options = "--json", "--policy", str(policy), "--", *command_of(agent)
    done = sandbox.cli("run", prompt, *options, cwd=project, check=action == "allow")
    assert json.loads(done)["unanswered"] == []
    assert (project / "refused.txt").exists() == (action == "allow")
    decided = sql(sandbox.db, "SELECT decided_by FROM acp_permissions")
    assert decided == [("policy: rule 1 (policy.toml, line 1)",)]
