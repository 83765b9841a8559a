"""Applies pilots' reports. A repeated one is harmless, and a stale one leaves only its logs and usage."""

import base64
import binascii
import hashlib
import hmac
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import sqlalchemy as sa

from dirac_wms.core.error_lines import ErrorLine
from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.limits import MB, MESSAGE_CHARACTERS, NAME_CHARACTERS, QUANTITY
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS
from dirac_wms.db.tables import attempts, files, peeks, results
from dirac_wms.services.checkpoints.discarding import discard_after_success
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data.missing_inputs import blamed_jobs, doubt_replicas, redo_lost_outputs
from dirac_wms.services.data.output_names.producers import with_claims
from dirac_wms.services.jobdb.attempts import end_attempt, is_open
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import UPDATE_OPEN_ATTEMPT, Ledger, Source
from dirac_wms.services.jobdb.second_attempts import (
    advance_second,
    end_one_of_two,
    is_second,
    overtake_the_other,
    state_of,
)
from dirac_wms.services.matching.resources import Resource
from dirac_wms.services.matching.rules import checked_expressions
from dirac_wms.services.matchmaker.attempt_review import AttemptReviewer, Review
from dirac_wms.services.matchmaker.unreachable_urls import unreachable_origin
from dirac_wms.services.scheduling.planner import RunTimes
from dirac_wms.services.staging.stage_out import publish
from dirac_wms.wire.messages import ERROR_LINE_CHARACTERS, INLINE_BYTES, PEEK_BYTES, Node, Report
from dirac_wms.wire.staging import Fault

# A pilot batches its reports, and delays that of a start for longer than that of an end.
_REPORT_DELAY_SECONDS = 2.0
_UNSTARTED = (Outcome.RETURNED, Outcome.REFUSED)

_ATTEMPTS = (
    sa.select(attempts.c.job_id, attempts.c.number, attempts.c.secret, attempts.c.pilot_id, results.c.number)
    .add_columns(attempts.c.started_at)
    .outerjoin(results, sa.and_(results.c.job_id == attempts.c.job_id, results.c.number == attempts.c.number))
    .where(attempts.c.job_id.in_(KEYS))
)
_UPLOADS = sa.select(files.c.job_id, files.c.number, files.c.kind, files.c.sha256).where(
    files.c.job_id.in_(KEYS)
)
_LOCATE = attempts.update().where(
    attempts.c.job_id == sa.bindparam("job"), attempts.c.number == sa.bindparam("attempt")
)
_DROP_PEEKS = peeks.delete().where(peeks.c.job_id.in_(KEYS))
_DROP_OWN_PEEKS = _DROP_PEEKS.where(peeks.c.number == sa.bindparam("attempt"))


def node_json(node: Node) -> str:
    text, total = msgspec.json.encode(node, order="sorted").decode(), node["total"]
    if (
        len(text) > MB
        or max(map(abs, (total["cores"], total["memory_mb"], total["disk_mb"], total["gpus"]))) > QUANTITY
    ):
        raise TooLarge("the node's description is too large")
    checked_expressions(node.get("expressions", {}))
    return text


class CheckedReport:
    """A report whose values are in range and whose files are decoded, so that it can't spoil a batch."""

    __slots__ = (
        "data",
        "error",
        "event",
        "faults",
        "id",
        "key",
        "limit",
        "message",
        "outcome",
        "pause_seconds",
        "stored",
        "uploads",
        "usage",
        "whereabouts",
    )

    def __init__(self, report: Report) -> None:
        self.id = (report["job"], report["attempt"])
        self.key, self.event = report["key"], report["event"]
        self.outcome = Outcome(report.get("outcome", "lost"))
        self.message = report.get("message", "")[:MESSAGE_CHARACTERS]
        line = report.get("error_line", "")[:ERROR_LINE_CHARACTERS].strip()
        self.error = ErrorLine.of(line) if line and self.outcome is Outcome.FAILED else None
        self.limit: str = report.get("limit", "")
        self.pause_seconds = max(0.0, report.get("pause_seconds", 0.0))
        self.usage = (
            report.get("exit_code"),
            report.get("wall_seconds", 0.0),
            report.get("cpu_seconds", 0.0),
            report.get("memory_mb", 0.0),
            report.get("signal"),
        )
        if not 0 <= self.id[0] < 2**63 or not all(abs(value or 0) <= QUANTITY for value in self.usage):
            raise BadInput(f"the report on job {self.id[0]} has a number that is out of range")
        self.stored, self.faults = report.get("stored", []), report.get("faults", [])
        self.whereabouts = {"node": node_json(report["node"])} if "node" in report else {}
        if report.get("batch_id"):
            self.whereabouts["batch_id"] = report["batch_id"][:NAME_CHARACTERS]
        self.data: dict[str, bytes] = {}
        self.uploads: dict[str, str] = {}
        for kind, file in report.get("files", {}).items():
            if "data" in file:
                self.data[kind] = _decode(file["data"], PEEK_BYTES if self.event == "log" else INLINE_BYTES)
            else:
                self.uploads[kind] = file.get("sha256", "")


