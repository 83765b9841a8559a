"""Writes checked submissions to the Job DB, any number of them in one transaction."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.campaigns.progress import Breaker, Intent, JobKind, Phase, Progress
from dirac_wms.core.campaigns.splitting import Extension
from dirac_wms.core.errors import Conflict, MissingSandboxes, Unavailable
from dirac_wms.core.identity import Caller
from dirac_wms.core.states import State
from dirac_wms.db import tables
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import sandboxes
from dirac_wms.db.tables.archive_tables import dependencies, endings
from dirac_wms.services.data.output_names.claims import note_remake
from dirac_wms.services.data.output_names.output_listing import Intention
from dirac_wms.services.jabber import notices
from dirac_wms.services.jobdb import samples
from dirac_wms.services.jobdb.deadlines import set_deadlines
from dirac_wms.services.jobdb.families import sealed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import Ledger, Source
from dirac_wms.services.jobdb.parents import progress_row
from dirac_wms.services.jobdb.sections import Sections, save_sections
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.jobdb.submission import Stored
from dirac_wms.services.optimizer.split_planning import total_jobs
from dirac_wms.services.sandboxes.sandbox_refs import Hold, add_holds, release_holds
from dirac_wms.services.sandboxes.sandboxes import Sandboxes

_UPLOADED = sa.select(sandboxes.c.sha256, sandboxes.c.size).where(
    sandboxes.c.owner == sa.bindparam("owner"), sandboxes.c.sha256.in_(KEYS)
)


_HELD = "Held on submission"
_REQUESTS = sa.select(tables.requests).where(tables.requests.c.sha256.in_(KEYS))


def uploaded(tx: Transaction, owner: str, hashes: Iterable[str]) -> dict[str, int]:
    """The sizes of those input archives that this owner may use."""
    return {row.sha256: row.size for row in tx.rows_in(_UPLOADED, sorted(set(hashes)), owner=owner)}


def hold_inputs(ledger: Ledger, owner: str, job_id: int, sizes: Mapping[str, int]) -> None:
    add_holds(ledger, (Hold(sha256, owner, job_id, True, size) for sha256, size in sizes.items()))
    release_holds(ledger, (Hold(sha256, owner, 0, True, size) for sha256, size in sizes.items()))


def list_dependencies(
    tx: Transaction, job_id: int, needed: Iterable[int], archived: Mapping[int, str]
) -> None:
    """`archived` has the states of those that have left the Job DB."""
    rows = [{"needed_id": other, "state": archived.get(other)} for other in sorted(set(needed))]
    tx.insert(dependencies, rows, job_id=job_id)


class Request(NamedTuple):
    id: str
    sha256: str  # of the owner and the id, or empty if there is no id
    content_sha256: str

    def earlier_job(self, known: dict[str, tuple[str, int]]) -> int:
        """0 unless this is a repetition. `known` is from `known_requests`."""
        content, job_id = known.get(self.sha256, (self.content_sha256, 0))
        if content != self.content_sha256:
            raise Conflict(f"the request id {self.id!r} was used for job {job_id}, which differs")
        return job_id


class Sequel(NamedTuple):
    """What makes a submission the next part of a sample."""

    extension: Extension
    last: Job  # the part whose JDL, sandbox and changes it takes
    withdrawn: tuple[int, ...]  # the killed parts after that one
    request: Request


class SampleChanged(Conflict):
    """Since a Sequel was made."""

    def __init__(self) -> None:
        super().__init__("the sample has changed meanwhile")


@dataclass(frozen=True, slots=True)
class Application:
    """A submission that has passed every check that needs no lock."""

    caller: Caller
    request: Request
    description: jdl.Description
    stored: Stored
    sections: Sections
    hold: bool
    notify: str
    original: Job | None  # the archived job that it copies, and what `modify` had changed there
    changes: str
    needed: Selection  # the jobs that it depends on, and the states of the archived ones
    archived: dict[int, str]
    outputs: Intention | None
    sequel: Sequel | None = None

    @property
    def leaves(self) -> int:
        """Those that it gets ids for. A split by files that doesn't grow gets them once they are known."""
        if self.description.room:
            return self.description.room
        description = self.description
        return 0 if description.kind == "job" or description.divides_files else description.count or 0


def known_requests(tx: Transaction, hashes: Sequence[str]) -> dict[str, tuple[str, int]]:
    """By hash, the hash of the content and the job's id."""
    rows = tx.rows_in(_REQUESTS, list(filter(None, hashes)))
    return {row.sha256: (row.content_sha256, row.job_id) for row in rows}


