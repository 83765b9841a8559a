"""Answers `why` for a job, a parent or a file."""

import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.campaigns.sizing import MEASURING
from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import JOB_FILES
from dirac_wms.core.spec import Needs
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.database import Transaction
from dirac_wms.services.common.steps import at_once
from dirac_wms.services.data.file_search import readable_by, unmatched
from dirac_wms.services.data.input_patterns.patterns import Patterns
from dirac_wms.services.forecast.service import Forecaster
from dirac_wms.services.jobdb import access
from dirac_wms.services.jobdb.access import UserState
from dirac_wms.services.jobdb.causes import main_causes
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.records import checkpoint_record
from dirac_wms.services.jobdb.submission import Stored, Submission
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.optimizer.queue_assignment import QueueAssigner
from dirac_wms.services.optimizer.readiness import (
    WAYS_TO_WAIT,
    Finding,
    Wants,
    examine,
    sandbox_names,
    too_early,
    trial_job,
)
from dirac_wms.services.scheduling.share_state import ShareState, ShareStateReader
from dirac_wms.services.why.campaign import campaign_causes
from dirac_wms.services.why.open_ended import is_at_rest, is_taking_files, note_open_suppliers
from dirac_wms.services.why.queued import QueueExplainer
from dirac_wms.services.why.records import Cause, Explanation, Wait, cause
from dirac_wms.services.why.stragglers import with_stragglers
from dirac_wms.services.why.submit_warnings import kinds_of_job
from dirac_wms.services.why.unqueued import NAMED, is_settled, unqueued_causes

T = TypeVar("T")

_MOST_DEPENDENCIES = 100
_PATIENCE_SECONDS = 10


class Explainer:
    def __init__(
        self,
        reader: JobReader,
        descriptions: Descriptions,
        share_state: ShareStateReader,
        match: Filter,
        queue_assigner: QueueAssigner,
        patterns: Patterns,
        forecaster: Forecaster,
    ) -> None:
        self._forecaster = forecaster
        self._patterns = patterns
        self._reader = reader
        self._descriptions = descriptions
        self._share_state = share_state
        self._match = match
        self._queue_assigner = queue_assigner

    def job(self, caller: Caller, job_id: int) -> Explanation:
        seen = self._find(caller, job_id)
        needs = self._needs_outside_a_queue(seen)

        def look(tx: Transaction, share_state: ShareState) -> Explanation:
            # It may have moved on since, or be in the archive.
            row = tx.row(SELECT_JOBS, keys=[job_id])
            job, judge = (
                Job.from_row(row) if row else seen,
                QueueExplainer(tx, share_state, self._match, self._queue_assigner),
            )
            parent = load_progress(tx, [job_id]).get(job_id) if job.is_parent else None
            if parent:
                causes = campaign_causes(judge, job, parent)
            elif job.state is State.WAITING:
                causes = [judge.explain(share_state.queue(tx, job.queue_id), 1, job_id, job_id)]
            else:
                causes = unqueued_causes(tx, [job])
                if needs and job.state not in FINAL | LEASED:
                    causes += _if_refused(judge, job, needs)
            if job.state not in FINAL and (barred := _if_barred(tx, job, causes)):
                causes = barred
            note_open_suppliers(tx, causes)
            settled = is_settled(tx, job, parent)
            if parent and is_taking_files(parent):
                settled &= is_at_rest(tx, parent)
            found = Explanation(JobID=job_id, Status=job.state.value, Settled=settled, Causes=causes)
            if row and (checkpoint := checkpoint_record(job)):
                found["Checkpoint"] = checkpoint
            return found

        explanation = self._look(look)
        explanation["Causes"] = with_stragglers(self._forecaster, seen, explanation["Causes"])
        for made in explanation["Causes"]:
            if any(name.endswith("/") for name in made.get("WaitsForFiles", ())):
                self._name_patterns(made, self._find(caller, made["JobID"]))
        if seen.is_parent:
            measuring = [seen.minor_status] if seen.minor_status.startswith(MEASURING) else []
            if sizing := ". ".join(filter(None, (*measuring, seen.application_status))):
                explanation["Sizing"] = sizing
            if failures := self._reader.job(caller, job_id, lambda tx, _: main_causes(tx, job_id)):
                explanation["FailureCauses"] = failures
        elif explanation["Status"] == State.FAILED and (error := self._find(caller, job_id).learning.error):
            explanation["ErrorLine"] = error.text
        return explanation

    def file(self, caller: Caller, text: str, dialect: str = "", file_name: str = "") -> Explanation:
        """What its jobs would wait for, if it were submitted now. Nothing is stored."""
        description = jdl.parse(text, file_name or "job.jdl", dialect or None)
        if description.needs_args:
            raise BadInput("the JDL has placeholders such as $1: fill them with --arg")
        description.require_no_refusal()
        awaited = [self._find(caller, job_id) for job_id in description.depends_on[:_MOST_DEPENDENCIES]]
        submission = Submission(Stored(text, description.dialect, "", {}, edition=jdl.EDITION), description)
        count, nobody = description.count or 1, trial_job(caller, submission)
        wants = self._inputs(nobody, submission)
        # These cost what the file makes them cost, so they come before the look, for which others may wait.
        self._reader.live(self._match.refresh)
        kinds = kinds_of_job(self._match, self._queue_assigner, description)
        lacking, ready = self._reader.live(lambda tx: _data_causes(tx, nobody, wants, count))

        def look(tx: Transaction, share_state: ShareState) -> list[Cause]:
            judge = QueueExplainer(tx, share_state, self._match, self._queue_assigner)
            causes = list(lacking)
            if tx.now < description.not_before:
                causes.insert(0, cause(Wait.NOT_BEFORE, too_early(description.not_before), count, 0))
            groups: dict[object, Counter[Needs]] = {}
            for needs, jobs in kinds.items():
                if ready:
                    storage = ready.storage if description.kind == "job" else ()
                    level = max(needs.pilot_level, ready.pilot_level)
                    needs = replace(needs, storage=storage, pilot_level=level)
                gist = judge.gist(judge.trial(caller.owner, caller.group, needs)) if len(kinds) > 1 else None
                groups.setdefault(gist, Counter())[needs] += jobs
            for alike in groups.values():
                causes.append(
                    judge.explain(
                        judge.trial(caller.owner, caller.group, next(iter(alike))), alike.total(), 0, 0
                    )
                )
                if kinds.total() < count or not description.count:
                    causes[-1]["AtLeast"] = True
            return causes

        causes = _dependency_causes(awaited, count) + self._look(look)
        return {"JobID": 0, "Status": "", "Settled": True, "Causes": causes}

    def _look(self, work: Callable[[Transaction, ShareState], T]) -> T:
        return self._match.evaluator.settled(lambda: self._share_state.look(work), _PATIENCE_SECONDS)

    def _inputs(self, job: Job, submission: Submission) -> Wants:
        """Those of its first job or, for a split by files, of the whole."""
        description = submission.part(job)
        is_split = description.kind == "files"
        payload = description.payload(0, 0, [] if is_split else None)
        written = description.file_split.input_data[:JOB_FILES] if is_split else payload.input_data
        cleaned = [logical_names.clean(name, patterns=True) for name in written]
        try:
            obstacle, names, _ = at_once(self._patterns.resolve(job, submission, cleaned, JOB_FILES))
        except TooLarge:
            return Wants()  # a split by files may match more than one job could read
        return Wants(data=list(names), sandbox=sandbox_names(payload), obstacle=obstacle)

    def _find(self, caller: Caller, job_id: int) -> Job:
        return self._reader.job(caller, job_id, lambda _, job: job)

    def _needs_outside_a_queue(self, job: Job) -> Needs | None:
        if job.is_parent or job.queue_id or job.state in FINAL:
            return None
        try:
            return self._queue_assigner.needs(job)
        except BadInput:
            return None  # the Optimizer will fail it, and say why

    def _name_patterns(self, made: Cause, job: Job) -> None:
        """A job that waits for a pattern has listed only its folder."""
        description = self._descriptions.of(job).description
        if job.is_parent:
            written: Sequence[str] = description.split_inputs
        else:
            written = self._descriptions.payload(job).input_data
        patterns = filter(logical_names.is_pattern, (logical_names.clean(n, patterns=True) for n in written))
        lacking = at_once(
            unmatched(self._reader.live, list(patterns), readable_by(job.owner, job.owner_group))
        )
        files = [name for name in made["WaitsForFiles"] if not name.endswith("/")]
        made["WaitsForFiles"] = (lacking + files)[:NAMED]


