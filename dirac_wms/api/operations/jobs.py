"""The operations that submit, query and change jobs."""

import asyncio
from typing import Annotated, Any, Literal

import msgspec

from dirac_wms.api.http.threads import on_storage
from dirac_wms.api.operations.arguments import (
    MAX_WAIT_SECONDS,
    WHOLE_FILE_BYTES,
    Id,
    Ids,
    Name,
    Rows,
    Seconds,
    Sentence,
)
from dirac_wms.api.operations.table import USERS, Context, Effect, Table
from dirac_wms.core.errors import BadInput, Conflict, TooLarge
from dirac_wms.core.identity import Right
from dirac_wms.core.limits import MB
from dirac_wms.core.records import Changes, HistoryRecord, JobRecord, Mended, Tally
from dirac_wms.services.archive.job_monitor import Deletion
from dirac_wms.services.control.service import Hold, Kill, Modify, Release, Reschedule
from dirac_wms.services.jobdb.records import Page
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.monitoring.search import Filters
from dirac_wms.services.monitoring.service import JobCounts, ParameterRecord
from dirac_wms.services.monitoring.shares_and_queues import QueueRecord
from dirac_wms.services.receiver.service import Acceptance
from dirac_wms.services.redo.mending import MOST_VERSIONS, Wish
from dirac_wms.services.sandboxes.fetches import Fetch
from dirac_wms.services.sandboxes.largest_submissions import Holding, largest
from dirac_wms.services.sandboxes.outputs import Log, OutputRecord
from dirac_wms.services.sandboxes.receipts import ReceiptPage
from dirac_wms.services.sandboxes.sandboxes import QuotaRecord
from dirac_wms.wire.messages import FileKind

table = Table()

_PEEK_SECONDS = 5


@table.add(USERS, Effect.SUBMITS)
def submit(
    c: Context,
    jdl: str,
    request_id: Name = "",
    inputs: dict[str, str] | None = None,
    dialect: Name = "",
    hold: bool = False,
    file_name: Sentence = "",
    input_digest: Name = "",
) -> Acceptance:
    """Submits a JDL. The same request id always gives the same job."""
    return c.wms.receiver.submit(
        c.caller, jdl, request_id, inputs, dialect, hold, file_name, input_digest=input_digest
    )


@table.add(USERS, Effect.SUBMITS)
def submit_job(c: Context, jdl: str, request_id: Name = "", inputs: dict[str, str] | None = None) -> int:
    """Submits a JDL, and returns the job's id."""
    return submit(c, jdl, request_id, inputs)["job"]["JobID"]


@table.add(USERS, Effect.SUBMITS)
def extend_job(c: Context, id: Id, events: int | str, request_id: Name = "") -> Acceptance:
    """Adds events to a sample, as a new job. Over XML-RPC, give more than 2^31 as text."""
    if isinstance(events, str) and not (events.isascii() and events.isdecimal() and len(events) < 20):
        raise BadInput(f"events must be a whole number, and not {events[:50]!r}")
    return c.wms.extender.extend(c.caller, id, int(events), request_id)


@table.add(USERS, Effect.SUBMITS, storage=True)
def put_sandbox(c: Context, data: bytes) -> str:
    """Stores a small input archive, and returns its hash."""
    if len(data) > c.wms.settings.max_sandbox_bytes:
        raise TooLarge(f"a sandbox may have at most {c.wms.settings.max_sandbox_mb} MB")
    with c.wms.store.begin() as upload:
        upload.write(data)
        c.wms.receiver.keep_sandbox(c.caller, upload)
    return upload.sha256


@table.add(USERS, Effect.READS)
def get_job_status(c: Context, id: Id) -> JobRecord:
    """One job's record."""
    record = c.wms.monitoring.status(c.caller, id)
    c.wms.job_monitor.fetches.describe(c.caller, [record])
    return record


@table.add(USERS, Effect.READS)
def get_jobs(c: Context, ids: Ids = (), group: Name = "", after: Id = 0) -> Page[JobRecord]:
    """The records of these jobs."""
    page = c.wms.monitoring.records(Selection.parse(c.caller, ids, group), after)
    c.wms.job_monitor.fetches.describe(c.caller, page.items)
    return page


