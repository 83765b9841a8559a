"""The files that a pilot fetches and uploads for one of its attempts."""

import hmac
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.errors import NotPermitted, StaleAttempt
from dirac_wms.db.counters import counter
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import attempts, files, pilots, results
from dirac_wms.services.jobdb.attempts import is_open
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.matching.resources import resource
from dirac_wms.services.sandboxes.sandbox_refs import Hold
from dirac_wms.services.sandboxes.sandboxes import Sandboxes
from dirac_wms.services.staging.assignments import job_inputs
from dirac_wms.storage.sandboxes import SandboxStore, Upload
from dirac_wms.wire.staging import CHECKING_LEVEL

THIS_ATTEMPT = sa.and_(attempts.c.job_id == sa.bindparam("job"), attempts.c.number == sa.bindparam("attempt"))
_HOLDER = sa.select(attempts.c.pilot_id, attempts.c.secret).where(THIS_ATTEMPT)


class Reach(NamedTuple):
    """How a pilot can get at storage."""

    close: Sequence[str]  # the elements that are close to it
    checks: bool  # whether it has CHECKING_LEVEL


class Claim(NamedTuple):
    """A pilot's claim that it holds an attempt."""

    pilot_id: int
    job_id: int
    number: int
    key: str

    def row_of(self, table: sa.Table) -> sa.ColumnElement[bool]:
        return sa.and_(table.c.job_id == self.job_id, table.c.number == self.number)

    def verify(self, tx: Transaction) -> Job:
        attempt = tx.row(_HOLDER, job=self.job_id, attempt=self.number)
        job = tx.row(SELECT_JOBS, keys=[self.job_id])
        if not job and self.job_id <= counter(tx, "archived_id"):
            raise self.stale()
        if not (
            attempt
            and attempt.pilot_id == self.pilot_id
            and hmac.compare_digest(attempt.secret.encode(), self.key.encode())
        ):
            raise NotPermitted(f"attempt {self.number} of job {self.job_id} is not this pilot's")
        return Job.from_row(job)

    def verify_open(self, tx: Transaction) -> Job:
        """The job as this attempt sees it: `attempts` is its own number, also if it is a second attempt."""
        job = self.verify(tx)
        if not is_open(job, self.number):
            raise self.stale()
        job.attempts = self.number
        return job

    def reach(self, tx: Transaction) -> Reach:
        row = tx.row(sa.select(*pilots.c["site", "shape", "node"]).where(pilots.c.id == self.pilot_id))
        pilot = resource(*row)
        return Reach(pilot.shape.storage_elements, pilot.pilot_level >= CHECKING_LEVEL)

    def stale(self) -> StaleAttempt:
        return StaleAttempt(f"attempt {self.number} of job {self.job_id} has ended")


class Transfers:
    def __init__(
        self, db: JobDb, descriptions: Descriptions, store: SandboxStore, sandboxes: Sandboxes
    ) -> None:
        self._sandboxes = sandboxes
        self._db = db
        self._descriptions = descriptions
        self._store = store

    def open_input(self, claim: Claim, sha256: str) -> tuple[BinaryIO, int]:
        job = self._db.read(claim.verify_open)
        inputs = job_inputs(self._descriptions.of(job), self._descriptions.payload(job))
        if not any(item["sha256"] == sha256 for item in inputs):
            raise NotPermitted(f"job {job.id} has no such input")
        size = self._store.size(sha256)
        return self._store.open(sha256), size

    def check_upload(self, claim: Claim, kind: str) -> Job:
        return self._db.read(lambda tx: _check_upload(tx, claim, kind))

    def keep_upload(self, claim: Claim, kind: str, upload: Upload) -> None:
        """The file belongs to this attempt alone, and nobody sees it before the attempt's final report."""

        def record(ledger: Ledger) -> Hold:
            locked = ledger.lock([claim.job_id])
            _check_upload(ledger.tx, claim, kind)
            ledger.tx.execute(files.delete().where(claim.row_of(files), files.c.kind == kind))
            ledger.tx.insert_row(
                files,
                job_id=claim.job_id,
                number=claim.number,
                kind=kind,
                size=upload.size,
                sha256=upload.sha256,
            )
            return Hold(upload.sha256, locked[claim.job_id].owner, claim.job_id, False, upload.size)

        self._sandboxes.keep(upload, record)


def _check_upload(tx: Transaction, claim: Claim, kind: str) -> Job:
    """A stale attempt may still leave its logs, once."""
    job = claim.verify(tx)
    if not is_open(job, claim.number) and (
        kind == "output" or tx.row(sa.select(results.c.number).where(claim.row_of(results)))
    ):
        raise claim.stale()
    return job
