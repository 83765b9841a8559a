"""The Job Receiver: checks a submission, and acknowledges it once it is on disk."""

import hashlib
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TypedDict

import msgspec

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, Conflict, TooLarge
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.limits import MB, PAGE_ROWS
from dirac_wms.core.pacing import give_way, paced
from dirac_wms.core.records import JobRecord
from dirac_wms.core.states import FINAL
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import sandboxes
from dirac_wms.jdl import job_arrays
from dirac_wms.jdl.subjobs.expansion import EventDivision
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.common.steps import at_once
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.growing.sample_seeds import spare_seeds
from dirac_wms.services.jabber import notices
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.records import own_record
from dirac_wms.services.jobdb.remake_record import RemakeRecord
from dirac_wms.services.jobdb.sections import pack_jdl
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.jobdb.submission import Stored, Submission
from dirac_wms.services.matching.sites import registered_ces
from dirac_wms.services.monitoring.service import shown_records
from dirac_wms.services.receiver import checks
from dirac_wms.services.receiver.data_checks import DataAdmission
from dirac_wms.services.receiver.group_commit import GroupCommit
from dirac_wms.services.receiver.registration import (
    Application,
    Request,
    Sequel,
    known_requests,
    register,
    require_none,
    uploaded,
)
from dirac_wms.services.sandboxes.sandbox_refs import Hold
from dirac_wms.services.sandboxes.sandboxes import Sandboxes
from dirac_wms.services.why import SubmitWarnings
from dirac_wms.storage.sandboxes import SandboxStore, Upload, check_sha256
from dirac_wms.wire.errors import ArchiveError
from dirac_wms.wire.sandbox import reading

