"""The installation's id as a database stores it, whether that database is current, and what is on hold."""

from enum import StrEnum

import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.tables.server_tables import installation


class Fact(StrEnum):
    # In both databases.
    ID = "id"  # random, and kept by copies and restores
    RESTORED_AT = "restored_at"  # tells a restored pair from the pair that it replaces
    MOVED_TO = "moved_to"  # the database that `db copy` has put in this one's place
    # In the Job DB only.
    GENERATION = "generation"  # the time of the last copy or restore
    PAUSED = "paused"  # the time of the restored backup, until `db resume`
    TRIAL = "trial"  # the installation that it was restored from lives on
    DELEGATORS = "delegators"  # the owners whose credentials the restore lacked, as JSON


# With a suffix of its own, the time until which a backup keeps files from being deleted.
BACKUP = "backup:"

Facts = dict[str, str]


def facts(tx: Transaction) -> Facts:
    return {row.name: row.value for row in tx.rows(sa.select(installation))}


def facts_if_any(tx: Transaction) -> Facts:
    """For a database that may be empty, or of an older release."""
    return facts(tx) if sa.inspect(tx.connection).has_table(installation.name) else {}


def set_facts(tx: Transaction, values: Facts) -> None:
    """An empty value removes the fact."""
    tx.execute(installation.delete().where(installation.c.name.in_(list(map(str, values)))))
    tx.insert(installation, [{"name": str(name), "value": value} for name, value in values.items() if value])


def is_being_backed_up(tx: Transaction) -> bool:
    return any(name.startswith(BACKUP) and float(until) > tx.now for name, until in facts(tx).items())


def may_delete_files(tx: Transaction) -> bool:
    """Not what a backup has yet to read, nor what the original of a restored installation may still use."""
    return facts(tx).keys().isdisjoint((Fact.PAUSED, Fact.TRIAL)) and not is_being_backed_up(tx)


def are_a_pair(job_db: Facts, archive: Facts) -> bool:
    """An archive of an older release has no id yet."""
    is_same = archive.get(Fact.ID) in (None, job_db.get(Fact.ID))
    return is_same and archive.get(Fact.RESTORED_AT) == job_db.get(Fact.RESTORED_AT)
