import pytest

from acp_host.store.database import Database


@pytest.fixture
def database(db):
    with Database.open(db) as database:
        yield database
