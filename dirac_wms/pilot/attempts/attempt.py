"""Takes one attempt through its phases: stage in, run the payload, stage out and report."""

from __future__ import annotations

import contextlib
import enum
import logging
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from dirac_wms.pilot.attempts.execution import Payload
from dirac_wms.pilot.attempts.live import Live
from dirac_wms.pilot.attempts.outbox import Outbox
from dirac_wms.pilot.common.config import LEAVING_SIGNALS
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.common.loop import Loop
from dirac_wms.pilot.host import scratch_faults
from dirac_wms.pilot.host.cgroups import Cgroup
from dirac_wms.pilot.host.guardian import clear
from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.host.supervisor import Supervisor
from dirac_wms.pilot.payload import job_folder, shared_fs
from dirac_wms.pilot.payload.starter import Starter
from dirac_wms.pilot.payload.watchdog import Used
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.staging import outputs
from dirac_wms.pilot.staging.copy_commands import Copier
from dirac_wms.pilot.staging.input_sandbox import InputCache
from dirac_wms.pilot.staging.job_data import JobData, has_job_data
from dirac_wms.pilot.staging.server_files import Cancelled, ConnectionPool, ServerFiles
from dirac_wms.wire.messages import (
    INLINE_BYTES,
    PEEK_BYTES,
    Assignment,
    File,
    FileKind,
    Report,
    Usage,
    output_limit,
)
from dirac_wms.wire.staging import Stored

if TYPE_CHECKING:
    from dirac_wms.pilot.checkpoints.rounds import Rounds

log = logging.getLogger(__name__)

# A batch system that pre-empts signals every process, and a payload may die before the pilot hears of it.
_PREEMPTED_CODES = {128 + number for number in (*LEAVING_SIGNALS, signal.SIGKILL)}
_PREEMPTION_LAG_SECONDS = 0.5
_SHORTEST_LAG_SECONDS, _LAG_SHARE = 0.05, 0.01
_VACATE_SECONDS = 60.0
_MESSAGE_CHARACTERS = 500


class AttemptPhase(enum.Enum):
    WAITING = enum.auto()  # for a slot
    STAGING = enum.auto()
    STAGED = enum.auto()  # it may start
    RUNNING = enum.auto()
    SAVING = enum.auto()  # between two rounds of a payload that makes checkpoints
    GATHERING = enum.auto()
    ENDED = enum.auto()


class AttemptContext(NamedTuple):
    """The parts of the pilot that all of its attempts share."""

    loop: Loop
    supervisor: Supervisor
    copier: Copier
    zipapp: bytes
    connections: ConnectionPool
    cache: InputCache
    outbox: Outbox
    scratch: Scratch
    environment: dict[str, str]
    kill_grace_seconds: float
    on_staged: Callable[[Attempt], object]
    on_end: Callable[[Attempt], object]
    starter: Starter
    live: Live
    on_scratch_fault: Callable[[str], object]