@table.add(USERS, Effect.READS)
def list_jobs(
    c: Context,
    parent: Id = 0,
    status: Name = "",
    site: Name = "",
    owner: Name = "",
    group: Name = "",
    limit: Rows = 1000,
    before: Id = 0,
    archived: bool = False,
    name: Name = "",
    since: Name = "",
    until: Name = "",
    cause: Sentence = "",
    job_type: Name = "",
    after: Id = 0,
    error_id: Name = "",
) -> list[JobRecord]:
    """The newest jobs that pass these filters."""
    filters = Filters(
        parent, status, site, owner, group, archived, name, since, until, cause, job_type, error_id
    )
    if not (found := c.wms.monitoring.search(c.caller, filters, limit, before, after)) and (owner or site):
        c.check_spelling(owners=[owner], sites=[site.partition("/")[0]])
    return found


@table.add(USERS, Effect.READS)
def get_job_counts(
    c: Context,
    parent: Id = 0,
    status: Name = "",
    site: Name = "",
    owner: Name = "",
    group: Name = "",
    archived: bool = False,
    name: Name = "",
    since: Name = "",
    until: Name = "",
    cause: Sentence = "",
    job_type: Name = "",
    error_id: Name = "",
) -> JobCounts:
    """How many jobs pass these filters, by state, as far as they can be counted quickly."""
    filters = Filters(
        parent, status, site, owner, group, archived, name, since, until, cause, job_type, error_id
    )
    return c.wms.monitoring.counts(c.caller, filters)


@table.add(USERS, Effect.READS)
def get_job_attempts(c: Context, id: Id) -> list[dict[str, Any]]:
    """The parameters of each of a job's attempts, oldest first."""
    return c.wms.monitoring.attempts(c.caller, id)


@table.add(USERS, Effect.READS)
async def wait_jobs(
    c: Context, ids: Ids = (), group: Name = "", timeout_seconds: Seconds = 20, progress_seconds: Seconds = 0
) -> Tally:
    """Returns once all these jobs are final, at the time-out, or after `progressSeconds` if any changed."""
    selection = await asyncio.to_thread(Selection.parse, c.caller, ids, group)
    return await c.subscriptions.tally(selection, min(timeout_seconds, MAX_WAIT_SECONDS), progress_seconds)


@table.add(USERS, Effect.READS)
def get_job_history(
    c: Context, ids: Ids = (), group: Name = "", after: Id = 0, subjobs: bool = True
) -> Page[HistoryRecord]:
    """Every state change of these jobs and their subjobs."""
    return c.wms.monitoring.history(Selection.parse(c.caller, ids, group), after, subjobs)


@table.add(USERS, Effect.READS)
def get_job_parameters(c: Context, ids: Ids = (), group: Name = "", after: Id = 0) -> Page[ParameterRecord]:
    """Where each job's last attempt ran, and what it used."""
    return c.wms.monitoring.parameters(Selection.parse(c.caller, ids, group), after)


@table.add(USERS, Effect.READS, "getJobJDL")
def get_job_jdl(c: Context, id: Id, version: Annotated[int, msgspec.Meta(ge=0, le=MOST_VERSIONS)] = 0) -> str:
    """The JDL as it was submitted or mended: this version, or else the job's own."""
    return c.wms.outputs.jdl(c.caller, id, version)


@table.add(USERS, Effect.READS)
async def get_job_log(
    c: Context, id: Id, stream: Literal["stdout", "stderr"] = "stdout", attempt: Id = 0
) -> Log:
    """The end of a job's standard output or error, while it runs too, or of one attempt's."""
    outputs = c.wms.outputs
    if await asyncio.to_thread(outputs.ask_for_logs, c.caller, id, attempt):
        await c.watch.until(
            lambda: outputs.logs_arrived(id, attempt), bool, lambda n: n.logs or n.final, _PEEK_SECONDS
        )
    return await on_storage(outputs.log, c.caller, id, stream, attempt)


@table.add(USERS, Effect.READS)
def get_job_outputs(
    c: Context, ids: Ids = (), group: Name = "", subjobs: bool = False, after: Id = 0
) -> Page[OutputRecord]:
    """The files that these jobs have produced, with the content of small ones."""
    return c.wms.outputs.records(Selection.parse(c.caller, ids, group), subjobs, after)


@table.add(USERS, Effect.READS)
def get_job_receipt(c: Context, id: Id, after: Id = 0) -> ReceiptPage:
    """What went into the merged output of a parent, or of a value's or a node's final merge."""
    return c.wms.receipts.page(c.caller, id, after)


