"""Any batch system that has a DRMAA 1.0 library.

DRMAA can't list jobs or find one by name, and a session knows the exit codes of its own jobs only. So each
job's folder holds marks, which outlive the agent:

    sent    by the agent, before it submits
    id      by the session's process, as soon as it has the id
    claim   by the job as it starts, with its id; or by the agent, to keep a lost job from ever running
    exit    by the job, if it ended by itself
"""

import contextlib
import getpass
import math
import re
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from dirac_wms.agents.batch.base import (
    LOG_BYTES,
    LOG_NAME,
    SCRIPT_NAME,
    BatchJob,
    BatchSystem,
    JobRef,
    State,
    Status,
)
from dirac_wms.agents.batch.command_line import hours_minutes_seconds
from dirac_wms.agents.batch.drmaa.session import Session
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.fixed_requests import NO_REQUEST, bounded
from dirac_wms.agents.batch.polling import PollOrder
from dirac_wms.agents.batch.runner import Runner
from dirac_wms.agents.batch.sge.directives import within_directives
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput

_VOID = "void"
_NONE = ("none", "")
# Each may have taken a whole time-out.
_FAILURES_IN_A_POLL = 3
_WORD = re.compile(r"\w[\w.@*,+/-]*", re.ASCII)
_HELD = ("system_on_hold", "user_on_hold", "user_system_on_hold")
_STATES = {
    **dict.fromkeys(("queued_active", *_HELD), State.QUEUED),
    **dict.fromkeys(
        ("running", "system_suspended", "user_suspended", "user_system_suspended"), State.RUNNING
    ),
    **dict.fromkeys(("done", "failed"), State.ENDED),
    "missing": State.MISSING,
}
# A cancelled job may exit with 0, so a signal leaves no exit mark. Grid Engine would requeue on 99 or 100.
_SCRIPT = """\
#!{shell}
cd {folder} || exit 1
exec >>{log} 2>&1
id=${{SLURM_JOB_ID:-${{PBS_JOBID:-${{LSB_JOBID:-${{LOADL_STEP_ID:-${{JOB_ID:-}}}}}}}}}}
(set -C; echo "$id" >{name}.claim) 2>/dev/null || exit 1
stopped=
trap stopped=yes HUP INT TERM
(
{program})
code=$?
[ -z "$stopped" ] || exit 143
[ $code -gt 128 ] || echo $code >{name}.exit
[ $code = 0 ]
"""


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    library: str = ""
    contact: str = ""
    # Parts of the native specification, in Grid Engine's words by default. `none` leaves one out.
    always: str = "-r n"
    cores: str = "-pe smp {cores}"
    memory: str = "-l h_vmem={memory_per_core_mb}M"
    gpus: str = "-l gpu={gpus}"
    queue: str = "-q {queue}"
    account: str = "-A {account}"
    wall_time: str = "-l h_rt={seconds}"  # with `none`, the standard attribute is set instead