class Attempt:
    """It makes exactly one last report. The first verdict that is reached is the one reported."""

    _rounds: Rounds | None = None  # if it makes checkpoints
    _leaving = ""  # why it is to end at its next checkpoint

    def __init__(self, job: Assignment, context: AttemptContext) -> None:
        self.job = job
        self.id = (job["job"], job["attempt"])
        self.phase = AttemptPhase.WAITING
        self.received_at = time.monotonic()
        self.gpus: list[str] | None = None  # None until it has a slot
        self._context = context
        self.workspace = Workspace(context.scratch, job)
        self._job_data: JobData | None = None
        self._stored: list[Stored] = []
        self._verdict: Verdict | None = None
        self._server_files: ServerFiles | None = None
        self._payload: Payload | None = None
        self.suspended = False

    def stage(self, gpus: list[str]) -> None:
        self.gpus = gpus
        self.phase = AttemptPhase.STAGING
        context, needs_launcher = self._context, False
        try:
            if self.workspace.own and (pool := context.starter.pool):
                self.workspace.move_into(sandbox := pool.take(self.job))
                needs_launcher = not pool.is_ready(sandbox)
            else:
                self.workspace.create()
            if (self.workspace.own and not self.workspace.sandbox) or "container" in self.job:
                context.starter.wrapping.assign(self.job, self.workspace)
        except (Verdict, OSError) as error:
            self._not_staged(error)
            return
        if has_job_data(self.job):
            self._job_data = JobData(self.job, self.workspace, context.copier, context.zipapp)
        may_block = (
            self._job_data or self.workspace.uid or job_folder.has_work(self.job) or "places" in self.job
        )
        if "checkpoint" in self.job:
            from dirac_wms.pilot.checkpoints.rounds import Rounds

            self._rounds = Rounds(self.job, self.workspace, context.connections)
        if may_block or self._rounds or needs_launcher or self._context.live.needs_time(self):
            server_files = self._server_files = ServerFiles(self._context.connections, self.job)
            self._context.loop.in_background(
                lambda: self._fetch(server_files), self._staged, self._not_staged
            )
        else:
            self._staged(None)

    def start(self) -> None:
        rounds, last = self._rounds, self._payload
        job, before = (rounds.job(), rounds.total) if rounds else (self.job, Used())
        before = before.plus(last.used) if last else before
        try:
            payload = Payload(self, job, before, self._context, self._job_data, self._halt, self._exited)
        except (Verdict, OSError, ValueError) as error:
            (self._gather if last else self._end)(Verdict.of_error(error, "start the payload"))
            return
        self._payload, self.phase = payload, AttemptPhase.RUNNING
        if rounds and last:
            rounds.count(last.used, last.watchdog.peak_mb)
        else:
            self._context.outbox.add({**self._report(), "event": "started"})
        try:
            if last:
                last.announce("end", outcome="goes on", exit_code=last.exit_code)
            payload.announce("start")
        except Verdict as verdict:
            self._interrupt(verdict, 0.0)
        if self.suspended:
            self.suspend()

    def refuse(self, reason: str) -> None:
        """Ends the attempt before its start, because the node is at fault."""
        self._interrupt(Verdict("unfit", reason), 0.0)

    def stop(self) -> None:
        """Stops the attempt, because the server has asked for that."""
        self._interrupt(Verdict.stopped(), self._context.kill_grace_seconds)

    def evict(self, reason: str, grace_seconds: float = 0.0) -> None:
        """Stops the attempt, because the pilot can't finish it. Uploads that have begun may still finish."""
        if self.phase is AttemptPhase.SAVING:
            self._verdict = self._verdict or Verdict("evicted", reason)
        elif self.phase is not AttemptPhase.GATHERING:
            self._interrupt(Verdict("evicted" if self._payload else "returned", reason), grace_seconds)

    def vacate(self, reason: str) -> None:
        """Evicts it at the server's request, with time to make a checkpoint."""
        self.evict(reason, max(_VACATE_SECONDS, self._context.kill_grace_seconds))

    def leave_at_checkpoint(self, reason: str) -> None:
        """If it makes one, it isn't started again here."""
        self._leaving = reason

    def abandon(self, reason: str) -> None:
        """Cancels its uploads, because the pilot has no time left."""
        if self.phase in (AttemptPhase.SAVING, AttemptPhase.GATHERING):
            # If storage used up the time, the job doesn't need a longer pilot.
            outage = self._server_files.outage if self._server_files else None
            self._interrupt(outage or Verdict("evicted", reason), 0.0)

    def suspend(self) -> None:
        """Stops all of the payload, now or when it starts. It keeps its slot, and spends no wall time."""
        self._set_suspended(True)

    def resume(self) -> None:
        self._set_suspended(False)

    def usage(self) -> Usage | None:
        """The usage at the watchdog's last sample. None unless the payload runs."""
        if not (self.phase is AttemptPhase.RUNNING and self._payload):
            return None
        used = self._used(self._payload)
        return {
            "job": self.id[0],
            "attempt": self.id[1],
            "memory_mb": round(self._payload.watchdog.peak_mb, 1),
            "cpu_seconds": round(used.cpu_seconds, 2),
            "wall_seconds": round(used.wall_seconds, 2),
        }

    def peek(self) -> None:
        if self.phase is not AttemptPhase.ENDED:
            files = outputs.log_tails(self.workspace, PEEK_BYTES)
            self._context.outbox.add({**self._report(), "event": "log", "files": files})

    def _used(self, payload: Payload) -> Used:
        return self._rounds.used.plus(payload.used) if self._rounds else payload.used

    def _set_suspended(self, suspended: bool) -> None:
        self.suspended = suspended
        if (payload := self._payload) and payload.tree.status is None:
            self._context.supervisor.suspend(payload.tree, suspended)
            payload.watchdog.set_deadline()

    def _interrupt(self, verdict: Verdict, grace_seconds: float) -> None:
        if self.phase in (AttemptPhase.WAITING, AttemptPhase.STAGED):
            self._end(verdict)
        elif self.phase is not AttemptPhase.ENDED:
            self._verdict = self._verdict or verdict
            if self._server_files:
                self._server_files.cancel()
            if self._payload:
                self._payload.stop(grace_seconds)

    def _halt(self, verdict: Verdict) -> None:
        if self._payload and self._payload.tree.status is None:
            self._interrupt(verdict, self._context.kill_grace_seconds)

    def _fetch(self, server_files: ServerFiles) -> None:
        limit_bytes = self._context.connections.terms.max_sandbox_bytes
        self._context.live.prepare(self, server_files)
        for entry in self.job.get("inputs", ()):
            server_files.check()
            self._context.cache.stage(entry, self.workspace.folder, server_files, limit_bytes)
        if self._job_data:
            self._job_data.load(server_files)
        else:
            job_folder.complete(self.job, self.workspace, server_files.check)
        self.workspace.note_inputs()
        if self._rounds:
            self._rounds.resume(server_files, self._job_data.checksums if self._job_data else [])
        if "places" in self.job:
            shared_fs.admit(self.job, self.workspace, self._context.starter.file_systems)
        if self.workspace.own:
            self._context.starter.hand_over(self.job, self.workspace)

    def _staged(self, _: None) -> None:
        self._server_files = None
        if self._verdict or (self._job_data and self._job_data.is_empty_merge):
            self._end()
        else:
            self.phase = AttemptPhase.STAGED
            self._context.on_staged(self)

    def _not_staged(self, error: Exception) -> None:
        self._end(Verdict.of_error(error, "prepare the job's folder"))

    def _exited(self) -> None:
        assert self._payload
        payload, loop = self._payload, self._context.loop
        code = payload.finish()
        if self._rounds and self._has_ended_a_round(self._rounds, payload):
            if payload.filter_name:
                loop.after(_PREEMPTION_LAG_SECONDS, partial(self._after_filters, self._rounds, payload))
            else:
                self._between_rounds(self._rounds, payload)
            return

        def go_on(failure: Verdict | None) -> None:
            if self._verdict is None and code in _PREEMPTED_CODES:
                loop.after(_PREEMPTION_LAG_SECONDS, lambda: self._gather(failure))
            elif self._verdict is None and self._rounds:
                # It catches the signal, and may then exit with any code. A short job waits less.
                lag = max(_SHORTEST_LAG_SECONDS, _LAG_SHARE * self._used(payload).wall_seconds)
                loop.after(min(lag, _PREEMPTION_LAG_SECONDS), lambda: self._gather(failure))
            else:
                self._gather(failure)

        if payload.exit_code is None and self._verdict is None:
            loop.in_background(
                payload.failure, go_on, lambda error: go_on(Verdict.of_error(error, "start the payload"))
            )
        else:
            go_on(None if self._verdict else payload.failure())

    def _has_ended_a_round(self, rounds: Rounds, payload: Payload) -> bool:
        if rounds.in_prologue:
            return not self._verdict and payload.exit_code == 0 and not payload.failure()
        verdict = self._verdict
        is_wanted = not verdict or verdict.outcome == "evicted" or verdict.limit in ("wall", "cpu")
        return is_wanted and payload.has_saved

    def _after_filters(self, rounds: Rounds, payload: Payload) -> None:
        """The signal that asks for a checkpoint ends a filter too, with what that hadn't written yet."""
        if not (verdict := self._verdict):
            self._between_rounds(rounds, payload)
            return
        if verdict.outcome != "stopped":
            why = f"No checkpoint was saved, since that signal also ends the filter {payload.filter_name}"
            self._verdict = Verdict(verdict.outcome, f"{verdict.message}. {why}", verdict.limit)
        self._gather(None)

    def _between_rounds(self, rounds: Rounds, payload: Payload) -> None:
        self.phase, self.workspace.is_reused = AttemptPhase.SAVING, True
        context = self._context
        server_files = self._server_files = ServerFiles(context.connections, self.job)
        self._verdict = self._verdict or payload.watchdog.excess()
        if self._leaving:
            self.evict(self._leaving)

        def save() -> Verdict | None:
            rounds.after_round(payload.used, server_files)
            if not self._verdict:
                server_files.pause(rounds.pause_seconds(time.monotonic() - self.received_at))
                if cgroup := payload.tree.cgroup:
                    payload.tree.cgroup = None
                    cgroup.remove()
                if self.workspace.own:
                    context.starter.hand_over(self.job, self.workspace)
            return None

        def go_on(failure: Verdict | None) -> None:
            self._server_files = None
            if self._verdict and failure:
                log.info("Attempt %d.%d saved no last checkpoint: %s", *self.id, failure.message)
            if self._verdict or failure:
                self._gather(failure)
            else:
                self.start()

        context.loop.in_background(
            save, go_on, lambda error: go_on(Verdict.of_error(error, "save the checkpoint"))
        )

    def _finish_saving(self, rounds: Rounds, failure: Verdict | None) -> None:
        """Before the last report, after which the server takes no checkpoint."""
        server_files = self._server_files = ServerFiles(self._context.connections, self.job)

        def go_on(error: Exception | None) -> None:
            if error:
                log.info("Attempt %d.%d saved no last checkpoint: %s", *self.id, error)
            rounds.close()
            self._server_files = None
            self._gather(failure)

        self._context.loop.in_background(lambda: rounds.await_upload(server_files), go_on, go_on)

    def _gather(self, failure: Verdict | None) -> None:
        self.phase = AttemptPhase.GATHERING
        is_stopped = self._verdict and self._verdict.outcome == "stopped"
        if self._rounds and self._rounds.upload and not is_stopped:
            self._finish_saving(self._rounds, failure)
            return
        largest_log = max(self.workspace.settle_logs().values())
        self._verdict = self._charged(self._verdict or failure or self.workspace.log_fault())
        outcome = self._verdict.outcome if self._verdict else "succeeded"
        limit_bytes = output_limit(self.job, self._context.connections.terms.max_sandbox_bytes)
        has_output = outcome in ("succeeded", "failed")
        wanted = self.job.get("outputs", []) if has_output else []
        job_data = self._job_data if has_output else None
        names = outputs.named_outputs(wanted, self.workspace)
        if outcome == "evicted" or (
            not (names or job_data) and largest_log <= min(INLINE_BYTES, limit_bytes)
        ):
            self._end(files=outputs.short_logs(self.workspace) if largest_log else None)
            return
        self._server_files = ServerFiles(self._context.connections, self.job)
        if has_output and self._payload:
            self._server_files.protect(self._used(self._payload).wall_seconds)
        if outcome == "succeeded":
            self._context.outbox.add({**self._report(), "event": "exited"})
            self._server_files.on_outage = self._tell_outage
        harvest = outputs.Harvest(self.workspace, self._server_files, limit_bytes)
        self._context.loop.in_background(
            lambda: harvest.gather(names, job_data, outcome == "succeeded"),
            lambda _: self._gathered(harvest, harvest.verdict),
            lambda error: self._gathered(harvest, self._interruption(error)),
        )

    def _tell_outage(self, verdict: Verdict) -> None:
        """From the thread that uploads."""
        report: Report = {**self._report(), "event": "exited", "message": _plain(verdict.message)}
        self._context.loop.soon(lambda: self._context.outbox.add(report))

    def _interruption(self, error: Exception) -> Verdict:
        if not isinstance(error, Cancelled):
            log.error("Attempt %d.%d: gathering failed", *self.id, exc_info=error)
        return Verdict.of_error(error, "send the output")

    def _gathered(self, harvest: outputs.Harvest, verdict: Verdict | None) -> None:
        self._stored = harvest.stored
        # A log whose upload failed still comes back, cut short.
        unsent = verdict and not harvest.files.keys() >= self.workspace.logs.keys()
        self._end(verdict, {**(outputs.short_logs(self.workspace) if unsent else {}), **harvest.files})

    def _end(self, verdict: Verdict | None = None, files: dict[FileKind, File] | None = None) -> None:
        verdict = self._verdict or verdict
        if not (self._verdict and self.phase is AttemptPhase.GATHERING):
            verdict = self._charged(verdict)
        self.phase = AttemptPhase.ENDED
        self._context.live.ended(self)
        report = self._report()
        report["outcome"] = verdict.outcome if verdict else "succeeded"
        if verdict:
            report["message"] = _plain(verdict.message)
            if verdict.outcome != "returned":
                log.info("Attempt %d.%d %s: %s", *self.id, verdict.outcome, report["message"])
            if verdict.limit:
                report["limit"] = verdict.limit
        elif self._job_data and self._job_data.merge_status:
            report["message"] = self._job_data.merge_status
        if payload := self._payload:
            payload.account_for(report)
            if self._rounds and self._rounds.used.wall_seconds:
                used = self._used(payload)
                report["wall_seconds"], report["cpu_seconds"] = (round(each, 4) for each in used)
                report["memory_mb"] = max(report.get("memory_mb", 0.0), round(self._rounds.peak_mb, 1))
            # A limit stops a program at any line.
            if verdict and verdict.outcome == "failed" and not verdict.limit:
                self._add_error_line(report)
        if files:
            report["files"] = files
        if self._stored and not verdict:
            report["stored"] = self._stored
        if self._job_data and self._job_data.faults:
            report["faults"] = self._job_data.faults
        self._context.outbox.add(report)
        if self._rounds:
            self._rounds.close()
        if self.gpus is not None:
            self._clean_up(self.workspace.vacate(), payload.tree.cgroup if payload else None)
        if self.workspace.sandbox and (pool := self._context.starter.pool):
            pool.give_back(self.workspace.sandbox, self.workspace.own_files)
        # It refers back to the attempt, and would keep it until the collector's next pass.
        self._payload = None
        self._context.on_end(self)

    def _add_error_line(self, report: Report) -> None:
        # Its patterns take time to compile, which a pilot whose jobs succeed is spared.
        from dirac_wms.pilot.payload.error_line import read_error_line

        kind: FileKind = "stderr" if "stderr" in self.workspace.log_names else "stdout"
        with contextlib.suppress(OSError):
            if "exit_code" in report and (descriptor := self.workspace.logs.get(kind)) is not None:
                secrets = self._context.live.secrets(self)
                if line := read_error_line(descriptor, report["exit_code"], secrets):
                    report["error_line"] = line

    def _charged(self, verdict: Verdict | None) -> Verdict | None:
        """A failure while the scratch folder doesn't work is the node's, unless the job filled it."""
        if not verdict or verdict.limit or verdict.outcome not in ("failed", "lost"):
            return verdict
        scratch = self._context.scratch.path
        if not (fault := scratch_faults.by_trying(scratch)):
            return verdict
        self._context.on_scratch_fault(fault)
        folders, allowed_mb = self.workspace.counted, self.job.get("disk_mb", 0)
        is_own = fault == scratch_faults.FULL and scratch_faults.may_have_filled(scratch, folders, allowed_mb)
        return Verdict("lost" if is_own else "unfit", fault)

    def _clean_up(self, folders: list[str], cgroup: Cgroup | None) -> None:
        def remove() -> None:
            if cgroup:
                cgroup.remove()
            for folder in folders:
                clear(folder)

        if folders or cgroup:
            self._context.loop.in_background(remove, lambda _: None, log.error)

    def _report(self) -> Report:
        return {"job": self.id[0], "attempt": self.id[1], "key": self.job["key"], "event": "ended"}


def _plain(message: str) -> str:
    """A file's name may hold bytes that are not text."""
    return message[:_MESSAGE_CHARACTERS].encode(errors="replace").decode()
