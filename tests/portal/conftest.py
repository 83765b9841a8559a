import logging

import pytest

from tests.support.browser import Browser
from tests.support.portal import Site
from tests.support.services import World


@pytest.fixture
def world(tmp_path):
    """On SQLite alone. A module whose SQL matters overrides it with one on `database_url`."""
    world = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, max_sandbox_mb=2)
    yield world
    world.database.close()


@pytest.fixture
def site(world, caplog):
    site = Site(world)
    yield site
    site.close()
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
def ana(site):
    return site.visitor("ana")


@pytest.fixture
def operator(site):
    return site.visitor("root", "operator")


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium):
    """Ask for it after `site`, so that it leaves its page before the server stops."""
    chromium.look()
    chromium.complaints()
    yield chromium
    chromium.driver.get("about:blank")
