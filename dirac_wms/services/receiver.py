"""The Job Receiver: checks a submission, and acknowledges it once it is on disk."""

import hashlib
from collections.abc import Mapping
from typing import TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, Conflict, MissingSandboxes, TooLarge, Unavailable
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.limits import MB, PAGE_ROWS
from dirac_wms.core.progress import Intent, Kind, Phase, Progress
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import requests, sandboxes
from dirac_wms.services import admission
from dirac_wms.services.archive.enrolment import hold_inputs, list_dependencies, set_times, uploaded
from dirac_wms.services.archive.holds import Hold
from dirac_wms.services.archive.reading import JobReader
from dirac_wms.services.archive.sandboxes import Sandboxes
from dirac_wms.services.descriptions import Descriptions, Stored, Submission, pack_jdl, save_sections
from dirac_wms.services.jabber import notices
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import SELECT_JOBS, JobDb, Ledger, Source
from dirac_wms.services.monitoring import shown_records
from dirac_wms.services.parents import save_progress
from dirac_wms.services.planning import total_jobs
from dirac_wms.services.records import JobRecord
from dirac_wms.services.selection import Selection
from dirac_wms.services.settings import ServerSettings
from dirac_wms.services.sites import registered_ces
from dirac_wms.services.stand_in import StandIn
from dirac_wms.services.stores import Stores
from dirac_wms.services.why import Foresight
from dirac_wms.storage.sandboxes import SandboxStore, Upload, check_sha256

_HELD = "Held on submission"
_REQUEST = sa.select(requests).where(requests.c.sha256 == sa.bindparam("hash"))


class Acceptance(TypedDict):
    job: JobRecord
    warnings: list[str]


class JobReceiver:
    def __init__(
        self,
        db: JobDb,
        descriptions: Descriptions,
        store: SandboxStore,
        stores: Stores,
        settings: ServerSettings,
        reader: JobReader,
        sandboxes: Sandboxes,
        foresight: Foresight,
    ) -> None:
        self._foresight = foresight
        self._reader = reader
        self._sandboxes = sandboxes
        self._db = db
        self._descriptions = descriptions
        self._store = store
        self._stores = stores
        self._settings = settings

    def keep_sandbox(self, caller: Caller, upload: Upload) -> None:
        def record(ledger: Ledger) -> Hold:
            ledger.exclude_others()
            tx = ledger.tx
            self._sandboxes.check_quota(tx, caller.owner, upload)
            if not uploaded(tx, caller.owner, [upload.sha256]):
                tx.insert(sandboxes, [(caller.owner, upload.sha256, upload.size, tx.now)])
            return Hold(
                upload.sha256, caller.owner, 0, True, upload.size, tx.now + self._sandboxes.upload_seconds
            )

        # A file that is refused should not reach the store at all.
        self._db.read(lambda tx: self._sandboxes.check_quota(tx, caller.owner, upload))
        self._sandboxes.keep(upload, record)

    def copy(self, job: Job, request_id: str = "") -> int:
        """Submits an archived job again, for its owner and with what `modify` changed."""
        stored, owner = self._descriptions.stored(job.id), Caller(Role.USER, job.owner, job.owner_group)
        accepted = self.submit(
            owner,
            stored.text,
            request_id,
            stored.inputs,
            stored.dialect,
            False,
            stored.file_name,
            stored.stand_in,
            job,
        )
        return accepted["job"]["JobID"]

    def unfinished(self, owner: str, purpose: str) -> tuple[int, str]:
        """The job for this purpose that has not ended. Or else 0, and the request id for the next one."""

        def read(tx: Transaction) -> tuple[int, str]:
            number, job_id = 0, 0
            while row := tx.row(_REQUEST, hash=_hash(owner, f"\0{purpose} {number}")):
                number, job_id = number + 1, row.job_id
            job = tx.row(SELECT_JOBS, keys=[job_id])
            return (job_id, "") if job and job.state not in FINAL else (0, f"\0{purpose} {number}")

        return self._db.read(read)

    def submit(
        self,
        caller: Caller,
        text: str,
        request_id: str = "",
        inputs: Mapping[str, str] | None = None,
        dialect: str = "",
        hold: bool = False,
        file_name: str = "",
        stand_in: StandIn | None = None,
        original: Job | None = None,
    ) -> Acceptance:
        """The same owner and `request_id` give the same job, however often and whenever they are repeated."""
        file_name = file_name or "job.jdl"
        description = jdl.parse(text, file_name, dialect or None)
        if description.needs_args:
            raise BadInput("the JDL has placeholders such as $1: fill them with --arg")
        admission.check_data(caller, description, self._stores)
        needs, count = description.needs(0), 0
        if description.kind == "events":
            known = self._db.read(registered_ces)
            count = description.count_within(admission.time_limit_seconds(needs, known))
            description = description.resized(count)
        # Before anything is stored, so that no fault here can hide a job's id from its owner.
        warnings = self._foresight.warnings(caller, description)
        notify = "" if stand_in else description.notify
        if notify and (refusal := notices.refusal(self._settings.jabber, caller.owner, notify)):
            notify, warnings = "", [*warnings, refusal]
        used = dict(inputs or {}) if stand_in else _used_inputs(description, inputs or {})
        stored = Stored(text, description.dialect, file_name, used, count, stand_in)
        request = _hash(caller.owner, request_id) if request_id else ""
        content = _hash(text, stored.dialect, stored.inputs, hold)
        sections = pack_jdl(stored)

        def repeated(tx: Transaction) -> int:
            earlier = tx.row(_REQUEST, hash=request) if request else None
            if earlier and earlier.content_sha256 != content:
                raise Conflict(
                    f"the request id {request_id!r} was used for job {earlier.job_id}, which differs"
                )
            return earlier.job_id if earlier else 0

        def register(ledger: Ledger) -> tuple[int, bool]:
            tx = ledger.tx
            if job_id := repeated(tx):
                return job_id, False
            self._sandboxes.check_quota(tx, caller.owner)
            job_id = _add_job(ledger, caller, description, hold, original, changes)
            save_sections(tx, job_id, sections)
            set_times(tx, job_id, description, is_copy=bool(original or stand_in))
            if notify:
                notices.enlist(tx, job_id, caller.owner, notify)
            if request:
                tx.insert(requests, [(request, content, job_id)])
            if stored.inputs or needed:
                ledger.exclude_others()  # so that the Job Monitor takes none of these away meanwhile
                hold_inputs(ledger, caller.owner, job_id, _sizes(tx, caller, stored.inputs))
                if set(needed.unmatched(tx).ids) - archived.keys():
                    raise Unavailable("a job that this one depends on is just being archived: try again")
                list_dependencies(tx, job_id, needed.ids, archived)
            return job_id, True

        changes = self._changes_of(original) if original else ""
        needed = Selection(caller, tuple(sorted(set(description.depends_on))), (), "")
        archived = self._archived_states(needed) if needed and not self._db.read(repeated) else {}
        if stored.inputs and not self._db.read(repeated):
            self._check_inputs(caller, description, stored.inputs)
        job_id, is_new = self._db.change(register)
        if is_new:
            self._descriptions.remember(job_id, Submission(stored, description))
        record = self._reader.job(caller, job_id, lambda tx, job: shown_records(tx, [job])[job_id])
        return {"job": record, "warnings": warnings}

    def _archived_states(self, needed: Selection) -> dict[int, str]:
        """Of those that have left the Job DB or may at any moment. An unknown job is refused."""
        self._reader.check(needed)
        pages = self._reader.pages(needed, PAGE_ROWS)
        return {job.id: job.state.value for page in pages for job, archived, _ in page if archived}

    def _changes_of(self, original: Job) -> str:
        if not original.is_parent:
            return original.changes
        (parent,) = self._reader.parents(Selection(Caller(Role.USER, original.owner), (original.id,), (), ""))
        return parent.changes

    def _check_inputs(self, caller: Caller, description: jdl.Description, inputs: dict[str, str]) -> None:
        hashes = set(inputs.values())
        sizes = self._db.read(lambda tx: uploaded(tx, caller.owner, hashes))
        _require_none({sha256 for sha256 in hashes if sha256 not in sizes or not self._store.has(sha256)})
        payload = description.payload(0, 0)
        keys = {jdl.input_key(payload.folder, name) for name in (*payload.input_sandbox, payload.executable)}
        size = sum(sizes[inputs[key]] for key in keys & inputs.keys())
        if size > self._settings.max_sandbox_bytes:
            limit = self._settings.max_sandbox_mb
            raise TooLarge(f"the input sandbox has {size / MB:.1f} MB, and this server's limit is {limit} MB")


