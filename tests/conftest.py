import gc
import os

import pytest
from hypothesis import settings

from tests.support.mariadb import MariaDB, memory_folder
from tests.support.mysql import MySQL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """The tests that share a module's fixture go to one worker, or every worker would set it up."""
    for item in items:
        definitions = item._fixtureinfo.name2fixturedefs.values()
        if any(each[-1].scope == "module" for each in definitions) and not item.get_closest_marker(
            "xdist_group"
        ):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


def pytest_collection_finish():
    """Every full collection would otherwise go through all the tests and all that they import."""
    gc.collect()
    gc.freeze()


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
