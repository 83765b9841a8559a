"""Gives a submission the next version of its program, and runs its failed jobs or all of them with that.

One transaction stores the version. From then on the Optimizer gives it to every job that it takes up. Passes
over the subjobs do the rest, a chunk at a time, and any server can go on with one after a crash.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.campaigns.progress import TRIPPED_REASON, Breaker, Intent, Mending, Progress
from dirac_wms.core.errors import BadInput, Conflict, NotPermitted, TooLarge
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.pacing import give_way
from dirac_wms.core.records import Mended
from dirac_wms.core.states import LEASED, State
from dirac_wms.db import tables
from dirac_wms.db.database import Transaction
from dirac_wms.jdl.differences import changed_attributes
from dirac_wms.services.archive.job_monitor import JobMonitor
from dirac_wms.services.control.commands import Reschedule
from dirac_wms.services.jobdb import samples
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.families import sealed
from dirac_wms.services.jobdb.jobs import Job, decode_changes
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.sections import pack_jdl, save_sections
from dirac_wms.services.jobdb.submission import Stored, Submission
from dirac_wms.services.receiver.registration import Request, hold_inputs, known_requests, usable_sizes
from dirac_wms.services.receiver.service import JobReceiver, hash_of
from dirac_wms.services.redo.mend_passes import MendPasses, mend_lone_job, pending_redo
from dirac_wms.services.redo.service import Redo
from dirac_wms.services.redo.versions import Versions
from dirac_wms.services.sandboxes.sandboxes import Sandboxes

MOST_VERSIONS = 1000
# A call works this long itself, and its caller repeats it to wait for the rest.
_FOLLOW_UP_SECONDS = 10
_OLD_ATTEMPT = (
    sa.select(tables.jobs.c.id)
    .where(tables.jobs.c.state.in_([state.value for state in LEASED]))
    .where(
        tables.jobs.c.parent_id + 0 == sa.bindparam("root"), tables.jobs.c.version < sa.bindparam("newest")
    )
    .limit(1)
)


class Wish(NamedTuple):
    """What `mend` is asked for."""

    text: str
    is_for_all: bool
    inputs: Mapping[str, str]
    request_id: str = ""
    dialect: str = ""
    file_name: str = ""
    input_digest: str = ""


class _Part(NamedTuple):
    """A submission that a mend changes."""

    root: Job
    parent: Progress | None
    old: Submission
    new: Stored | None


class Mender:
    def __init__(
        self,
        db: JobDb,
        reader: JobReader,
        descriptions: Descriptions,
        receiver: JobReceiver,
        sandboxes: Sandboxes,
        monitor: JobMonitor,
        versions: Versions,
        passes: MendPasses,
        redo: Redo,
    ) -> None:
        self._db = db
        self._reader = reader
        self._descriptions = descriptions
        self._receiver = receiver
        self._sandboxes = sandboxes
        self._monitor = monitor
        self._versions = versions
        self._passes = passes
        self._redo = redo

    def mend(self, caller: Caller, job_id: int, wish: Wish) -> Mended:
        """The same `request_id` mends once. Repeat it until the answer is `Done`."""
        content = hash_of(job_id, wish.text, wish.is_for_all, wish.dialect, wish.input_digest or wish.inputs)
        key = hash_of(caller.owner, "mend", wish.request_id) if wish.request_id else ""
        request = Request(wish.request_id, key, content)
        while True:
            self._own(caller, job_id)
            if self._db.read(lambda tx: request.earlier_job(known_requests(tx, [key]))):
                break
            try:
                if self._begin(caller, job_id, wish, request):
                    break
            except (BadInput, Conflict):
                # It may be this very request that another server has just carried out.
                if not self._db.read(lambda tx: known_requests(tx, [key])):
                    raise
        return self._answer(caller, job_id, key, self._follow_up(job_id))

    def _follow_up(self, root_id: int) -> dict[int, str]:
        """Says, by submission, why archived later stages can't run again."""
        deadline, lost = time.monotonic() + _FOLLOW_UP_SECONDS, dict[int, str]()
        parts = self._db.read(lambda tx: samples.parts_of(tx, root_id))
        while True:
            if not any(self._passes.step(part, is_awaited=True) for part in parts):
                if not (redo_id := self._db.read(lambda tx: max(pending_redo(tx, part) for part in parts))):
                    return lost
                lost |= self._redo.finish(redo_id, deadline)
            if time.monotonic() >= deadline:
                return lost
            give_way()

    def _own(self, caller: Caller, job_id: int) -> tuple[Job, Progress | None]:
        job, parent = self._reader.job(
            caller, job_id, lambda tx, job: (job, load_progress(tx, [job_id]).get(job_id))
        )
        if job.owner != caller.owner:
            raise NotPermitted(
                f"only {job.owner} can mend job {job_id}, since the program runs in their name"
            )
        if job.owner_group != caller.group:
            raise NotPermitted(
                f"job {job_id} is of the group {job.owner_group}, and this token of {caller.group}"
            )
        if job.parent_id:
            raise BadInput(
                f"job {job_id} is a subjob, and has its parent's program: mend job {job.parent_id}"
            )
        return job, parent

    def _begin(self, caller: Caller, job_id: int, wish: Wish, request: Request) -> bool:
        """False if a job has changed since it was read. All the parts of a sample have one program."""
        ids = self._db.read(lambda tx: samples.parts_of(tx, job_id))
        parts, is_resumed = [], False
        for root, parent in (self._own(caller, part) for part in ids):
            old = self._descriptions.of(root)
            new = self._next_version(caller, root, parent, old, wish, request)
            if (
                not new
                and parent
                and parent.mending
                and wish.is_for_all == (parent.mending != Mending.FAILED)
            ):
                is_resumed = True  # the command was cut short, and is given again
            elif new or (wish.is_for_all and parent and self._has_old_work(root, parent)):
                parts.append(_Part(root, parent, old, new))
        if is_resumed:
            return True
        if not parts:
            version = self._own(caller, job_id)[0].version
            raise BadInput(
                f"this changes nothing: job {job_id} has the same JDL and files as version {version}"
            )
        _require_work([(part.root, part.parent) for part in parts], wish.is_for_all)
        # Every attempt from now on has the new version, and with it a whole sandbox.
        self._monitor.bring_back(job_id, with_inputs=False, with_results=not wish.is_for_all)

        def begin(ledger: Ledger) -> bool:
            tx = ledger.tx
            if not parts[0].parent:
                ledger.lock([job_id])
            ledger.exclude_others()
            jobs = ledger.lock(part.root.id for part in parts)
            now = [(job.version, job.owner) for job in jobs.values()]
            if now != [(part.root.version, part.root.owner) for part in parts] or sealed(tx, ids):
                return False
            if known_requests(tx, [request.sha256]) or samples.parts_of(tx, job_id) != ids:
                return False
            parents = load_progress(tx, list(jobs))
            _require_work([(job, parents.get(job.id)) for job in jobs.values()], wish.is_for_all)
            self._sandboxes.check_quota(tx, caller.owner)
            if request.sha256:
                keys = {"sha256": request.sha256, "content_sha256": request.content_sha256}
                tx.insert_row(tables.requests, job_id=job_id, **keys)
            for job, (_, parent, old, new) in zip(jobs.values(), parts, strict=True):
                stored = new or old.stored
                hold_inputs(ledger, job.owner, job.id, usable_sizes(tx, caller, stored.inputs))
                if new:
                    save_sections(tx, {job.id: pack_jdl(new)})
                if parent:
                    _mend_parent(ledger, job, stored, wish.is_for_all, old.description.holds_on_failures)
                else:
                    mend_lone_job(ledger, job, stored.version, wish.is_for_all)
            return True

        return self._db.change(begin)

    def _next_version(
        self,
        caller: Caller,
        root: Job,
        parent: Progress | None,
        old: Submission,
        wish: Wish,
        request: Request,
    ) -> Stored | None:
        """None if it is the same as `old`."""
        if old.stored.remake:
            raise BadInput(
                f"job {root.id} repeats job {old.stored.remake.job_id} as it was, and can't be mended"
            )
        if old.stored.edition != jdl.EDITION:
            raise BadInput(
                f"job {root.id} was submitted to a release that read JDL otherwise: submit it anew"
            )
        if root.version >= MOST_VERSIONS:
            raise TooLarge(f"job {root.id} has {MOST_VERSIONS} versions, which is the limit: submit it anew")
        file_name = wish.file_name or "job.jdl"
        written = jdl.parse(wish.text, file_name, wish.dialect or None)
        if written.needs_args:
            raise BadInput("the JDL has placeholders such as $1: fill them with --arg")
        attributes = changed_attributes(old.description, written)
        for name in decode_changes(parent.changes if parent else root.changes).keys() & attributes:
            raise BadInput(f"{name} was set with `modify`, which overrules the JDL: change it with `modify`")
        stored = msgspec.structs.replace(
            self._descriptions.stored(root.id), text=wish.text, file_name=file_name
        )
        description = self._descriptions.parse(root.id, stored).description
        inputs = self._receiver.check_program(caller, description, wish.inputs)
        new = Submission(msgspec.structs.replace(stored, inputs=inputs), description)
        return self._versions.following(old, new, attributes, request.sha256)

    def _has_old_work(self, root: Job, parent: Progress) -> bool:
        def runs(tx: Transaction) -> bool:
            return bool(tx.row(_OLD_ATTEMPT, root=root.id, newest=root.version))

        return root.version > 1 and (any(parent.results_by_version[:-1]) or self._db.read(runs))

    def _answer(self, caller: Caller, job_id: int, request: str, lost: Mapping[int, str]) -> Mended:
        root, parent = self._own(caller, job_id)
        mends = (self._descriptions.stored(job_id, version).mend for version in range(root.version, 1, -1))
        own = next((mend for mend in mends if mend and mend.request == request), None)
        parts = self._db.read(lambda tx: load_progress(tx, samples.parts_of(tx, job_id))).values()
        is_mending = any(part.mending for part in parts)
        return {
            "JobID": job_id,
            "Version": own.version if own else root.version,
            "Changed": own.changed if own else [],
            "Done": not (is_mending if parent else self._db.read(lambda tx: pending_redo(tx, job_id))),
            "NotRedone": [{"JobID": other, "Reason": reason} for other, reason in sorted(lost.items())],
        }