class System(BatchSystem[Options]):
    options_type = Options
    may_be_empty = ("always", "cores", "memory", "gpus", "queue", "account", "wall_time")
    shared_folder = True
    # DRMAA 1.0 has no words for nodes.
    max_node_groups = 0

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        if settings.copies_files:
            raise BadInput(f"CE {settings.name}: a DRMAA CE takes none of ssh, run_as and work_folder")
        for name, word in (("queue", settings.queue), ("account", settings.account)):
            if word and not _WORD.fullmatch(word):
                raise BadInput(f"CE {settings.name}: {name} must be one plain word, unlike {word[:100]!r}")
        for name in ("queue", "account", "gpus"):
            if getattr(settings, name) and getattr(self.options, name) in _NONE:
                raise BadInput(f"CE {settings.name}: {name} is set, but options.{name} doesn't pass it on")
        self.settings = within_directives(settings)
        if "{memory_" not in self.options.memory:
            self.settings = bounded(self.settings, memory_mb=NO_REQUEST)
        self._native(BatchJob(name="trial", folder=Path(), body=""))
        library = {"DRMAA_LIBRARY_PATH": self.options.library} if self.options.library else {}
        variables = {**settings.environment, **library}
        self._session = Session(self.options.contact, variables, settings.command_timeout_seconds)
        self._files = Runner(settings)
        self._poll_order = PollOrder()

    def preview(self, job: BatchJob) -> str:
        attributes = {**self._attributes(job), "drmaa_v_argv": f"./{SCRIPT_NAME}"}
        return "".join(f"# {name} = {value}\n" for name, value in attributes.items()) + self._script(job)

    def submit(self, job: BatchJob) -> str:
        attributes, sent = self._attributes(job), _mark(job, "sent")
        files = {path.name: path for path in job.files}
        self._files.place(str(job.folder), {**files, SCRIPT_NAME: self._script(job).encode()})
        try:
            sent.touch(exist_ok=False)
        except FileExistsError:
            raise Uncertain(f"{job.name} was sent before") from None
        except OSError as error:
            raise Rejected(f"can't write {sent}: {error.strerror}") from None
        try:
            batch_id: str = self._session.call(
                "submit", attributes, [f"./{SCRIPT_NAME}"], str(_mark(job, "id"))
            )
        except Rejected:
            with contextlib.suppress(OSError):
                sent.unlink()
            raise
        self._poll_order.note(Status(State.QUEUED, batch_id, job.name))
        return batch_id

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        # The one question that DRMAA has for many jobs at once. It covers those of this session.
        while jobs and (ended := self._session.call("ended")):
            for batch_id, how in ended:
                self._poll_order.amend(Status(State.ENDED, batch_id, reason=how or "done"))
        ids, ours, faults = self._identify(jobs)
        fresh = self._ask_in_turn({ids[job]: job.name for job in ours})

        def answer(job: JobRef, batch_id: str) -> Status:
            if not batch_id:
                return self._lost(job)
            said = fresh.get(batch_id) or self._poll_order.recall(batch_id)
            return _with_marks(job, batch_id, said if job in ours else Status(State.MISSING))

        found = []
        for job in jobs:
            try:
                found.append(_unknown(job, faults[job]) if job in faults else answer(job, ids[job]))
            except BatchError as error:
                found.append(_unknown(job, error.message))
        for status in found:
            if status.state in (State.RUNNING, State.ENDED):
                self._poll_order.amend(status)
        return found

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        _, ours, faults = self._identify([job for job in jobs if job.batch_id])
        answers = [self._session.call("cancel", job.batch_id) for job in ours]
        if refusals := list(filter(None, [*answers, *faults.values()])):
            raise BatchError(f"DRMAA cancel: {refusals[0]}")

    def count_queued(self) -> int:
        """DRMAA shows nobody else's jobs."""
        return self._poll_order.count_queued()

    def count_cpus(self) -> int:
        return 0

    def check_access(self) -> str:
        return f"{self._session.system()} answers {getpass.getuser()} through DRMAA"

    def fetch_log(self, job: JobRef) -> str:
        data = self._files.read(str(job.folder / LOG_NAME), -LOG_BYTES, LOG_BYTES)
        return (data or b"").decode(errors="replace")

    def clean(self, jobs: Sequence[JobRef]) -> None:
        self._poll_order.forget(job.batch_id for job in jobs)

    def close(self) -> None:
        self._session.close()

    def _attributes(self, job: BatchJob) -> dict[str, str]:
        if job.node_groups or job.unix_account:
            raise Rejected("a DRMAA CE provides neither groups of nodes nor other Unix accounts")
        if "$" in str(job.folder):
            raise Rejected(f"DRMAA would expand the $ in {job.folder}")
        limited = job.seconds and self.options.wall_time in _NONE
        attributes = {
            "drmaa_job_name": job.name,
            "drmaa_remote_command": self.settings.shell,
            "drmaa_wd": str(job.folder),
            "drmaa_output_path": f":$drmaa_wd_ph$/{LOG_NAME}",
            "drmaa_join_files": "y",
            "drmaa_block_email": "1",
            "drmaa_wct_hlimit": hours_minutes_seconds(job.seconds) if limited else "",
            "drmaa_native_specification": self._native(job),
        }
        return {name: value for name, value in attributes.items() if value}

    def _native(self, job: BatchJob) -> str:
        settings, options = self.settings, self.options
        values = {
            "cores": job.cores,
            "memory_mb": job.memory_mb,
            "memory_per_core_mb": math.ceil(job.memory_mb / job.cores),
            "gpus": job.gpus,
            "seconds": job.seconds,
            "minutes": math.ceil(job.seconds / 60),
            "hms": hours_minutes_seconds(job.seconds),
            "queue": settings.queue,
            "account": settings.account,
        }

        def fill(found: re.Match[str]) -> str:
            if found[1] not in values:
                raise BadInput(f"CE {settings.name}: {found[0][:100]} is not one of {', '.join(values)}")
            return str(values[found[1]])

        templates = [
            (True, options.always),
            (job.cores > 1, options.cores),
            (job.memory_mb, options.memory),
            (job.gpus, options.gpus),
            (job.seconds, options.wall_time),
            (settings.queue, options.queue),
            (settings.account, options.account),
        ]
        # All are filled, so that a wrong one shows before a job needs it.
        parts = [(wanted, re.sub(r"\{(\w*)\}", fill, text)) for wanted, text in templates]
        return " ".join(
            [*(text for wanted, text in parts if wanted and text not in _NONE), *settings.directives]
        )

    def _script(self, job: BatchJob) -> str:
        folder, program = shlex.quote(str(job.folder)), self.program(job) or ":\n"
        return _SCRIPT.format(
            shell=self.settings.shell, folder=folder, log=LOG_NAME, name=job.name, program=program
        )

    def _identify(
        self, jobs: Sequence[JobRef]
    ) -> tuple[dict[JobRef, str], dict[JobRef, str], dict[JobRef, str]]:
        """Each job's id, the ids that are still their jobs', and why some jobs' marks can't be read."""
        ids, ours, faults = {}, {}, {}
        for job in jobs:
            try:
                ids[job] = job.batch_id or _read(job, "id") or _claimed_id(job)
                if _may_hold(job, ids[job]):
                    ours[job] = ids[job]
            except BatchError as error:
                faults[job] = error.message
        return ids, ours, faults

    def _ask_in_turn(self, names: dict[str, str]) -> dict[str, Status]:
        """By id. A call that crashes or hangs fails the poll only if no other job gets an answer."""
        fresh: dict[str, Status] = {}
        failures: dict[str, Uncertain] = {}
        for each in self._poll_order.due(names):
            try:
                fresh[each] = self._ask(each, names[each])
            except Uncertain as error:
                failures[each] = error
                if len(failures) == _FAILURES_IN_A_POLL:
                    break
        # Noted last, so that the others come before them in the next poll.
        unknown = {
            each: self._poll_order.note(Status(State.UNKNOWN, each, names[each], failure.message))
            for each, failure in failures.items()
        }
        if failures and not fresh:
            raise next(iter(failures.values()))
        return fresh | unknown

    def _ask(self, batch_id: str, name: str) -> Status:
        word, how = self._session.call("status", batch_id)
        state = _STATES.get(word, State.UNKNOWN)
        return self._poll_order.note(Status(state, batch_id, name, how or word, stuck=word in _HELD))

    def _lost(self, job: JobRef) -> Status:
        """Of a job whose id nobody knows. It is MISSING only once it can never run."""
        try:
            age = time.time() - _mark(job, "sent").stat().st_mtime
            # Until then, an earlier agent's session may still be opening, and then submitting it.
            if age > 2 * (self.settings.command_timeout_seconds + 1):
                with contextlib.suppress(FileExistsError), _mark(job, "claim").open("x") as claim:
                    claim.write(f"{_VOID}\n")
        except FileNotFoundError:
            return Status(State.MISSING)
        except OSError as error:
            raise BatchError(f"can't use {job.folder}: {error.strerror}") from None
        if _read(job, "claim") == _VOID:
            return Status(State.MISSING)
        return _with_marks(job, "", Status(State.UNKNOWN, reason="its submission has had no answer"))


