import pytest

from tests.support.services import World


@pytest.fixture
def world(database_url, tmp_path):
    made = World(database_url, tmp_path)
    yield made
    made.check_books()
    made.database.close()
