"""Submits a sample's JDL again for the events after its last, once it is sure that all can be merged."""

from collections.abc import Sequence

from dirac_wms import jdl
from dirac_wms.core.campaigns.splitting import Extension
from dirac_wms.core.errors import BadInput, Conflict, MissingSandboxes, NotPermitted, TooLarge, Unavailable
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.limits import EVENTS, SAMPLE_PARTS
from dirac_wms.core.pacing import paced
from dirac_wms.core.states import State
from dirac_wms.db.database import Transaction, chunks
from dirac_wms.services.archive.job_monitor import JobMonitor
from dirac_wms.services.data import lineage
from dirac_wms.services.data.replicas import files_named
from dirac_wms.services.jobdb import samples
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.submission import Submission
from dirac_wms.services.receiver.registration import SampleChanged, Sequel
from dirac_wms.services.receiver.service import Acceptance, JobReceiver
from dirac_wms.services.sandboxes.outputs import published
from dirac_wms.storage.sandboxes import SandboxStore

_JOBS_A_READ = 200
# Each time that one loses to another extension, that other has been registered.
_MOST_TRIES = 50
_ANEW = "Submit all the events anew"


class Extender:
    """It works in the request's own thread. Nothing is stored but by the one transaction that registers."""

    def __init__(
        self,
        db: JobDb,
        reader: JobReader,
        descriptions: Descriptions,
        receiver: JobReceiver,
        job_monitor: JobMonitor,
        store: SandboxStore,
    ) -> None:
        self._db = db
        self._reader = reader
        self._descriptions = descriptions
        self._receiver = receiver
        self._job_monitor = job_monitor
        self._store = store

    def extend(self, caller: Caller, job_id: int, events: int, request_id: str = "") -> Acceptance:
        """`job_id` is any part of the sample. The same `request_id` gives the same job."""
        named = self._reader.job(caller, job_id, lambda tx, job: job)
        if not 1 <= events <= EVENTS:
            raise BadInput(f"a sample can be extended by 1 to {EVENTS:,} events")
        if not caller.is_operator and named.owner_group != caller.group:
            raise NotPermitted(
                f"job {job_id} is of the group {named.owner_group}, and this token of {caller.group}"
            )
        _require_sample(named, self._descriptions.get(named.root_id))
        owner = Caller(Role.USER, named.owner, named.owner_group)
        request = self._receiver.request(owner, request_id, "extend", job_id, events)
        for _ in range(_MOST_TRIES):
            if repeated := self._receiver.repeated(owner, request):
                return repeated
            self._job_monitor.bring_back(job_id, with_inputs=False)
            try:
                parts, withdrawn = self._parts(job_id)
                last = parts[-1]
                sequel = Sequel(self._following(parts, events), last, withdrawn, request)
                self._require_results(parts)
                accepted = self._receiver.extend(sequel)
            except SampleChanged:
                continue
            except MissingSandboxes:
                raise Conflict(f"the input sandbox of job {last.id} is no longer kept. {_ANEW}") from None
            notes = (
                f"job {part} was killed, so it leaves the sample, and this job takes its events"
                for part in withdrawn
            )
            return {"job": accepted["job"], "warnings": [*accepted["warnings"], *notes]}
        raise Unavailable(f"the sample of job {job_id} is being extended by many others: try again")

    def _parts(self, job_id: int) -> tuple[list[Job], tuple[int, ...]]:
        """Those that stay, and the killed extensions at the end, which don't."""

        def read(tx: Transaction) -> list[Job]:
            rows = tx.rows_in(SELECT_JOBS, ids := samples.parts_of(tx, job_id))
            if len(rows) < len(ids):
                raise SampleChanged
            return sorted(map(Job.from_row, rows), key=lambda job: job.id)

        parts, withdrawn = self._reader.live(read), list[int]()
        if self._descriptions.get(parts[0].id).description.extension:
            raise Conflict(f"job {job_id} has left its sample, which was extended anew while it was killed")
        while parts[-1].state is State.KILLED and parts[-1].id != job_id and len(parts) > 1:
            withdrawn.insert(0, parts.pop().id)
        for part in (part for part in parts if part.state in (State.FAILED, State.KILLED)):
            how = "has failed" if part.state is State.FAILED else "was killed"
            raise Conflict(f"job {part.id} {how}, so the sample couldn't be merged: reschedule it first")
        if len(parts) >= SAMPLE_PARTS:
            raise TooLarge(f"a sample may have at most {SAMPLE_PARTS} parts")
        return parts, tuple(withdrawn)

    def _following(self, parts: Sequence[Job], events: int) -> Extension:
        last = self._descriptions.get(parts[-1].id).description
        first_event = sum(last.events.span)
        if first_event + events > 2 * EVENTS:
            raise TooLarge(f"events are numbered up to {2 * EVENTS:,}")
        # A part that is still being measured may come to have any index that it has room for.
        first_index = last.first_index + (last.count or last.room)
        return Extension(tuple(part.id for part in parts), first_event, events, first_index)

    def _require_results(self, parts: Sequence[Job]) -> None:
        """What their subjobs have made must still be there, and what they read must be unchanged."""
        for part in parts:
            parent = self._db.read(lambda tx: load_progress(tx, [part.id])).get(part.id)  # noqa: B023
            if not parent:
                raise SampleChanged
            description = self._descriptions.of(part).description
            is_closed = parent.total > parent.leaves
            ids = parent.ids(range(min(parent.created, parent.total - is_closed)))
            takes_data = not self._descriptions.leaves_data(description, part.job_type)
            for some in paced(chunks(ids, _JOBS_A_READ)):
                if loss := self._db.read(lambda tx: self._loss(tx, some, takes_data)):  # noqa: B023
                    raise Conflict(f"job {part.id} can't be extended, since {loss}")

    def _loss(self, tx: Transaction, job_ids: Sequence[int], takes_data: bool) -> str:
        rows = tx.rows_in(SELECT_JOBS, job_ids)
        done = [job for job in map(Job.from_row, rows) if job.state is State.OUTPUTREADY]
        outputs = published(tx, done)
        for job in done:
            stored = (row for row in outputs[job.id][1].values() if row.data is None and not row.element)
            if job.has_lost_output or not all(self._store.has(row.sha256) for row in stored if row.size):
                return f"the output of its subjob {job.id} is no longer kept. {_ANEW}"
        made = lineage.uses(tx, job_ids, "made") if takes_data else {}
        uses = [(job, use, True) for job in done for use in made.get((job.id, job.attempts), ())]
        # As a rule all subjobs read the same files, so one stands for these.
        for job in done[-1:]:
            uses += ((job, use, False) for use in lineage.uses(tx, [job.id], "read")[job.id, job.attempts])
        files = files_named(tx, {use.name for _, use, _ in uses})
        for job, (name, sha256), is_made in uses:
            file = files.get(name)
            if is_made and not (file and file.sha256 == sha256 and file.elements):
                return (
                    f"{name}, which its subjob {job.id} made, is gone or replaced. `remake` can bring it back"
                )
            if file and file.sha256 != sha256:
                return f"its input {name} has been replaced, so results would mix: `redo` that file first"
        return ""


def _require_sample(job: Job, submission: Submission) -> None:
    if job.parent_id:
        raise BadInput(f"job {job.id} is a subjob: name its parent {job.parent_id}")
    if submission.description.kind != "events":
        raise BadInput(
            f"job {job.id} can't be extended: only a split by events, with no Parameters or Nodes, can"
        )
    if submission.stored.edition < jdl.EDITION:
        raise BadInput(
            f"job {job.id} can't be extended, since an earlier release gave it other names and seeds"
        )
