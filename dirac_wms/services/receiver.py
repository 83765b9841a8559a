"""The Job Receiver: checks a submission, and acknowledges it once it is on disk."""

import hashlib
from collections.abc import Mapping
from typing import TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, Conflict, MissingSandboxes, TooLarge
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import MB
from dirac_wms.core.progress import Intent, Kind, Phase, Progress
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import requests, sandboxes
from dirac_wms.services import admission
from dirac_wms.services.descriptions import Descriptions, Stored, Submission, pack_jdl, save_sections
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import JobDb, Ledger, Source
from dirac_wms.services.parents import save_progress
from dirac_wms.services.planning import total_jobs
from dirac_wms.services.records import JobRecord, job_records
from dirac_wms.services.selection import Selection, require_job
from dirac_wms.services.settings import ServerSettings
from dirac_wms.services.sites import registered_ces
from dirac_wms.services.stores import Stores
from dirac_wms.storage.sandboxes import SandboxStore, Upload, check_sha256

_HELD = "Held on submission"
_REQUEST = sa.select(requests).where(requests.c.sha256 == sa.bindparam("hash"))
_SANDBOXES = sa.select(sandboxes.c.sha256, sandboxes.c.size).where(
    sandboxes.c.owner == sa.bindparam("owner"), sandboxes.c.sha256.in_(KEYS)
)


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
    ) -> None:
        self._db = db
        self._descriptions = descriptions
        self._store = store
        self._stores = stores
        self._settings = settings

    def keep_sandbox(self, caller: Caller, upload: Upload) -> None:
        def record(tx: Transaction) -> None:
            if not tx.row(_SANDBOXES, owner=caller.owner, keys=[upload.sha256]):
                tx.insert(sandboxes, [(caller.owner, upload.sha256, upload.size, tx.now)])

        self._store.keep(upload)
        self._db.write(record)

    def submit(
        self,
        caller: Caller,
        text: str,
        request_id: str = "",
        inputs: Mapping[str, str] | None = None,
        dialect: str = "",
        hold: bool = False,
        file_name: str = "",
    ) -> Acceptance:
        """The same owner and `request_id` give the same job, however often and whenever they are repeated."""
        file_name = file_name or "job.jdl"
        description = jdl.parse(text, file_name, dialect or None)
        if description.needs_args:
            raise BadInput("the JDL has placeholders such as $1: fill them with --arg")
        admission.check_data(caller, description, self._stores)
        needs, count = description.needs(0), 0
        is_placed = (needs.ce_name or needs.sites) and not self._settings.ignore_placement
        known = self._db.read(registered_ces) if is_placed or description.kind == "events" else []
        if description.kind == "events":
            count = description.count_within(admission.time_limit_seconds(needs, known))
            description = description.resized(count)
        stored = Stored(text, description.dialect, file_name, _used_inputs(description, inputs or {}), count)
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
            if job_id := repeated(ledger.tx):
                return job_id, False
            if description.depends_on:
                Selection.parse(caller, description.depends_on).check(ledger.tx)
            job_id = _add_job(ledger, caller, description, hold)
            save_sections(ledger.tx, job_id, sections)
            if request:
                ledger.tx.insert(requests, [(request, content, job_id)])
            return job_id, True

        if stored.inputs and not self._db.read(repeated):
            self._check_inputs(caller, description, stored.inputs)
        job_id, is_new = self._db.change(register)
        if is_new:
            self._descriptions.remember(job_id, Submission(stored, description))
        record = self._db.read(lambda tx: job_records(tx, [require_job(tx, caller, job_id)])[0])
        return {"job": record, "warnings": admission.placement_warnings(needs, known) if is_placed else []}

    def _check_inputs(self, caller: Caller, description: jdl.Description, inputs: dict[str, str]) -> None:
        hashes = sorted(set(inputs.values()))
        rows = self._db.read(lambda tx: tx.rows_in(_SANDBOXES, hashes, owner=caller.owner))
        sizes = {row.sha256: row.size for row in rows}
        if missing := [sha256 for sha256 in hashes if sha256 not in sizes or not self._store.has(sha256)]:
            raise MissingSandboxes(f"{len(missing)} input archives must be uploaded first", sha256=missing)
        payload = description.payload(0, 0)
        keys = {jdl.input_key(payload.folder, name) for name in (*payload.input_sandbox, payload.executable)}
        size = sum(sizes[inputs[key]] for key in keys & inputs.keys())
        if size > self._settings.max_sandbox_bytes:
            limit = self._settings.max_sandbox_mb
            raise TooLarge(f"the input sandbox has {size / MB:.1f} MB, and this server's limit is {limit} MB")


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


def _add_job(ledger: Ledger, caller: Caller, description: jdl.Description, hold: bool) -> int:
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
    )
    ledger.add(job, "Being split" if is_parent else "Accepted", Source.RECEIVER)
    if hold:
        ledger.move(job, State.HELD, _HELD, Source.RECEIVER)
    if is_parent:
        progress = Progress(
            job_id, job_id + 1, total, leaves, description.merge.fan_in if description.merge else 0
        )
        if description.depends_on or description.kind == "files":
            progress.phase = Phase.CHECK
        if hold:
            progress.intent, progress.reason = Intent.HOLD, _HELD
        save_progress(ledger.tx, progress, new=True)
        ledger.news.splitting = True
    elif not hold:
        ledger.make_due(job, 0)  # ahead of any campaign that is being released
    return job_id
