"""Upgrades the databases of a server that is stopped, or copies them elsewhere."""

import time
from typing import TypedDict

from dirac_wms.core.errors import Conflict
from dirac_wms.db.backup.copying import require_empty, transfer
from dirac_wms.db.backup.kinds import JOB_DB, KINDS, PROVENANCE_DB, DatabaseKind
from dirac_wms.db.backup.snapshots import snapshots
from dirac_wms.db.counters import all_counters
from dirac_wms.db.database import Database
from dirac_wms.db.installation import Fact, set_facts
from dirac_wms.db.provenance.database import pair_with
from dirac_wms.server.databases import adopt, bring_archive, mark_moved, write_records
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
            done.append({"Database": kind.title, "From": before, "To": database.read(kind.revision)})
        adopt(databases[JOB_DB], server.state, server.shared)
        bring_archive(server.state, server.settings, databases[JOB_DB])
    return done


def copy(server: Installation, urls: dict[DatabaseKind, str]) -> dict[str, int]:
    """Leases, tokens and ids carry over, so that to pilots it is only an outage.

    The sources are refused from then on. Returns counts of rows.
    """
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
        found = adopt(job_db, server.state, server.shared) | {Fact.GENERATION: repr(time.time())}
        pair_with(sources[PROVENANCE_DB], job_db)
        at_rest = _counters(job_db)

        def finish() -> None:
            require_unused()
            if JOB_DB in targets:
                targets[JOB_DB].write(lambda tx: set_facts(tx, found))

        with snapshots(job_db, sources[PROVENANCE_DB]) as pair:
            rows = transfer(dict(zip(KINDS, pair, strict=True)), targets, finish)
        for kind, target in targets.items():
            mark_moved(sources[kind], target)
        if JOB_DB in targets:
            write_records(found, targets[JOB_DB], server.state, server.shared)
        return rows


def _counters(job_db: Database) -> dict[str, int]:
    return job_db.read(all_counters)