@table.add(USERS, Effect.READS, storage=True)
def get_job_file(c: Context, id: Id, kind: FileKind) -> bytes:
    """The whole of a log or an output archive."""
    file, size, attempt = c.wms.outputs.open_attempt(c.caller, id, kind)
    with file:
        if size > WHOLE_FILE_BYTES:
            raise TooLarge(f"the file has {size // MB} MB: download it from /api/v1/jobs/{id}/files/{kind}")
        data = file.read()
    c.wms.job_monitor.fetches.note_sent(c.caller, [Fetch(JobID=id, Attempt=attempt, Kinds=[kind])])
    return data


@table.add(USERS, Effect.READS)
def mark_fetched(c: Context, files: list[Fetch]) -> bool:
    """Says that you have these files, so that a job whose files you all have may expire."""
    c.wms.job_monitor.fetches.note(c.caller, files)
    return True


@table.add(USERS, Effect.CANCELS)
def kill_jobs(c: Context, ids: Ids = (), group: Name = "") -> Changes:
    """Cancels jobs, and stops their payloads."""
    return c.wms.control.run(Kill(c.caller), Selection.parse(c.caller, ids, group))


@table.add(USERS, Effect.CANCELS)
def kill_job(c: Context, id: Id) -> bool:
    """Cancels one job."""
    for refusal in kill_jobs(c, (id,))["refused"]:
        raise Conflict(f"job {id}: {refusal['Reason']}")
    return True


@table.add(USERS, Effect.CHANGES)
def hold_jobs(c: Context, ids: Ids = (), group: Name = "", reason: Name = "") -> Changes:
    """Keeps jobs that haven't started out of the queues."""
    return c.wms.control.run(Hold(c.caller, reason), Selection.parse(c.caller, ids, group))


@table.add(USERS, Effect.CHANGES)
def release_jobs(c: Context, ids: Ids = (), group: Name = "") -> Changes:
    """Lets held jobs run."""
    return c.wms.control.run(Release(c.caller), Selection.parse(c.caller, ids, group))


@table.add(USERS, Effect.CHANGES)
def close_jobs(c: Context, ids: Ids = (), group: Name = "", partial: bool = False) -> Changes:
    """Closes open-ended campaigns. With `partial` they leave out the files that they can't take."""
    return c.wms.close_campaigns(Selection.parse(c.caller, ids, group), partial)


@table.add(USERS, Effect.CHANGES)
def reschedule_jobs(c: Context, ids: Ids = (), group: Name = "") -> Changes:
    """Runs failed and killed jobs again, with fresh retry budgets. Of an archived job it submits a copy."""
    return c.wms.control.run(Reschedule(c.caller), Selection.parse(c.caller, ids, group))


@table.add(USERS, Effect.CHANGES)
def modify_jobs(c: Context, changes: dict[str, str], ids: Ids = (), group: Name = "") -> Changes:
    """Changes the resources, placement or priority of jobs that aren't running."""
    return c.wms.control.run(Modify(c.caller, changes), Selection.parse(c.caller, ids, group))


@table.add(USERS, Effect.CHANGES)
def mend_job(
    c: Context,
    id: Id,
    jdl: str,
    scope: Literal["failed", "all"],
    request_id: Name = "",
    inputs: dict[str, str] | None = None,
    dialect: Name = "",
    file_name: Sentence = "",
    input_digest: Name = "",
) -> Mended:
    """Gives your job its program's next version. Repeat it with the same request id until it is `Done`."""
    c.caller.require_right(Right.CREATE, "mendJob")  # it runs new code, as a submission does
    wish = Wish(jdl, scope == "all", inputs or {}, request_id, dialect, file_name, input_digest)
    return c.wms.mender.mend(c.caller, id, wish)


@table.add(USERS, Effect.CANCELS)
def delete_jobs(c: Context, ids: Ids = (), group: Name = "", sandboxes: bool = False) -> Deletion:
    """Archives jobs that have ended, and frees their sandboxes if asked to."""
    return c.wms.job_monitor.delete(Selection.parse(c.caller, ids, group), sandboxes)


@table.add(USERS, Effect.READS)
def get_quotas(c: Context, owner: Name = "") -> list[QuotaRecord]:
    """How much of the sandbox store an owner takes, and may take."""
    return c.wms.sandboxes.quotas(c.caller, owner)


@table.add(USERS, Effect.READS)
def list_largest_jobs(c: Context, owner: Name = "") -> list[Holding]:
    """The submissions whose sandboxes take most of an owner's quota."""
    return largest(c.wms.reader, c.caller, owner)


@table.add(USERS, Effect.READS)
def list_queues(c: Context) -> list[QueueRecord]:
    """The grid queues that have jobs."""
    return c.wms.overview.queues(c.caller)