def _require_work(parts: Sequence[tuple[Job, Progress | None]], is_for_all: bool) -> None:
    for job, _ in (part for part in parts if part[1] and part[1].mending):
        raise Conflict(
            f"job {job.id} is still being mended to version {job.version}: try again when that ends"
        )
    if is_for_all:
        return
    job, parent = parts[-1]
    if all(j.state is State.OUTPUTREADY and (not p or p.counts[j.state] == p.total) for j, p in parts):
        raise Conflict(f"nothing of job {job.id} has failed or is still to run: --all runs it again")
    if not parent and job.state in LEASED - {State.QUEUED}:
        raise Conflict(f"job {job.id} is running: wait for its end, or stop it with --all")


def _mend_parent(ledger: Ledger, job: Job, stored: Stored, is_for_all: bool, holds_on_failures: bool) -> None:
    def edit(parent: Progress) -> None:
        parent.results_by_version = [*parent.results_by_version, 0][: stored.version]
        parent.mending, parent.mended = (Mending.STOPPING if is_for_all else Mending.FAILED).value, 0
        if parent.intent is Intent.KILL or parent.reason.startswith(TRIPPED_REASON):
            parent.intent, parent.reason = Intent.RUN, ""
        Reschedule(Caller(Role.USER, job.owner)).edit_parent(parent)
        # The new version's first jobs may all fail too.
        parent.breaker, parent.misfires = Breaker.ARMED if holds_on_failures else Breaker.OFF, 0

    job.version = stored.version
    whom = "all subjobs" if is_for_all else "the subjobs that have no result"
    ledger.remark(job, f"Mended by {job.owner}: version {job.version} is for {whom}", Source.USER)
    ledger.edit_parent(job.id, edit)
    ledger.notification.splitting = True
