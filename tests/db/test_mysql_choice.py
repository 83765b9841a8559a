"""The quick reading of results gives way to PyMySQL's own if that has changed under it."""

import contextlib
import sys

import pymysql
import pytest
import sqlalchemy as sa

from dirac_wms.core.errors import Unavailable
from dirac_wms.db import mysql_choice, mysql_driver
from dirac_wms.db.database import Database
from tests.support.needs import free_port

pytestmark = pytest.mark.server


@pytest.fixture(autouse=True)
def _undecided(monkeypatch):
    monkeypatch.setattr(mysql_choice, "_chosen", None)


def driver_of(url):
    with contextlib.closing(Database(url)) as database:
        assert database.read(lambda tx: tx.rows(sa.text("SELECT 7, 'é', NULL"))) == [(7, "é", None)]
        return database.read(lambda tx: type(tx.connection.connection.dbapi_connection))


def test_the_installed_pymysql_fits_and_an_outage_doesnt_count_against_it(mariadb):
    with pytest.raises(Unavailable):
        driver_of(f"mysql://wms@127.0.0.1:{free_port()}/jobs")
    assert driver_of(mariadb.new_database()) is mysql_driver.Connection


@pytest.mark.parametrize("change", ["an import fails", "a name is gone", "values differ"])
def test_one_that_has_changed_is_used_as_it_is(mariadb, monkeypatch, caplog, change):
    if change == "an import fails":
        monkeypatch.setitem(sys.modules, mysql_driver.__name__, None)
    elif change == "a name is gone":
        monkeypatch.setattr(mysql_driver._Result, "_take_buffered", lambda _, line, rows: line._renamed)
    else:
        row = mysql_driver._Result._row
        monkeypatch.setattr(mysql_driver._Result, "_row", lambda *given: tuple(map(str, row(*given))))
    assert driver_of(mariadb.new_database()) is pymysql.Connection
    assert "read more slowly" in caplog.text
