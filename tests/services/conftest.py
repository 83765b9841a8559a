import pytest

from dirac_wms.storage.element import ElementSettings
from tests.support.services import World


@pytest.fixture
def world(database_url, tmp_path):
    """The sites A and B each have a storage element, disk-A and disk-B."""
    elements = [
        ElementSettings(name=f"disk-{site}", url=f"{tmp_path}/disk-{site}", sites=(site,)) for site in "AB"
    ]
    for element in elements:
        (tmp_path / element.name).mkdir()
    made = World(database_url, tmp_path, storage_elements=tuple(elements))
    yield made
    made.check_books()
    made.database.close()