def register(ledger: Ledger, sandboxes: Sandboxes, batch: Sequence[Application]) -> list[Job | int]:
    """For each, its new job, or the id of the job that the same request has already made."""
    tx = ledger.tx
    known = known_requests(tx, [each.request.sha256 for each in batch])
    new: dict[object, Application] = {}
    for number, each in enumerate(batch):
        if not each.request.earlier_job(known):
            new.setdefault(each.request.sha256 or number, each)
    for owner in {each.caller.owner for each in new.values()}:
        sandboxes.check_quota(tx, owner)
    totals = [total_jobs(each.description, each.leaves) for each in new.values()]
    job_id = ledger.reserve_ids(len(new) + sum(totals)) if new else 0
    made: dict[object, Job] = {}
    sections, rows = {}, []
    for (key, each), total in zip(new.items(), totals, strict=True):
        made[key] = _add_job(ledger, each, job_id, total)
        _enrol(ledger, each, job_id)
        if each.sequel:
            _join_sample(ledger, each.sequel, made[key])
        if each.outputs:
            each.outputs.claim(ledger, job_id, total)
        elif each.stored.remake:
            note_remake(ledger, made[key], each.stored.remake)
        sections[job_id] = each.sections
        if each.request.sha256:
            known[each.request.sha256] = (each.request.content_sha256, job_id)
            rows.append(
                {
                    "sha256": each.request.sha256,
                    "content_sha256": each.request.content_sha256,
                    "job_id": job_id,
                }
            )
        job_id += 1 + total
    save_sections(tx, sections)
    tx.insert(tables.requests, rows)
    return [
        made.pop(each.request.sha256 or number, 0) or each.request.earlier_job(known)
        for number, each in enumerate(batch)
    ]


def _enrol(ledger: Ledger, each: Application, job_id: int) -> None:
    tx, caller, stored, needed = ledger.tx, each.caller, each.stored, each.needed
    if each.description.lifetime_seconds is not None:
        tx.insert_row(endings, job_id=job_id, lifetime=each.description.lifetime_seconds, purge=False)
    set_deadlines(tx, job_id, each.description, is_copy=bool(each.original or stored.remake or each.sequel))
    if each.notify:
        notices.enlist(tx, job_id, caller.owner, each.notify)
    if stored.inputs or needed:
        ledger.exclude_others()  # so that the Job Monitor takes none of these away meanwhile
        hold_inputs(ledger, caller.owner, job_id, usable_sizes(tx, caller, stored.inputs))
        if set(needed.unmatched(tx).ids) - each.archived.keys():
            raise Unavailable("a job that this one depends on is just being archived: try again")
        list_dependencies(tx, job_id, needed.ids, each.archived)


def _join_sample(ledger: Ledger, sequel: Sequel, job: Job) -> None:
    """The lock lets only one of two that were to follow the same part in, and the Job Monitor seal none."""
    ledger.exclude_others()
    tx, (earlier, first, events, *_) = ledger.tx, astuple(sequel.extension)
    parts = samples.parts_of(tx, earlier[0])
    states = samples.live_states(tx, parts)
    if parts != [*earlier, *sequel.withdrawn] or len(states) < len(parts) or sealed(tx, parts):
        raise SampleChanged
    if any(states[part] != State.KILLED for part in sequel.withdrawn):
        raise SampleChanged
    tx.change_in(tables.extensions.delete().where(tables.extensions.c.job_id.in_(KEYS)), sequel.withdrawn)
    tx.insert_row(tables.extensions, job_id=job.id, sample_id=earlier[0])
    ledger.remark(
        job, f"Extends job {earlier[-1]} by the events {first} to {first + events - 1}", Source.RECEIVER
    )


def usable_sizes(tx: Transaction, caller: Caller, inputs: dict[str, str]) -> dict[str, int]:
    sizes = uploaded(tx, caller.owner, inputs.values())
    require_none(set(inputs.values()) - sizes.keys())
    return sizes


def require_none(missing: set[str]) -> None:
    if missing:
        raise MissingSandboxes(
            f"{len(missing)} input archives must be uploaded first", sha256=sorted(missing)
        )


def _add_job(ledger: Ledger, each: Application, job_id: int, total: int) -> Job:
    caller, description, changes = each.caller, each.description, each.changes
    is_parent = description.kind != "job"
    label = description.label(None if is_parent else 0, job_id)
    retries = description.retries(0)
    job = Job(
        id=job_id,
        kind=(JobKind.PARENT if is_parent else JobKind.JOB).value,
        parent_id=0,
        position=0,
        owner=caller.owner,
        owner_group=caller.group,
        name=label.name,
        job_type=label.job_type,
        job_group=label.group,
        listed_group=label.group or None,
        submitted_at=ledger.tx.now,
        max_failures=retries.payload,
        max_losses=retries.shallow,
        changes="" if is_parent else changes,
    )
    ledger.add(job, "Being split" if is_parent else "Accepted", Source.RECEIVER)
    if each.original:
        ledger.remark(job, f"A copy of the archived job {each.original.id}", Source.RECEIVER)
    if each.hold:
        ledger.move(job, State.HELD, _HELD, Source.RECEIVER)
    if is_parent:
        progress = Progress(
            job_id, job_id + 1, total, each.leaves, description.merge.fan_in if description.merge else 0
        )
        progress.changes = changes
        if isinstance(description, jdl.Combined) and total:
            progress.blocks = description.layout.text
        if description.room:
            progress.total = progress.leaves = 0
        if description.is_open_ended:
            progress.files_taken = 0
        if (
            description.depends_on
            or description.room
            or description.divides_files
            or (each.outputs and not each.outputs.is_small)
        ):
            progress.phase = Phase.CHECK
        if not description.holds_on_failures:
            progress.breaker = Breaker.OFF
        if each.hold:
            progress.intent, progress.reason = Intent.HOLD, _HELD
        ledger.tx.insert_tuples(tables.progress, [progress_row(progress)])
        ledger.notification.splitting = True
    elif not each.hold:
        ledger.make_due(job, 0)  # ahead of any campaign that is being released
    return job
