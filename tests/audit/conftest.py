import pytest

from acp_host.store.opening import open_database


@pytest.fixture
def database(db):
    with open_database(db) as database:
        yield database
