"""Gives an attempt the checkpoint to start from, and takes its new ones."""

import contextlib
from collections.abc import Callable, Container
from dataclasses import replace
from typing import BinaryIO

import sqlalchemy as sa

from dirac_wms.core.checkpoints import Checkpoint, Saving
from dirac_wms.core.errors import NotFound, NotPermitted
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import attempts
from dirac_wms.services.checkpoints.discarding import holds_on, release_checkpoint
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.sandboxes.sandbox_refs import Hold
from dirac_wms.services.sandboxes.sandboxes import Sandboxes
from dirac_wms.services.staging.transfers import THIS_ATTEMPT, Claim
from dirac_wms.storage.sandboxes import SandboxStore, Upload
from dirac_wms.wire.checkpoints import Offer, Resumption, Saved

_RESUMED = sa.select(attempts.c.resumed_seconds).where(THIS_ATTEMPT)
_NOTE = attempts.update().where(THIS_ATTEMPT)


class _Behind(Exception):
    """The job has this checkpoint already, or a later one from its other attempt."""


class Checkpoints:
    """A checkpoint is a file of the sandbox store that its job holds, so quotas and backups cover it."""

    def __init__(
        self,
        db: JobDb,
        descriptions: Descriptions,
        store: SandboxStore,
        sandboxes: Sandboxes,
        run_alike: Callable[[Job, int], bool],
    ) -> None:
        self._run_alike = run_alike
        self._db = db
        self._descriptions = descriptions
        self._store = store
        self._sandboxes = sandboxes

    def admit(self, claim: Claim) -> Job:
        """Refuses an attempt that has ended, and one of a job that makes no checkpoints."""
        job = self._db.read(claim.verify_open)
        if not self._descriptions.payload(job).checkpoint_exit_code:
            raise NotPermitted(f"job {job.id} has no CheckpointFiles")
        return job

    def resume(self, claim: Claim, asked: Resumption) -> Saved | None:
        """Drops a checkpoint that this attempt can't use, and says so in the job's history."""

        def settle(ledger: Ledger) -> Saved | None:
            job = _lock(ledger, claim)
            saving = job.learning.saving or Saving()
            if (last := saving.last) and (flaw := _flaw(ledger.tx, job, last, asked, versions)):
                release_checkpoint(ledger, job.id, last)
                restarts = saving.restarts + 1 if last.version == job.version else 0
                saving, last = Saving(restarts=restarts), None
                ledger.remark(job, f"Starts afresh, since its checkpoint {flaw}", Source.PILOT)
            elif last:
                saving = replace(saving, last=replace(last, version=job.version))
                text = f"Goes on from checkpoint {last.serial}, which attempt {last.attempt} saved"
                ledger.remark(job, text, Source.PILOT)
            job.learning = replace(job.learning, saving=saving)
            ledger.save(job)
            _note(ledger.tx, claim, resumed_seconds=last.seconds if last else 0.0)
            return {"sha256": last.sha256, "serial": last.serial, "content": last.content} if last else None

        versions = self._usable_versions(self.admit(claim))
        return self._db.change(settle)

    def _usable_versions(self, job: Job) -> set[int]:
        """A mend of the merge, of another node or of the resources leaves this job's program as it was."""
        last = job.learning.saving.last if job.learning.saving else None
        if last and last.version != job.version and self._run_alike(job, last.version):
            return {job.version, last.version}
        return {job.version}

    def open(self, claim: Claim, sha256: str) -> tuple[BinaryIO, int]:
        last = self._db.read(claim.verify_open).checkpoint
        if not last or last.sha256 != sha256:
            raise NotFound(f"job {claim.job_id} has no such checkpoint")
        size = self._store.size(sha256)
        return self._store.open(sha256), size

    def keep(self, claim: Claim, offer: Offer, upload: Upload) -> None:
        """One transaction puts it in the last one's place, once all of it is stored."""

        def record(ledger: Ledger) -> Hold:
            job, tx = _lock(ledger, claim), ledger.tx
            saving = job.learning.saving or Saving()
            last = saving.last
            if last and last.made_from == offer["made_from"] and last.serial >= offer["serial"]:
                raise _Behind
            before = tx.scalar(_RESUMED, job=job.id, attempt=claim.number) or 0.0
            _note(tx, claim, saved_seconds=offer["seconds"])
            if last:
                release_checkpoint(ledger, job.id, last)
            new = Checkpoint(
                sha256=upload.sha256,
                serial=offer["serial"],
                content=offer["content"],
                made_from=offer["made_from"],
                size=upload.size,
                attempt=claim.number,
                version=job.version,
                seconds=before + offer["seconds"],
                saved_at=tx.now,
            )
            job.learning = replace(job.learning, saving=replace(saving, last=new, has_progressed=True))
            ledger.save(job)
            return Hold(upload.sha256, job.owner, job.id, False, upload.size)

        with contextlib.suppress(_Behind):
            self._sandboxes.keep(upload, record)


def _lock(ledger: Ledger, claim: Claim) -> Job:
    locked = ledger.lock([claim.job_id])
    claim.verify_open(ledger.tx)
    return locked[claim.job_id]


def _note(tx: Transaction, claim: Claim, **values: float) -> None:
    tx.execute(_NOTE, job=claim.job_id, attempt=claim.number, **values)


def _flaw(tx: Transaction, job: Job, last: Checkpoint, asked: Resumption, versions: Container[int]) -> str:
    if last.version not in versions:
        return "was made by an earlier version of its program"
    if not holds_on(tx, job.id, last):
        return "went when it was archived"
    if last.made_from != asked["made_from"]:
        return "was made from other input"
    return "is damaged or lost" if last.sha256 == asked["damaged"] else ""