def _if_barred(tx: Transaction, job: Job, causes: list[Cause]) -> list[Cause]:
    """What the sites say doesn't matter while the owner is suspended or removed."""
    if not (user := access.find_user(tx, job.owner)) or user.state == UserState.ACTIVE:
        return []
    waiting = [each["Jobs"] for each in causes if each["Kind"] != Wait.ENDED]
    made = cause(
        Wait.OWNER, f"Its owner {access.describe(user)}", sum(waiting) if job.is_parent else 1, job.id
    )
    if user.state == UserState.SUSPENDED:
        made["Help"] = "An operator can end the suspension."
        made["Command"] = f"dirac-wms users resume {shlex.quote(job.owner)}"
    return [made, *(each for each in causes if each["Kind"] in (Wait.HOLD, Wait.ENDED))]


def _if_refused(judge: QueueExplainer, job: Job, needs: Needs) -> list[Cause]:
    """What would still be in its way afterwards."""
    queue = judge.trial(job.owner, job.owner_group, needs)
    return [judge.explain(queue, 1, job.id, job.id)] if judge.gist(queue) else []


def _data_causes(tx: Transaction, job: Job, wants: Wants, jobs: int) -> tuple[list[Cause], Finding | None]:
    """If there are none, also what its input asks of a CE."""
    if wants.obstacle and (pattern := wants.obstacle.pattern):
        made = cause(
            Wait.MISSING_DATA, f"No file matches {pattern}, and no job or upload will add one", jobs, 0
        )
        return [made | {"WaitsForFiles": [pattern], "Help": f"{WAYS_TO_WAIT}."}], None
    finding = examine(tx, job, wants)
    if not finding or finding.state is State.WAITING:
        return [], finding
    made = cause(Wait.MISSING_DATA, finding.reason, jobs, 0)
    return [made if wants.obstacle else made | {"WaitsForFiles": list(finding.subjects[:NAMED])}], None


def _dependency_causes(awaited: list[Job], jobs: int) -> list[Cause]:
    unfinished = sorted(
        (j for j in awaited if j.state is not State.OUTPUTREADY), key=lambda j: j.state not in FINAL
    )
    if not unfinished:
        return []
    reason = f"It depends on job {unfinished[0].id}, which is {unfinished[0].state}"
    return [
        cause(Wait.DEPENDENCY, reason, jobs, 0) | {"WaitsForJobs": [job.id for job in unfinished[:NAMED]]}
    ]