def _sizes(tx: Transaction, caller: Caller, inputs: dict[str, str]) -> dict[str, int]:
    sizes = uploaded(tx, caller.owner, inputs.values())
    _require_none(set(inputs.values()) - sizes.keys())
    return sizes


def _require_none(missing: set[str]) -> None:
    if missing:
        raise MissingSandboxes(
            f"{len(missing)} input archives must be uploaded first", sha256=sorted(missing)
        )


def _used_inputs(description: jdl.Description, given: Mapping[str, str]) -> dict[str, str]:
    used = {}
    for local in description.local_inputs():
        if local.key in given:
            used[local.key] = check_sha256(given[local.key])
        elif not local.executable:
            raise BadInput(f"InputSandbox names {local.written!r}, but `inputs` has no archive for it")
    return used


def _hash(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()


def _add_job(
    ledger: Ledger,
    caller: Caller,
    description: jdl.Description,
    hold: bool,
    original: Job | None,
    changes: str,
) -> int:
    is_parent = description.kind != "job"
    # The ids of a split by files are reserved once the files are known.
    leaves = (description.count or 0) if is_parent and description.kind != "files" else 0
    total = total_jobs(description, leaves)
    job_id = ledger.reserve_ids(1 + total)
    label = description.label(None if is_parent else 0, job_id)
    retries = description.retries(0)
    job = Job(
        id=job_id,
        kind=(Kind.PARENT if is_parent else Kind.JOB).value,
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
    if original:
        ledger.remark(job, f"A copy of the archived job {original.id}", Source.RECEIVER)
    if hold:
        ledger.move(job, State.HELD, _HELD, Source.RECEIVER)
    if is_parent:
        progress = Progress(
            job_id, job_id + 1, total, leaves, description.merge.fan_in if description.merge else 0
        )
        progress.changes = changes
        if description.depends_on or description.kind == "files":
            progress.phase = Phase.CHECK
        if hold:
            progress.intent, progress.reason = Intent.HOLD, _HELD
        save_progress(ledger.tx, progress, new=True)
        ledger.news.splitting = True
    elif not hold:
        ledger.make_due(job, 0)  # ahead of any campaign that is being released
    return job_id
