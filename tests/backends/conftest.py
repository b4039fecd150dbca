import pytest

from tests.backends.agents import Puppet


@pytest.fixture
def puppet(connect, tmp_path):
    return Puppet(connect, tmp_path)


@pytest.fixture(params=[1, 2], ids=["agent-v1", "agent-v2"])
def agent_version(request, puppet):
    puppet.set(version=request.param)
    return request.param
