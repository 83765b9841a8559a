"""Makes a restored Job DB safe in a world that went on after its backup."""

from collections.abc import Sequence, Set

import sqlalchemy as sa

from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import LEASED, State
from dirac_wms.db.backup.copying import has_serial, last_serial, set_last_serial
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import KEYS, Transaction, chunks
from dirac_wms.db.tables import history, loose_files, pilots
from dirac_wms.db.tables.archive_tables import stored
from dirac_wms.db.tables.data_tables import uploads as upload_rows
from dirac_wms.db.tables.server_tables import servers
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data import uploads
from dirac_wms.services.jobdb.attempts import OPEN_ATTEMPTS, interrupt_attempt, is_open
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.second_attempts import state_of
from dirac_wms.services.matching.resources import PilotState
from dirac_wms.services.pilots.service import mark_ended
from dirac_wms.services.servers.membership import forget
from dirac_wms.storage.element import SERVER

_REASON = "The database was restored from a backup, which ends every lease"
_LIVE = sa.select(pilots.c.id).where(pilots.c.state != PilotState.ENDED.value).order_by(pilots.c.id)
# What was given out since the backup is lost with the database, so it has to be overestimated:
# ten of the largest campaigns, and all along more jobs than a server can run.
_BURST_IDS = 10_000_000
_IDS_A_SECOND = 2000
# Time to notice that the wrong backup was restored, and to go back to the database that knows these files.
_STRAY_SECONDS = 7 * 24 * 3600
_LISTED = sa.select(stored.c.sha256).where(stored.c.sha256.in_(KEYS))


def ids_since(seconds: float) -> int:
    return _BURST_IDS + int(_IDS_A_SECOND * max(seconds, 0))


def last_job_id(tx: Transaction) -> int:
    return counter(tx, "job")


def last_sign_of_life(tx: Transaction) -> float:
    """When a server last checked the leases or changed a job."""
    checked = counter(tx, "alive") / 1000
    changed = tx.scalar(sa.select(history.c.time).order_by(history.c.id.desc()).limit(1))
    return float(max(checked, changed or 0))


def set_last_job_id(tx: Transaction, last: int) -> None:
    set_counter(tx, "job", last)


def skip_serials(tx: Transaction, metadata: sa.MetaData, count: int) -> None:
    """So an agent's old record can't name a new pilot, nor an operator's note a new token."""
    for table in filter(has_serial, metadata.sorted_tables):
        set_last_serial(tx, table, last_serial(tx, table) + count)


def list_strays(tx: Transaction, hashes: Sequence[str]) -> None:
    """Leaves to the collector those files of the sandbox store that came after the backup."""
    strays = set(hashes) - {row.sha256 for row in tx.rows_in(_LISTED, hashes)}
    rows = [{"sha256": sha256, "due_at": tx.now + _STRAY_SECONDS} for sha256 in sorted(strays)]
    tx.insert(stored, rows, doomed=False)


def list_stray_data(tx: Transaction, paths: Set[str]) -> None:
    """Likewise for the paths on the server's own store that no replica has."""
    listed = {
        row.path for row in tx.rows(sa.select(loose_files.c.path).where(loose_files.c.element == SERVER))
    }
    due_at = tx.now + _STRAY_SECONDS
    rows = [{"path": path} for path in sorted(paths - listed)]
    tx.insert(loose_files, rows, element=SERVER, job_id=0, number=0, plan="", due_at=due_at)


def drop_open_uploads(db: JobDb) -> None:
    """Their files aren't in the backup, so they must not enter the catalogue."""
    is_open = upload_rows.c.state.in_([uploads.Stage.OPEN.value, uploads.Stage.SILENT.value])
    while db.write(lambda tx: tx.execute(upload_rows.update().where(is_open), heard_at=0).rowcount):
        while uploads.sweep(db):
            pass


def void_leases(db: JobDb, settings: ServerSettings) -> int:
    """Ends every pilot, and with it its token. Returns how many jobs run again, which spends no retry."""

    def void(ledger: Ledger, ids: list[int]) -> int:
        held = ledger.tx.rows_in(OPEN_ATTEMPTS, ids)
        locked = ledger.lock(row.job_id for row in held)
        for row in held:
            if is_open(job := locked[row.job_id], row.number):
                outcome = Outcome.ABANDONED if state_of(job, row.number) is State.QUEUED else Outcome.EVICTED
                interrupt_attempt(ledger, job, row.number, outcome, _REASON, Source.OPERATOR, settings)
        for pilot_id in ids:
            mark_ended(ledger, pilot_id, _REASON)
        return sum(job.state not in LEASED for job in locked.values())

    db.write(lambda tx: forget(tx, [row.id for row in tx.rows(sa.select(servers.c.id))]))
    live = [row.id for row in db.read(lambda tx: tx.rows(_LIVE))]
    return sum(db.change(lambda ledger: void(ledger, list(some))) for some in chunks(live, 200))  # noqa: B023
