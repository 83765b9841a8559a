"""Upgrades the databases of a server that is stopped, or copies them elsewhere."""

import time
from functools import partial
from typing import TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import Conflict
from dirac_wms.db.copying import require_empty, transfer
from dirac_wms.db.database import Database
from dirac_wms.db.kinds import JOB_DB, KINDS, PROVENANCE_DB, Kind
from dirac_wms.db.snapshots import snapshots
from dirac_wms.db.tables import counters
from dirac_wms.db.tablespaces import enlarge
from dirac_wms.server.upkeep.installation import Installation, opened


class Revisions(TypedDict):
    Database: str
    From: str
    To: str


def upgrade(server: Installation) -> list[Revisions]:
    done: list[Revisions] = []
    with server.existing(alone=True) as databases:
        for kind, database in databases.items():
            before = database.read(kind.revision)
            kind.upgrade(database)
            # An SQL dump that was loaded, or OPTIMIZE TABLE, leaves small files at the same revision.
            database.write(
                partial(enlarge, metadata=kind.metadata, version_table=kind.version_table, again=True)
            )
            done.append({"Database": kind.title, "From": before, "To": database.read(kind.revision)})
    return done


def copy(server: Installation, urls: dict[Kind, str]) -> dict[str, int]:
    """Leases, tokens and ids carry over, so that to pilots it is only an outage. Returns counts of rows."""
    with server.existing(alone=True) as sources, opened(urls) as targets:
        for kind, target in targets.items():
            require_empty(target, kind)
        job_db = sources[JOB_DB]
        at_rest = _counters(job_db)

        def require_unused() -> None:
            if _counters(job_db) != at_rest:
                raise Conflict(f"a server is using {job_db.url}: stop every one, and copy again")

        if server.settings.database_url:
            # A server with another state folder shows only by its Lease Keeper's passes.
            silence = 1 + min(server.settings.lease_seconds / 10, 10)
            age = job_db.read(lambda tx: tx.now) - at_rest["alive"] / 1000
            time.sleep(min(max(silence - age, 0), silence))
            require_unused()
        for kind, source in sources.items():
            kind.upgrade(source)
        at_rest = _counters(job_db)
        with snapshots(job_db, sources[PROVENANCE_DB]) as pair:
            return transfer(dict(zip(KINDS, pair, strict=True)), targets, require_unused)


def _counters(job_db: Database) -> dict[str, int]:
    return {row.name: row.value for row in job_db.read(lambda tx: tx.rows(sa.select(counters)))}
