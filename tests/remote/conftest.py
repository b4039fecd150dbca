import pytest

from tests.support.servers import WIRES


@pytest.fixture(params=list(WIRES))
def over(request):
    return request.param


@pytest.fixture
def server(serve, sqlite_db):
    return serve(sqlite_db)