def _decode(text: str, limit: int) -> bytes:
    try:
        data = base64.b64decode(text, validate=True)
    except (binascii.Error, ValueError):
        raise BadInput("a file in a report is not base64") from None
    if len(data) > limit:
        raise TooLarge(f"a file in a report may have at most {limit} bytes")
    return data


class ReportBatch:
    """The reports of one transaction, whose jobs are locked."""

    def __init__(
        self,
        ledger: Ledger,
        jobs: Mapping[int, Job],
        run_times: RunTimes,
        settings: ServerSettings,
        reviewer: AttemptReviewer,
        senders: Mapping[int, Resource],
    ) -> None:
        self._review = Review(ledger, reviewer)
        self._senders = senders
        self._ledger = ledger
        self._jobs = jobs
        self._run_times = run_times
        self._settings = settings
        self._uploads: dict[tuple[int, int, str], str] = {}
        self._claimants: set[int] = set()
        self._lost_inputs: list[tuple[Job, list[Fault]]] = []
        self._with_checkpoints: list[tuple[Job, int]] = []  # that have succeeded
        self._results: list[tuple[Any, ...]] = []
        self._files: list[dict[str, Any]] = []

    def apply(self, reports: Sequence[tuple[int, CheckedReport]]) -> None:
        """Each report comes with its pilot's id."""
        tx = self._ledger.tx
        # An attempt with a result has nothing more to say.
        unfinished = {
            (job_id, number): (secret, pilot_id, started_at)
            for job_id, number, secret, pilot_id, result, started_at in tx.rows_in(
                _ATTEMPTS, list(self._jobs)
            )
            if result is None
        }
        with_files = list({report.id[0] for _, report in reports if report.data or report.uploads})
        self._uploads = {(row[0], row[1], row[2]): row[3] for row in tx.rows_in(_UPLOADS, with_files)}
        self._claimants = with_claims(tx, [report.id[0] for _, report in reports if report.event == "ended"])
        for pilot_id, report in reports:
            secret, holder_id, started_at = unfinished.get(report.id, ("", 0, None))
            if holder_id != pilot_id or not hmac.compare_digest(secret.encode(), report.key.encode()):
                continue
            job = self._jobs[report.id[0]]
            if report.whereabouts:
                tx.execute(_LOCATE, job=job.id, attempt=report.id[1], **report.whereabouts)
            if report.event == "ended":
                del unfinished[report.id]
                if is_open(job, report.id[1]):
                    self._charge(job, report, started_at)
                self._end(job, report, self._senders.get(pilot_id))
            elif is_open(job, report.id[1]):
                if report.event == "log":
                    self._keep_peek(job, report)
                elif report.event == "submitted":
                    self._note_submission(job, report)
                elif is_second(job, report.id[1]):
                    advance_second(self._ledger, job, done=report.event == "exited")
                else:
                    self._advance(job, done=report.event == "exited")
                    self._note_delay(job, report)
        for job, faults in self._lost_inputs:
            redo_lost_outputs(self._ledger, job, blamed_jobs(faults))
        for job, number in self._with_checkpoints:
            discard_after_success(self._ledger, job, number)
        tx.change_in(_DROP_PEEKS, [result[0] for result in self._results])
        tx.insert_tuples(results, self._results)
        tx.insert(files, self._files)
        self._review.finish()

    def _note_submission(self, job: Job, report: CheckedReport) -> None:
        minor_status = f"In the local queue as {report.whereabouts.get('batch_id', 'a job of unknown id')}"
        if report.message:
            minor_status += f": {report.message}"
        if job.state is State.QUEUED and job.minor_status != minor_status:
            self._ledger.note(job, minor_status, Source.AGENT)

    def _note_delay(self, job: Job, report: CheckedReport) -> None:
        minor_status = f"The pilot keeps the output and tries again. {report.message}"
        if report.message and job.state is State.DONE and job.minor_status != minor_status:
            self._ledger.note(job, minor_status, Source.PILOT)

    def _advance(self, job: Job, done: bool) -> None:
        if job.state is State.QUEUED:
            self._ledger.start_attempt(job)
            self._ledger.move(job, State.RUNNING, "The payload is running", Source.PILOT)
        if done and job.state is not State.DONE:
            self._ledger.move(job, State.DONE, "Storing the output", Source.PILOT)

    def _charge(self, job: Job, report: CheckedReport, started_at: float | None) -> None:
        """Fair share has counted the time since the start was reported. The pilot's figure corrects it."""
        seconds = max(report.usage[1], 0.0)
        counted = 0.0 if started_at is None else self._ledger.tx.now - started_at
        if started_at is None or abs(seconds - counted) <= _REPORT_DELAY_SECONDS:
            self._ledger.charge(job.queue_id, seconds - counted)
        else:
            seconds = max(seconds, counted)
        if report.outcome is Outcome.SUCCEEDED:
            self._ledger.note_length(job.queue_id, seconds)

    def _end(self, job: Job, report: CheckedReport, sender: Resource | None) -> None:
        current = is_open(job, report.id[1])
        exit_code, wall_seconds = report.usage[:2]
        outcome, message = report.outcome, report.message
        may_stand = current and (outcome is Outcome.SUCCEEDED or not job.second_attempt)
        if outcome not in _UNSTARTED:
            self._results.append((*report.id, *report.usage))
        for kind, data in report.data.items():
            if (may_stand or kind != "output") and (*report.id, kind) not in self._uploads:
                self._files.append(
                    {
                        "job_id": report.id[0],
                        "number": report.id[1],
                        "kind": kind,
                        "size": len(data),
                        "sha256": hashlib.sha256(data).hexdigest(),
                        "data": data,
                    }
                )
        if not current:
            self._ledger.notification.logs = True
            return
        for kind, sha256 in report.uploads.items():
            if self._uploads.get((*report.id, kind)) != sha256:
                outcome, message = Outcome.LOST, f"The upload of the job's {kind} never arrived"
        clash = remark = addition = ""
        # A job whose globs match nothing still takes the place of earlier results.
        if outcome is Outcome.SUCCEEDED and (report.stored or job.id in self._claimants):
            try:
                clash, remark, addition = publish(
                    self._ledger,
                    job if job.attempts == report.id[1] else replace(job, attempts=report.id[1]),
                    [item for item in report.stored if item["name"] or "output" not in report.data],
                )
            except BadInput as error:
                outcome, message = Outcome.FAILED, error.message
        if outcome is Outcome.STOPPED or (
            outcome in _UNSTARTED and state_of(job, report.id[1]) is not State.QUEUED
        ):
            outcome = Outcome.EVICTED
        if job.second_attempt and not self._outlasts_the_other(job, report, outcome, message):
            return
        if exit_code is not None or outcome is Outcome.SUCCEEDED:
            self._advance(job, done=outcome is Outcome.SUCCEEDED)
        if clash:
            # Another attempt, on any node, would end the same way.
            outcome, message, job.failures = Outcome.FAILED, clash, job.max_failures
        elif outcome is Outcome.SUCCEEDED:
            self._run_times.record(job.queue_id, wall_seconds)
            self._review.succeeded(job, sender)
            message = (remark or message or "Finished") + addition
            if job.learned and job.learning.saving:
                self._with_checkpoints.append((job, report.id[1]))
        elif outcome is Outcome.UNAVAILABLE and sender and (origin := unreachable_origin(report.faults)):
            outcome, message = self._review.unreachable(job, origin, message, sender)
        else:
            self._run_times.forget(job.queue_id)
            message, usage = message or outcome.capitalize(), (wall_seconds, report.usage[3])
            outcome, message = self._review.failed(job, outcome, message, report.limit, usage, sender)
        job.exit_code = exit_code
        end_attempt(self._ledger, job, outcome, message, Source.PILOT, self._settings, report.pause_seconds)
        if report.error and job.state is State.FAILED:
            job.learning = replace(job.learning, error=report.error)
        if report.faults:
            doubt_replicas(self._ledger, report.faults)
            if outcome in (Outcome.LOST, Outcome.UNAVAILABLE):
                self._lost_inputs.append((job, report.faults))

    def _outlasts_the_other(self, job: Job, report: CheckedReport, outcome: Outcome, message: str) -> bool:
        """Closes one of the job's two attempts: the other if this one has succeeded, and else this one."""
        if outcome is Outcome.SUCCEEDED:
            overtake_the_other(self._ledger, job, report.id[1])
            return True
        end_one_of_two(
            self._ledger, job, report.id[1], outcome, message or outcome.capitalize(), Source.PILOT
        )
        if report.faults:
            doubt_replicas(self._ledger, report.faults)
        return False

    def _keep_peek(self, job: Job, report: CheckedReport) -> None:
        tx = self._ledger.tx
        tx.change_in(UPDATE_OPEN_ATTEMPT, [job.id], attempt=report.id[1], peek=False)
        tx.change_in(_DROP_OWN_PEEKS if job.second_attempt else _DROP_PEEKS, [job.id], attempt=report.id[1])
        rows = [{"kind": kind, "data": data} for kind, data in report.data.items()]
        tx.insert(peeks, rows, job_id=report.id[0], number=report.id[1])
        self._ledger.notification.logs = True