def _unknown(job: JobRef, reason: str) -> Status:
    return Status(State.UNKNOWN, job.batch_id, job.name, reason)


def _mark(job: BatchJob | JobRef, kind: str) -> Path:
    return job.folder / f"{job.name}.{kind}"


def _read(job: JobRef, kind: str) -> str | None:
    """None until the mark is whole."""
    try:
        with _mark(job, kind).open(errors="replace") as file:
            line = file.readline(200)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BatchError(f"can't read {_mark(job, kind)}: {error.strerror}") from None
    return line.strip() if line.endswith("\n") else None


def _claimed_id(job: JobRef) -> str:
    claim = _read(job, "claim") or ""
    return claim if claim != _VOID and _WORD.fullmatch(claim) else ""


def _may_hold(job: JobRef, batch_id: str) -> bool:
    """DRMAA shows no names, and a system reuses ids. So only the marks say that an id is still this job's."""
    if not batch_id or _read(job, "exit") is not None:
        return False
    noted = _read(job, "id")
    return noted == batch_id if noted else _mark(job, "sent").exists()


def _with_marks(job: JobRef, batch_id: str, answer: Status) -> Status:
    if (code := _read(job, "exit") or "").isdecimal():
        return Status(State.ENDED, batch_id, job.name, f"exit status {code}", int(code))
    if answer.state in (State.QUEUED, State.UNKNOWN) and _read(job, "claim") not in (None, _VOID):
        return Status(State.RUNNING, batch_id, job.name)
    return Status(answer.state, batch_id, job.name, answer.reason, stuck=answer.stuck)