# Of the archives that could hold a script, as when several globs match its name.
_MOST_SEARCHED = 4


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
        submit_warnings: SubmitWarnings,
        data: DataAdmission,
    ) -> None:
        self._data = data
        self._submit_warnings = submit_warnings
        self._reader = reader
        self._sandboxes = sandboxes
        self._db = db
        self._descriptions = descriptions
        self._store = store
        self._stores = stores
        self._settings = settings
        self._registry = GroupCommit[Application, Job | int](
            lambda batch: db.change(lambda ledger: register(ledger, sandboxes, batch))
        )

    def keep_sandbox(self, caller: Caller, upload: Upload) -> None:
        def record(ledger: Ledger) -> Hold:
            ledger.exclude_others()
            tx = ledger.tx
            self._sandboxes.check_quota(tx, caller.owner, upload)
            if not uploaded(tx, caller.owner, [upload.sha256]):
                tx.insert_row(
                    sandboxes, owner=caller.owner, sha256=upload.sha256, size=upload.size, created_at=tx.now
                )
            return Hold(
                upload.sha256, caller.owner, 0, True, upload.size, tx.now + self._sandboxes.upload_seconds
            )

        # A file that is refused should not reach the store at all.
        self._db.read(lambda tx: self._sandboxes.check_quota(tx, caller.owner, upload))
        self._sandboxes.keep(upload, record)

    def copy(self, job: Job, request_id: str = "") -> int:
        """Submits an archived job again, for its owner and with what `modify` changed."""
        stored = self._descriptions.stored(job.id, job.version)
        if stored.extension:
            raise Conflict(
                f"it extends job {stored.extension.earlier[0]}, and `extend` gives that more events"
            )
        owner = Caller(Role.USER, job.owner, job.owner_group)
        accepted = self.submit(
            owner,
            stored.text,
            request_id,
            stored.inputs,
            stored.dialect,
            False,
            stored.file_name,
            stored.remake,
            job,
        )
        return accepted["job"]["JobID"]

    def extend(self, sequel: Sequel) -> Acceptance:
        """Raises SampleChanged if that is no longer as the sequel has it."""
        last = sequel.last
        stored, owner = (
            self._descriptions.stored(last.id, last.version),
            Caller(Role.USER, last.owner, last.owner_group),
        )
        return self.submit(
            owner,
            stored.text,
            inputs=stored.inputs,
            dialect=stored.dialect,
            file_name=stored.file_name,
            sequel=sequel,
        )

    def request(self, caller: Caller, request_id: str, *content: object) -> Request:
        return Request(request_id, hash_of(caller.owner, request_id) if request_id else "", hash_of(*content))

    def repeated(self, caller: Caller, request: Request) -> Acceptance | None:
        """The answer to a request that has been made before."""
        job_id = request.earlier_job(self._db.read(lambda tx: known_requests(tx, [request.sha256])))
        return {"job": self._record(caller, job_id), "warnings": []} if job_id else None

    def _record(self, caller: Caller, job_id: int) -> JobRecord:
        return self._reader.job(caller, job_id, lambda tx, job: shown_records(tx, [job])[job_id])

    def unfinished(self, owner: str, purpose: str) -> tuple[int, str]:
        """The job for this purpose that has not ended. Or else 0, and the request id for the next one."""

        def read(tx: Transaction) -> tuple[int, str]:
            number, job_id = 0, 0
            while known := known_requests(tx, [sha256 := hash_of(owner, f"\0{purpose} {number}")]):
                number, job_id = number + 1, known[sha256][1]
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
        remake: RemakeRecord | None = None,
        original: Job | None = None,
        input_digest: str = "",
        sequel: Sequel | None = None,
    ) -> Acceptance:
        """The same owner and `request_id` give the same job, however often and whenever they are repeated."""
        file_name = file_name or "job.jdl"
        description = jdl.parse(text, file_name, dialect or None)
        if description.needs_args:
            raise BadInput("the JDL has placeholders such as $1: fill them with --arg")
        if sequel:
            description = description.divided(EventDivision(extension=sequel.extension))
        if not remake:
            description.require_no_refusal()
        checks.check_data(caller, description, self._stores)
        needs, count = description.needs(0), 0
        if description.kind == "events" and not description.is_measured:
            known = self._db.read(registered_ces)
            count = description.count_within(checks.time_limit_seconds(needs, known))
            description = description.resized(count)
            description.require_no_refusal()
        counts: tuple[int, ...] = ()
        if isinstance(description, jdl.Combined):
            counts = checks.event_counts(description, self._db.read(registered_ces))
            description = description.with_counts(counts)
            description.require_no_refusal()
        if extension := description.extension:
            spare = at_once(spare_seeds(self._descriptions, extension.earlier, description, 0))
            description = description.divided(EventDivision(extension=replace(extension, seeds=spare)))
            description = description.resized(count) if count else description
        # Before anything is stored, so that no fault here can hide a job's id from its owner.
        warnings = self._submit_warnings.warnings(caller, description)
        notify = "" if remake else description.notify
        if notify and (refusal := notices.refusal(self._settings.jabber, caller.owner, notify)):
            notify, warnings = "", [*warnings, refusal]
        used = dict(inputs or {}) if remake else _used_inputs(description, inputs or {})
        stored = Stored(
            text,
            description.dialect,
            file_name,
            used,
            count,
            remake,
            jdl.EDITION,
            counts=counts,
            extension=description.extension,
        )
        content = text, stored.dialect, input_digest or stored.inputs, hold
        request = sequel.request if sequel else self.request(caller, request_id, *content)

        def is_new() -> bool:
            return not request.earlier_job(self._db.read(lambda tx: known_requests(tx, [request.sha256])))

        model = sequel.last if sequel else original
        changes = self._changes_of(model) if model else ""
        needed = Selection(caller, tuple(sorted(set(description.depends_on))), (), "")
        archived = self._archived_states(needed) if needed and is_new() else {}
        if stored.inputs and is_new():
            self._check_inputs(caller, description, stored.inputs)
            if not remake:
                self._check_scripts(description, stored.inputs)
        submission = Submission(stored, description)
        application = Application(
            caller,
            request,
            description,
            stored,
            pack_jdl(stored),
            hold,
            notify,
            original,
            changes,
            needed,
            archived,
            None,
            sequel,
        )
        try:
            outputs = None if remake else self._data.check(caller, submission, hold)
            made = self._registry.run(replace(application, outputs=outputs))
        except (BadInput, Conflict):
            # The names may be taken by the very job that this request has made, on any server.
            if not request.sha256 or is_new():
                raise
            made = self._registry.run(application)
        if isinstance(made, Job):
            self._descriptions.remember(made, submission)
            if not made.is_parent:
                return {"job": own_record(made), "warnings": warnings}
        job_id = made.id if isinstance(made, Job) else made
        return {"job": self._record(caller, job_id), "warnings": warnings}

    def check_program(
        self, caller: Caller, description: jdl.Description, inputs: Mapping[str, str]
    ) -> dict[str, str]:
        """What `submit` checks of a program, for a job's next version. Returns the inputs that it uses."""
        description.require_no_refusal()
        checks.check_data(caller, description, self._stores)
        if used := _used_inputs(description, inputs):
            self._check_inputs(caller, description, used)
            self._check_scripts(description, used)
        return used

    def _check_scripts(self, description: jdl.Description, inputs: Mapping[str, str]) -> None:
        if refusal := job_arrays.refusal(description, lambda name: self._head(name, inputs)):
            raise BadInput(refusal)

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
        require_none({sha256 for sha256 in hashes if sha256 not in sizes or not self._store.has(sha256)})
        payload = description.payload(0, 0)
        keys = {jdl.input_key(payload.folder, name) for name in payload.local_names}
        size = sum(sizes[inputs[key]] for key in keys & inputs.keys())
        if size > self._settings.max_sandbox_bytes:
            limit = self._settings.max_sandbox_mb
            raise TooLarge(f"the input sandbox has {size / MB:.1f} MB, and this server's limit is {limit} MB")

    def _head(self, name: str, inputs: Mapping[str, str]) -> bytes:
        """The start of a shipped file. A damaged archive is left for the pilot to report."""
        entries = {sha256: posixpath.basename(key) for key, sha256 in paced(inputs.items())}
        found = [sha256 for sha256, entry in entries.items() if entry == name]
        found = found or [sha256 for sha256, entry in paced(entries.items()) if fnmatchcase(name, entry)]
        for sha256 in found[:_MOST_SEARCHED]:
            with (
                suppress(ArchiveError),
                self._store.open(sha256) as file,
                reading(file, self._settings.max_sandbox_bytes, give_way) as members,
            ):
                for member in members:
                    if member.name == name:
                        return member.content.read(job_arrays.HEAD_BYTES)
        return b""


def _used_inputs(description: jdl.Description, given: Mapping[str, str]) -> dict[str, str]:
    used = {}
    for local in description.local_inputs():
        if local.key in given:
            used[local.key] = check_sha256(given[local.key])
        elif not local.executable:
            raise BadInput(f"InputSandbox names {local.written!r}, but `inputs` has no archive for it")
    return used


def hash_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()
