"""An attempt's payload, from its start until its last process has gone."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.common.loop import Timer
from dirac_wms.pilot.host import cut_short, filters
from dirac_wms.pilot.host.cgroups import Cgroup
from dirac_wms.pilot.host.process_access import ProcessAccess
from dirac_wms.pilot.host.spawn import SHELL, Command
from dirac_wms.pilot.host.supervisor import Tree
from dirac_wms.pilot.payload import command, steps
from dirac_wms.pilot.payload.watchdog import Used, Watchdog, WatchdogContext, make_cgroup
from dirac_wms.pilot.staging.job_data import JobData
from dirac_wms.pilot.staging.output_globs import among_outputs
from dirac_wms.wire.messages import Assignment, Report, output_limit

if TYPE_CHECKING:
    from dirac_wms.pilot.attempts.attempt import Attempt, AttemptContext
    from dirac_wms.pilot.isolation.sandbox import Confined
    from dirac_wms.pilot.payload.wrapper_scripts import WrapperProgress

log = logging.getLogger(__name__)

# So much of a failed payload's command, and of the end of each log, is searched for covered paths.
_ADVICE_BYTES = 2000
# For the account, the sandbox and the wrappers. An image may have to be fetched first.
_WRAPPER_SECONDS = 600.0
_IMAGE_SECONDS = 3600.0
_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 0.5, 5.0  # for filters
_JOIN_CGROUP = '{ echo $$ >"$0"; } 2>/dev/null; exec "$@"'


class Payload:
    """A running payload. The constructor starts it, or raises a Verdict or an OSError."""

    exit_code: int | None = None  # once it has ended, if its own program began
    filter_name = ""  # of one that it was last seen to run, if it makes checkpoints
    _has_burst = False
    _progress: WrapperProgress | None = None
    _confined: Confined | None = None
    _patience: Timer | None = None
    _alarms: Sequence[Timer] = ()
    _filter_watch: Timer | None = None

    def __init__(
        self,
        attempt: Attempt,
        job: Assignment,
        before: Used,
        context: AttemptContext,
        job_data: JobData | None,
        on_excess: Callable[[Verdict], object],
        on_exit: Callable[[], object],
    ) -> None:
        self._job = job
        self._workspace = attempt.workspace
        self._context = context
        self._job_data = job_data
        starter = context.starter
        if starter.audit:
            self._audit(starter.audit.check)
        base = context.environment
        if starter.findings.environment:
            base = {**base, **starter.findings.environment}
        began = time.monotonic()
        if starter.is_plain(job) and self._workspace.sandbox:
            line = self._command_line(attempt, {**base, "HOME": self._workspace.temporary}, look_up=False)
            self.tree = self._confine(line, job.get("stdin", ""), on_exit)
        elif starter.is_plain(job) and not self._workspace.own:
            line = self._command_line(attempt, base, look_up=True)
            self.tree = self._spawn(
                line, self._workspace.open_input(job.get("stdin", "")), ProcessAccess(), on_exit
            )
        else:
            self.tree = self._launch(attempt, base, on_exit)
            patience = _IMAGE_SECONDS if job.get("container") else _WRAPPER_SECONDS
            self._patience = context.loop.after(patience, lambda: self._check_wrappers(patience, on_excess))
        self.tree.count_from(began)
        limit_bytes = output_limit(job, context.connections.terms.max_sandbox_bytes)
        watchdog_context = WatchdogContext(
            context.loop, context.supervisor.sampler, starter.cgroups, limit_bytes
        )
        self.watchdog = Watchdog(watchdog_context, job, self.tree, self._workspace, on_excess, before)
        if (seconds := job.get("elapsed_warning_seconds", 0) - before.wall_seconds) > 0:
            self._alarms = [context.loop.after(seconds, lambda: context.supervisor.warn(self.tree))]
        if seconds := job.get("elapsed_limit_seconds", 0):
            late = Verdict("failed", f"Exceeded the elapsed time limit of {seconds} s", "elapsed")
            left = seconds - before.wall_seconds
            self._alarms = [*self._alarms, context.loop.after(left, lambda: on_excess(late))]
        if "checkpoint" in job:
            self._filter_watch = context.loop.after(_FIRST_LOOK_SECONDS, self._watch_filters)

    def stop(self, grace_seconds: float) -> None:
        if self._filter_watch and self.tree.status is None and not self.tree.stopping:
            self.filter_name = self._running_filter() or self.filter_name
        self._context.supervisor.stop(self.tree, grace_seconds)

    def _watch_filters(self) -> None:
        """A batch system's signal ends a filter before the pilot hears of it, so it must be known by then."""
        if self.tree.status is None and not self.tree.stopping:
            self.filter_name = self._running_filter()
            self._filter_watch = self._context.loop.after(_LOOK_SECONDS, self._watch_filters)

    def _running_filter(self) -> str:
        return filters.running_filter(self._context.supervisor.members(self.tree)[self.tree.access.helpers :])

    @property
    def used(self) -> Used:
        return Used(self.tree.wall_seconds, self.watchdog.cpu_seconds)

    @property
    def has_saved(self) -> bool:
        """Once it has ended: whether its Executable, and no other step, says that it made a checkpoint."""
        code = self._job["checkpoint"]["exit_code"]
        if self.exit_code != code or self._has_burst or self._unfinished_work():
            return False
        return not ("steps" in self._job and steps.failure(self._job, self._workspace, code))

    def announce(self, event: str, **facts: object) -> None:
        """Writes to the site's audit log, or raises a Verdict."""
        if audit := self._context.starter.audit:
            uid = os.geteuid() if self._workspace.uid is None else self._workspace.uid
            account = command.account_name(uid)
            self._audit(lambda: audit.write(event, self._job, account=account, pid=self.tree.leader, **facts))

    def finish(self) -> int:
        """Call it once the tree has ended. Returns the exit code, or 128 more than the signal."""
        assert self.tree.status is not None
        self.watchdog.cancel()
        for alarm in filter(None, (*self._alarms, self._filter_watch)):
            alarm.cancel()
        self._has_burst = self.watchdog.burst()
        code = os.waitstatus_to_exitcode(self.tree.status)
        code = 128 - code if code < 0 else code
        if self._progress and self._patience:
            self._patience.cancel()
            self._progress.close()
        self.tree.access.close()
        was_refused = self._confined and self._confined.not_started
        if not was_refused and (not self._progress or self._progress.has_started):
            self.exit_code = code
        return code

    def failure(self) -> Verdict | None:
        """The first cause of the payload's failure. If the program never began, this may block."""
        verdict = self._first_cause()
        if not (verdict and verdict.outcome == "failed" and not verdict.limit and self._confined):
            return verdict
        job = self._job
        texts = [
            verdict.message,
            " ".join([job.get("executable", ""), *job.get("arguments", ())])[:_ADVICE_BYTES],
        ]
        for file in self._workspace.logs.values():
            with contextlib.suppress(OSError):
                start = max(0, os.fstat(file).st_size - _ADVICE_BYTES)
                texts.append(os.pread(file, _ADVICE_BYTES, start).decode(errors="replace"))
        advice = self._confined.advice(" ".join(texts))
        return Verdict("failed", f"{verdict.message}. {advice}") if advice else verdict

    def _first_cause(self) -> Verdict | None:
        assert self.tree.status is not None
        if not self._has_burst and self.exit_code == 0:
            return self._unfinished_work()
        if verdict := self.watchdog.excess():
            return verdict
        if self._progress and self.exit_code is None:
            return self._context.starter.wrapping.failure(self._job, self._workspace, self._progress.step)
        if self._confined and self._confined.not_started:
            return self._confined.refusal(
                self._job.get("executable") or "The merge", self._job.get("stdin", "")
            )
        good_endings = (
            filters.UNFINISHED_CODE,
            self._job["checkpoint"]["exit_code"] if "checkpoint" in self._job else 0,
        )
        if self.exit_code in good_endings and (verdict := self._unfinished_work()):
            return verdict
        if self._job_data and (verdict := self._job_data.merge_failure()):
            return verdict
        if "steps" in self._job and (
            verdict := steps.failure(self._job, self._workspace, self.exit_code or 0)
        ):
            return verdict
        return Verdict.of_exit(os.waitstatus_to_exitcode(self.tree.status))

    def _unfinished_work(self) -> Verdict | None:
        name = self.tree.filters.unfinished
        if self.exit_code and not name:
            name = self._workspace.read_note(filters.NOTE)
        if not name:
            return self._output_cut_short()
        return Verdict(
            "failed",
            f"The background filter {name} didn't finish after the program had ended, so its output may be "
            "cut short. Have your script wait for it or, if it is a daemon, start it with </dev/null",
        )

    def _output_cut_short(self) -> Verdict | None:
        job, workspace, listing = self._job, self._workspace, os.fsdecode(self.tree.filters.written)
        if self._progress:
            listing += workspace.read_note(cut_short.NOTE, cut_short.MOST_BYTES)
        if not listing:
            return None
        outputs = [*job.get("outputs", ()), *job.get("output_data", ())]
        outputs += job["checkpoint"]["files"] if "checkpoint" in job else []
        outputs += ["."] if "merge" in job and job["merge"].get("collect") else []
        for program, name in among_outputs(listing, workspace.folder, outputs):
            if name not in workspace.log_names.values():
                return Verdict(
                    "failed",
                    f"{program} was still writing {name} when the program ended. Have your script wait "
                    "for it or, if it never ends, kill it",
                )
        return None

    def account_for(self, report: Report) -> None:
        """Adds its usage to the attempt's last report, and tells the site how it ended."""
        if self.exit_code is not None:
            report["exit_code"] = self.exit_code
            if self.tree.status and os.WIFSIGNALED(self.tree.status):
                report["signal"] = self.tree.status & 0xFF
            report["wall_seconds"] = round(self.tree.wall_seconds, 4)
            report["cpu_seconds"] = round(self.watchdog.cpu_seconds, 4)
            report["memory_mb"] = round(self.watchdog.peak_mb, 1)
        try:
            self.announce("end", outcome=report["outcome"], exit_code=self.exit_code)
        except Verdict as verdict:
            log.error("Attempt %d.%d: %s", report["job"], report["attempt"], verdict.message)

    def _command_line(self, attempt: Attempt, base: dict[str, str], look_up: bool) -> Command:
        if self._job_data:
            line = self._job_data.command_line(base, attempt.gpus or [], look_up, self._job)
        else:
            line = command.build(self._job, self._workspace, base, attempt.gpus or [], look_up)
        for name, value in self._context.live.environment(attempt).items():
            line.environment[name] = f"{value}:{line.environment[name]}" if name == "PATH" else value
        return line

    def _launch(self, attempt: Attempt, base: dict[str, str], on_exit: Callable[[], object]) -> Tree:
        from dirac_wms.pilot.payload.wrapping import Setting

        job, workspace, starter = self._job, self._workspace, self._context.starter
        wrapping, findings = starter.wrapping, starter.findings
        in_image = bool(job.get("container")) and not (self._job_data and self._job_data.is_own_merge)
        line = self._command_line(attempt, wrapping.environment(base, workspace, in_image), look_up=False)
        setting = Setting(base, findings.wrappers, [*findings.folders, *self._context.live.folders])
        if self._job_data and job.get("container") and not in_image:
            # The image may have no Python, so only the merge's recipe runs in it.
            self._job_data.run_recipe_after(shlex.join(wrapping.container_words(job, workspace, setting)))
        workspace.open_logs()
        launch = wrapping.launch(job, workspace, line, setting, in_image)
        self._progress, line = launch.progress, launch.command
        # The pilot can't move another account's processes later, so these start inside.
        cgroup = None if workspace.uid is None else make_cgroup(starter.cgroups, job)
        if cgroup:
            line = Command(
                SHELL, ["sh", "-c", _JOIN_CGROUP, cgroup.entrance, *line.arguments], line.environment
            )
        try:
            if workspace.sandbox:
                os.close(launch.stdin)
                return self._confine(line, "", on_exit)
            return self._spawn(line, launch.stdin, launch.access, on_exit, cgroup)
        except (Verdict, OSError) as error:
            launch.progress.close()
            launch.access.close()
            if cgroup:
                cgroup.remove()
            raise wrapping.unfit(workspace, f": {error}") from None

    def _confine(self, line: Command, stdin: str, on_exit: Callable[[], object]) -> Tree:
        workspace, context = self._workspace, self._context
        assert workspace.sandbox
        workspace.sandbox.start(line, workspace.folder, stdin, workspace.open_logs())
        self._confined = workspace.sandbox.follow(context.loop, context.supervisor, on_exit)
        return self._confined.tree

    def _spawn(
        self,
        line: Command,
        stdin: int,
        access: ProcessAccess,
        on_exit: Callable[[], object],
        cgroup: Cgroup | None = None,
    ) -> Tree:
        """It closes `stdin`."""
        try:
            streams = (stdin, *self._workspace.open_logs())
            try:
                tree = self._context.supervisor.start(line, self._workspace.root, streams, on_exit, access)
            except Verdict as verdict:
                name = line.program if self._progress else self._job.get("executable") or "The merge"
                raise Verdict(verdict.outcome, f"{name} can't be run: {verdict.message}") from None
        finally:
            os.close(stdin)
        tree.cgroup = cgroup
        return tree

    def _check_wrappers(self, seconds: float, on_excess: Callable[[Verdict], object]) -> None:
        if self._progress and not self._progress.has_started and not self.tree.suspended:
            on_excess(self._context.starter.wrapping.overdue(self._progress.step, seconds))

    @staticmethod
    def _audit(write: Callable[[], object]) -> None:
        try:
            write()
        except OSError as error:
            raise Verdict("unfit", f"The site's audit log can't be written: {error.strerror}") from None
