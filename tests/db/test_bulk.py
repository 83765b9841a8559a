"""The shortcuts on the hot path give what the plain ways would."""

import contextlib

import pytest
import sqlalchemy as sa

from dirac_wms.db.database import Database
from dirac_wms.db.types import BYTES, ID, NAME, REAL, TABLE_OPTIONS, TEXT, WORD
from dirac_wms.db.updates import update_each

things = sa.Table(
    "things",
    sa.MetaData(),
    sa.Column("id", ID, primary_key=True),
    *map(sa.Column, ("state", "name", "text", "at", "data"), (WORD, NAME, TEXT, REAL, BYTES)),
    **TABLE_OPTIONS,
)
EVERYTHING = sa.select(things).order_by(things.c.id)


@pytest.fixture
def database(database_url):
    with contextlib.closing(Database(database_url)) as opened:
        things.create(opened.engine)
        yield opened


def test_values_of_every_length_are_read_back(database):
    sizes = (0, 1, 250, 251, 252, 65_535, 65_536)
    rows = [(-size - 1, "a", "rené ", "x" * size, size / 7, b"\xfb" * size) for size in reversed(sizes)]
    rows.append((2**62, None, None, None, None, None))
    database.write(lambda tx: tx.insert_tuples(things, rows))
    assert database.read(lambda tx: tx.rows(EVERYTHING)) == rows


def test_each_row_gets_its_own_values_unless_its_state_differs(database):
    before = [(n, "new" if n == 7 else "old", "", "", 0.0, b"") for n in range(1, 301)]
    database.write(lambda tx: tx.insert_tuples(things, before))
    wanted = {n: ("done", f"é{n} ", f"'%s\\ {n} 🙂" if n % 3 else None, 1.8e9 + n / 7) for n in range(2, 400)}
    names = ("state", "name", "text", "at")
    assert database.write(lambda tx: update_each(tx, things, names, wanted, "old")) == 298
    after = [row if row[0] in (1, 7) else (row[0], *wanted[row[0]], b"") for row in before]
    assert database.read(lambda tx: tx.rows(EVERYTHING)) == after


@pytest.mark.server
def test_an_error_after_some_rows_is_raised_and_spoils_no_later_query(mariadb):
    rows = sa.text(
        "SELECT id, (SELECT 1 FROM things WHERE id < 3 AND a.id > :last) FROM things a ORDER BY id"
    )
    with contextlib.closing(Database(mariadb.new_database())) as database, database.engine.connect() as line:
        things.create(line)
        line.execute(things.insert(), [{"id": n} for n in range(1, 3001)])
        with pytest.raises(sa.exc.DBAPIError, match="more than 1 row"):
            line.execute(rows, {"last": 2000})
        assert line.execute(rows, {"last": 3000}).all() == [(n, None) for n in range(1, 3001)]
