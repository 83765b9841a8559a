"""Rows reach the Provenance DB exactly as they were, whichever way they are carried."""

import random
import struct

import pytest
import sqlalchemy as sa

from dirac_wms.db import tables
from dirac_wms.db.backup.kinds import JOB_DB, PROVENANCE_DB
from dirac_wms.db.database import Database
from dirac_wms.services.jobdb import rows

TEXTS = ["", "NULL", "é🙂 ", "'),(1,'", "\\", "\\'; DROP TABLE x", "%s %(a)s :b", '\0\x1a\r\n"', "tail  "]
KEYS = [tables.jobs.c.id, tables.history.c.job_id, tables.attempts.c.job_id, tables.results.c.job_id]


def awkward(column, number, chance):
    if column.primary_key or column.name == "job_id":
        return number
    if column.nullable and chance.random() < 0.2:
        return None
    (anything,) = struct.unpack("d", struct.pack("Q", chance.getrandbits(62) | chance.getrandbits(1) << 63))
    samples = {
        int: [0, -1, 2**31 - 1],
        bool: [True, False],
        float: [anything, 1.8e9 + chance.random(), -chance.random() / 10 ** chance.randrange(20), 1e300, 0.0],
    }
    return chance.choice(samples.get(column.type.python_type, [text[:16] for text in TEXTS]))


@pytest.fixture
def odd_defaults(mariadb):
    """A server on which a backslash escapes nothing would read QUOTE's text as other values, or as SQL."""
    database = Database(mariadb.new_database())
    settings = {"sql_mode": "NO_BACKSLASH_ESCAPES,ANSI_QUOTES", "character_set_server": "latin1"}
    settings["collation_server"] = "latin1_swedish_ci"

    def swap(tx):
        before = {name: tx.scalar(sa.text(f"SELECT @@GLOBAL.{name}")) for name in settings}
        for name, value in settings.items():
            tx.execute(sa.text(f"SET GLOBAL {name} = :value"), value=value)
        settings.update(before)

    database.write(swap)
    yield
    database.write(swap)
    database.close()


@pytest.mark.server
@pytest.mark.usefixtures("odd_defaults")
@pytest.mark.parametrize("ids", [range(2, 300), range(2, 300, 2)], ids=["a range", "a list"])
def test_mysql_quotes_every_value_so_that_it_arrives_unchanged(mariadb, monkeypatch, ids):
    monkeypatch.setattr(rows, "_STATEMENT_CHARACTERS", 5000)
    job_db, archive, chance = (
        Database(mariadb.new_database()),
        Database(mariadb.new_database()),
        random.Random(1),
    )
    JOB_DB.upgrade(job_db)
    PROVENANCE_DB.upgrade(archive)
    for key in KEYS:
        table, carrier = key.table, rows.LiteralCarrier(key)
        made = {n: {c.name: awkward(c, n, chance) for c in table.c} for n in range(1, 302)}
        job_db.write(lambda tx: tx.each(table.insert(), list(made.values())))  # noqa: B023
        read = job_db.read(lambda tx: carrier.read(tx, ids))  # noqa: B023
        archive.write(lambda tx: carrier.write(tx, read))  # noqa: B023
        arrived = archive.read(lambda tx: tx.rows(sa.select(table).order_by(key)))  # noqa: B023
        secrets = {"secret": ""} if table is tables.attempts else {}
        assert [row._asdict() for row in arrived] == [made[n] | secrets for n in ids]
    job_db.close()
    archive.close()
