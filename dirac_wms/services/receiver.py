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
from dirac_wms.core.progress import Intent, Kind, Progress
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import requests, sandboxes
from dirac_wms.services.descriptions import Descriptions, Stored, Submission, save_description
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import JobDb, Ledger, Source
from dirac_wms.services.parents import save_progress
from dirac_wms.services.records import JobRecord, job_records
from dirac_wms.services.selection import require_job
from dirac_wms.services.settings import ServerSettings
from dirac_wms.storage.sandboxes import SandboxStore, Upload, check_sha256

_HELD = "Held on submission"
_REQUEST = sa.select(requests).where(requests.c.sha256 == sa.bindparam("hash"))
_SANDBOXES = sa.select(sandboxes.c.sha256, sandboxes.c.size).where(
    sandboxes.c.owner == sa.bindparam("owner"), sandboxes.c.sha256.in_(KEYS)
)


class Receipt(TypedDict):
    job: JobRecord
    warnings: list[str]


class JobReceiver:
    def __init__(
        self, db: JobDb, descriptions: Descriptions, store: SandboxStore, settings: ServerSettings
    ) -> None:
        self._db = db
        self._descriptions = descriptions
        self._store = store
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
    ) -> Receipt:
        """The same owner and `request_id` give the same job, however often and whenever they are repeated."""
        file_name = file_name or "job.jdl"
        description = jdl.parse(text, file_name, dialect or None)
        _check_supported(description)
        stored = Stored(text, description.dialect, file_name, _used_inputs(description, inputs or {}))
        request = _hash(caller.owner, request_id) if request_id else ""
        content = _hash(text, stored.dialect, stored.inputs, hold)
        packed = stored.pack()

        def repeated(tx: Transaction) -> int:
            earlier = tx.row(_REQUEST, hash=request) if request else None
            if earlier and earlier.content_sha256 != content:
                raise Conflict(
                    f"the request id {request_id!r} was used for job {earlier.job_id}, which differs"
                )
            return earlier.job_id if earlier else 0

        def register(ledger: Ledger) -> int:
            if job_id := repeated(ledger.tx):
                return job_id
            job_id = _add_job(ledger, caller, description, hold)
            save_description(ledger.tx, job_id, packed)
            if request:
                ledger.tx.insert(requests, [(request, content, job_id)])
            return job_id

        if stored.inputs and not self._db.read(repeated):
            self._check_inputs(caller, description, stored.inputs)
        job_id = self._db.change(register)
        self._descriptions.remember(job_id, Submission(stored, description))
        record = self._db.read(lambda tx: job_records(tx, [require_job(tx, caller, job_id)])[0])
        return {"job": record, "warnings": []}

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


def _check_supported(description: jdl.Description) -> None:
    if description.needs_args:
        raise BadInput("the JDL has placeholders such as $1: fill them with --arg")
    if description.kind not in ("job", "parametric", "collection", "production") or description.depends_on:
        raise BadInput("this server doesn't run DAGs, dependencies, or jobs split by events or files")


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
    subjobs = (description.count or 0) if is_parent else 0
    job_id = ledger.reserve_ids(1 + subjobs)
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
        intent, reason = (Intent.HOLD, _HELD) if hold else (Intent.RUN, "")
        save_progress(
            ledger.tx, Progress(job_id, job_id + 1, subjobs, intent=intent, reason=reason), new=True
        )
        ledger.news.splitting = True
    elif not hold:
        ledger.make_due(job, 0)  # ahead of any campaign that is being released
    return job_id
