"""The receipt of a merged output: what went into it, from where, and what is missing."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, Conflict, NotFound
from dirac_wms.core.identity import Caller
from dirac_wms.core.pacing import paced
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import files
from dirac_wms.services.data import lineage
from dirac_wms.services.jobdb.blocks import merge_status
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.storage.sandboxes import SandboxStore
from dirac_wms.wire.staging import MergeSummary

_JOBS_A_PAGE, _FILES_A_PAGE = 1000, 20_000
_LOGS = {"stdout", "stderr"}
_SUMMARY = sa.select(files.c.data, files.c.sha256).where(
    files.c.job_id == sa.bindparam("job"),
    files.c.number == sa.bindparam("attempt"),
    files.c.kind == "summary",
)
_HASHES = sa.select(files.c.job_id, files.c.number, files.c.kind, files.c.sha256).where(
    files.c.job_id.in_(KEYS)
)


class ReceiptLine(TypedDict):
    JobID: int
    Index: int
    Merged: bool  # false for an allowed gap
    Attempt: int
    Version: int  # of the program
    Site: str
    # By `output` (the archive), `stdout`, `stderr` or a logical name. An empty log has none.
    Checksums: dict[str, str]
    Part: NotRequired[int]  # its place in the merge, if that goes by the names of the input
    FirstEvent: NotRequired[int]
    Events: NotRequired[int]
    InputData: NotRequired[dict[str, str | None]]  # with the checksum of each file that was read
    Withdrawn: NotRequired[list[str]]  # input files that a redo has left out
    Reason: NotRequired[str]  # of a gap
    Empty: NotRequired[bool]  # outputs were declared, and it gave no file


class SamplePart(TypedDict):
    JobID: int
    FirstEvent: int
    Events: int


class ReceiptPage(TypedDict):
    mergeJobID: int
    mergeAttempt: int  # if it differs between pages, the merge was redone meanwhile
    mergeVersion: int
    items: list[ReceiptLine]
    next: int
    # On the first page: the parent's MinorStatus, and what the built-in merge or a recipe did with each file.
    status: NotRequired[str]
    summary: NotRequired[MergeSummary]
    of: NotRequired[
        dict[str, int | str]
    ]  # for a value's or a node's merge: the parent's JobID, and Value or Node
    parts: NotRequired[list[SamplePart]]  # of an extension's sample, with itself


class Receipts:
    """A merge stands only while its inputs do, so their present results are the ones that were merged."""

    def __init__(self, reader: JobReader, descriptions: Descriptions, store: SandboxStore) -> None:
        self._store = store
        self._reader = reader
        self._descriptions = descriptions

    def page(self, caller: Caller, parent_id: int, after: int = 0) -> ReceiptPage:
        def lines_of(tx: Transaction, leaves: range) -> tuple[list[int], Any, Any]:
            some = leaves[max(after + 1 - leaves.start, 0) :][:_JOBS_A_PAGE]
            ids = list(lineage.with_few_uses(tx, some, _FILES_A_PAGE))
            return ids, _results(tx, ids), lineage.uses(tx, ids, "read")

        def look(tx: Transaction, parent: Job) -> tuple[Job, range, Any, Any]:
            merge, leaves = _final_merge(tx, parent)
            summary = None if after else tx.row(_SUMMARY, job=merge.id, attempt=merge.attempts)
            head = (parent.minor_status if parent.is_parent else merge_status(merge), summary)
            return merge, leaves, lines_of(tx, leaves), head

        merge, leaves, found, (status, summary) = self._reader.job(caller, parent_id, look)
        earlier = self._descriptions.get(merge.root_id).earlier_parts(merge)
        parts = {part: self._descriptions.get(part).description for part in (*earlier, merge.root_id)}
        for part in earlier:
            if after < part + (count := parts[part].count or 0):
                # It may be in the other database, and is as it was merged only if the merge still stands.
                own = range(part + 1, part + 1 + count)
                found = self._reader.job(caller, part, lambda tx, _: lines_of(tx, own))  # noqa: B023
                again = self._reader.job(caller, parent_id, _final_merge)
                if again[0].attempts != merge.attempts:
                    raise Conflict(
                        f"the merge of job {parent_id} was redone meanwhile: fetch its output again"
                    )
                break
        ids, (subjobs, checksums), read = found
        lines = [
            self._line(job, checksums[job.id, job.attempts], read.get((job.id, job.attempts), []))
            for job in paced(subjobs)
        ]
        places = self._descriptions.merge_places(merge)
        for line in lines if places else ():
            line["Part"] = places[line["Index"]]
        following = ids[-1] if ids and ids[-1] < leaves[-1] else 0
        page: ReceiptPage = {
            "mergeJobID": merge.id,
            "mergeAttempt": merge.attempts,
            "mergeVersion": merge.version,
            "items": lines,
            "next": following,
        }
        if not after:
            page["status"] = status
            if isinstance(whole := self._descriptions.get(merge.root_id).description, jdl.Combined):
                page["of"] = {"JobID": merge.parent_id, whole.noun.title(): whole.name_at(merge.position)}
        if earlier and not after:
            spans = {part: description.events.span for part, description in parts.items()}
            page["parts"] = [
                {"JobID": n, "FirstEvent": s.first, "Events": s.events} for n, s in spans.items()
            ]
        if summary and (text := summary.data or self._stored(summary.sha256)):
            page["summary"] = msgspec.json.decode(text, type=MergeSummary)
        return page

    def _stored(self, sha256: str) -> bytes:
        """Nothing once the output has expired."""
        with suppress(NotFound), self._store.open(sha256) as file:
            return file.read()
        return b""

    def _line(self, job: Job, checksums: dict[str, str], read: list[lineage.Use]) -> ReceiptLine:
        merged = job.state is State.OUTPUTREADY
        line: ReceiptLine = {
            "JobID": job.id,
            "Index": self._descriptions.get(job.root_id).index(job),
            "Merged": merged,
            "Attempt": job.attempts,
            "Version": job.version,
            "Site": job.site,
            "Checksums": checksums if merged else {},
        }
        if not merged:
            line["Reason"] = job.minor_status
        if job.learning.withdrawn:
            line["Withdrawn"] = list(job.learning.withdrawn)
        if job.learning.is_void:
            line["Checksums"], line["InputData"] = {}, {}
            return line
        try:
            payload = self._descriptions.payload(job)
        except BadInput:
            return line
        submission = self._descriptions.get(job.root_id)
        if (
            merged
            and submission.part(job).merge_job.has_outputs
            and checksums.keys() <= _LOGS
            and not submission.prints_data(job, payload)
        ):
            line["Empty"] = True
        if payload.first_event is not None and payload.events is not None:
            line["FirstEvent"], line["Events"] = payload.first_event, payload.events
        if payload.input_data:
            line["InputData"] = dict.fromkeys(self._descriptions.input_data(job, payload) or ())
            line["InputData"].update(use for use in read if merged or use.name not in job.learning.withdrawn)
        return line


def _final_merge(tx: Transaction, job: Job) -> tuple[Job, range]:
    """`job` is a parent, or the final merge of a value or a node."""
    parent = load_progress(tx, [job.root_id]).get(job.root_id)
    if parent and parent.blocks and parent.merges and job.is_parent:
        raise Conflict(f"job {job.id} has a receipt for each value or split node: name its final merge job")
    if (
        parent
        and parent.blocks
        and job.state is State.OUTPUTREADY
        and parent.layout.is_final_merge(job.position)
    ):
        return job, parent.ids(parent.layout.leaves(job.position))
    if not parent or not parent.merged or not job.is_parent:
        raise Conflict(f"job {job.id} has no merged output, and so no receipt")
    merge = Job.from_row(tx.row(SELECT_JOBS, keys=[parent.last_id]))
    return merge, range(parent.first_id, parent.first_id + parent.leaves)


def _results(tx: Transaction, ids: list[int]) -> tuple[list[Job], dict[tuple[int, int], dict[str, str]]]:
    checksums: dict[tuple[int, int], dict[str, str]] = defaultdict(dict)
    for row in tx.rows_in(_HASHES, ids):
        checksums[row.job_id, row.number][row.kind] = row.sha256
    for attempt, made in lineage.uses(tx, ids, "made").items():
        checksums[attempt].update(made)
    return sorted(map(Job.from_row, tx.rows_in(SELECT_JOBS, ids)), key=lambda job: job.id), checksums
