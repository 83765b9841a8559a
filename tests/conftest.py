import gc
import os
import signal
from collections import Counter

import pytest
from hypothesis import settings

from tests.support.mariadb import MariaDB, memory_folder
from tests.support.mysql import MySQL

gc.set_threshold(20_000)  # as in a server
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# After `&` or `nohup` these are ignored, which the tests' children would inherit. A handler they don't.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(config, items):
    """The tests that share a module's fixture go to one worker, or every worker would set it up."""
    if os.environ.get("DIRAC_WMS_TEST_EVERY_CASE") != "1":
        _sample_on_mariadb(config, items)
    for item in items:
        definitions = item._fixtureinfo.name2fixturedefs.values()
        if any(each[-1].scope == "module" for each in definitions) and not item.get_closest_marker(
            "xdist_group"
        ):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


def _sample_on_mariadb(config, items):
    counts, dropped = Counter(), set()
    for item in items:
        if item.get_closest_marker("same_sql") and item.get_closest_marker("server"):
            if counts[item.function] % 5:
                dropped.add(item)
            counts[item.function] += 1
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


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
