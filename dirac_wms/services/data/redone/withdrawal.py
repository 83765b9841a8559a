"""Which of a job's input files have been withdrawn, and the end of a subjob that has none left."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dirac_wms.core import logical_names
from dirac_wms.core.states import State
from dirac_wms.jdl.classads.metadata_query import Query, parse_query
from dirac_wms.services.common.steps import Read, Steps
from dirac_wms.services.data import lineage, replicas
from dirac_wms.services.data.file_search import readable_by
from dirac_wms.services.data.metadata.search import named_matches
from dirac_wms.services.data.output_names.producers import DROP_CLAIMS, with_remakes
from dirac_wms.services.data.redone import notes, outdated_jobs
from dirac_wms.services.jobdb import job_metadata
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import Ledger, Source
from dirac_wms.services.jobdb.submission import Submission

ALL_WITHDRAWN = "It has no result: all of its input was withdrawn"


def written_input(job: Job, submission: Submission) -> tuple[list[str], Query | None]:
    """The entries of InputData, and InputDataQuery."""
    if (part := submission.part(job)).kind == "files":
        entries, text = part.file_split.input_data, part.file_split.query
    else:
        payload = submission.description.payload(job.position, job.id)
        entries, text = payload.input_data, payload.input_query
    return [logical_names.clean(entry, patterns=True) for entry in entries], parse_query(
        text
    ) if text else None


def query_of(job: Job, submission: Submission) -> Query | None:
    if (part := submission.part(job)).kind == "files":
        text = part.file_split.query
    else:
        text = submission.description.payload(job.position, job.id).input_query
    return parse_query(text) if text else None


def deselected(read: Read, job: Job, query: Query | None, names: Sequence[str]) -> Steps[list[str]]:
    """Those of these files that the job's query doesn't take now."""
    if not (query and names):
        return []
    rows = yield from named_matches(read, names, readable_by(job.owner, job.owner_group), query)
    taken = {row.name for row in rows}
    return [name for name in names if name not in taken]


def binding(job: Job, rows: Sequence[Any]) -> list[Any]:
    """The notes that can withdraw a file from this job. One that was submitted later waits for it instead."""
    return [row for row in rows if row.last_job_id >= job.root_id]


def note(ledger: Ledger, job: Job, withdrawn: tuple[str, ...]) -> None:
    """For a job that the Optimizer has, and is to look at again."""
    new = sorted(set(withdrawn).difference(job.learning.withdrawn))
    more = f" and {len(new) - 1} more" * (len(new) > 1)
    text = f"Withdrawn from its input: {new[0]}{more}" if new else "A withdrawn file is back in its input"
    job.learning = replace(job.learning, withdrawn=withdrawn)
    lineage.record_withdrawn(ledger.tx, job.id, new)
    if job.state is State.WAITING:
        ledger.move(job, State.READY, text, Source.CHECKER)
    else:
        ledger.remark(job, text, Source.CHECKER)
    ledger.make_due(job, ledger.tx.now)


def end_without_result(ledger: Ledger, job: Job) -> None:
    """A subjob succeeds without running. Its old files go as if its owner had removed them."""
    tx = ledger.tx
    if job.state is not State.READY:
        ledger.move(job, State.READY, "It has no input left", Source.CHECKER)
    files = replicas.files_made_by(tx, with_remakes(tx, [job.id]))
    replicas.retire_files(ledger, files)
    tx.change_in(DROP_CLAIMS, [job.id])
    scope = outdated_jobs.scopes(tx, [job.id]).get(job.id, notes.scope_of(job.owner, job.owner_group))
    outdated_jobs.clear(tx, [job.id])
    notes.write(ledger, scope, {file.name: 0 for file in files}, is_accepted=True, maker_id=job.root_id)
    job_metadata.drop(tx, job.id)
    job.learning, job.exit_code = replace(job.learning, is_void=True), None
    ledger.move(job, State.OUTPUTREADY, ALL_WITHDRAWN, Source.CHECKER)
