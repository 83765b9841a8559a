import os

import pytest
from hypothesis import settings

from tests.support.mariadb import MariaDB, memory_folder
from tests.support.mysql import MySQL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def mariadb():
    """With DIRAC_WMS_TEST_MYSQL=1 it is Oracle's MySQL, for every test."""
    if os.environ.get("DIRAC_WMS_TEST_MYSQL") == "1":
        server = MySQL()
    else:
        # With a file for each table, every test's database would take over 100 MB.
        server = MariaDB(memory_folder(), ["--innodb-file-per-table=OFF"])
    yield server
    server.remove()


@pytest.fixture(params=["sqlite", pytest.param("mariadb", marks=pytest.mark.server)])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/jobs.db"
    return request.getfixturevalue("mariadb").new_database()
