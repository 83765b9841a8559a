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
from dirac_wms.pilot.host.cgroups import Cgroup
from dirac_wms.pilot.host.node import free_disk_mb
from dirac_wms.pilot.host.process_access import ProcessAccess
from dirac_wms.pilot.host.spawn import SHELL, Command
from dirac_wms.pilot.host.supervisor import Tree
from dirac_wms.pilot.payload import command, steps
from dirac_wms.pilot.payload.watchdog import DISK_FULL, Tower, Watchdog, make_cgroup
from dirac_wms.pilot.staging.job_data import JobData
from dirac_wms.wire.messages import Report, output_limit

if TYPE_CHECKING:
    from dirac_wms.pilot.attempts.attempt import Attempt, Bench
    from dirac_wms.pilot.isolation.sandbox import Confined
    from dirac_wms.pilot.payload.wrapper_scripts import Prelude

log = logging.getLogger(__name__)

# So much of a failed payload's command, and of the end of each log, is searched for covered paths.
_ADVICE_BYTES = 2000
# For the account, the sandbox and the wrappers. An image may have to be fetched first.
_PRELUDE_SECONDS = 600.0
_IMAGE_SECONDS = 3600.0
_JOIN_CGROUP = '{ echo $$ >"$0"; } 2>/dev/null; exec "$@"'


class Payload:
    """Making it starts it, or raises a Verdict or an OSError."""

    exit_code: int | None = None  # once it has ended, if its own program began
    _has_burst = False
    _prelude: Prelude | None = None
    _confined: Confined | None = None
    _patience: Timer | None = None
    _alarms: Sequence[Timer] = ()

    def __init__(
        self,
        attempt: Attempt,
        bench: Bench,
        job_data: JobData | None,
        on_excess: Callable[[Verdict], object],
        on_exit: Callable[[], object],
    ) -> None:
        self._job = job = attempt.job
        self._workspace = attempt.workspace
        self._bench = bench
        self._job_data = job_data
        starter = bench.starter
        if starter.audit:
            self._audit(starter.audit.check)
        base = bench.environment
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
            patience = _IMAGE_SECONDS if job.get("container") else _PRELUDE_SECONDS
            self._patience = bench.loop.after(patience, lambda: self._check_prelude(patience, on_excess))
        self.tree.count_from(began)
        limit_bytes = output_limit(job, bench.depot.terms.max_sandbox_bytes)
        tower = Tower(bench.loop, bench.supervisor.rounds, starter.cgroups, limit_bytes)
        self.watchdog = Watchdog(tower, job, self.tree, self._workspace, on_excess)
        if seconds := job.get("elapsed_warning_seconds", 0):
            self._alarms = [bench.loop.after(seconds, lambda: bench.supervisor.warn(self.tree))]
        if seconds := job.get("elapsed_limit_seconds", 0):
            late = Verdict("failed", f"Exceeded the elapsed time limit of {seconds} s", "elapsed")
            self._alarms = [*self._alarms, bench.loop.after(seconds, lambda: on_excess(late))]

    def announce(self, event: str, **facts: object) -> None:
        """Writes to the site's audit log, or raises a Verdict."""
        if audit := self._bench.starter.audit:
            uid = os.geteuid() if self._workspace.uid is None else self._workspace.uid
            account = command.account_name(uid)
            self._audit(lambda: audit.write(event, self._job, account=account, pid=self.tree.leader, **facts))

    def finish(self) -> int:
        """Call it once the tree has ended. Returns the exit code, or 128 more than the signal."""
        assert self.tree.status is not None
        self.watchdog.cancel()
        for alarm in self._alarms:
            alarm.cancel()
        self._has_burst = self.watchdog.burst()
        code = os.waitstatus_to_exitcode(self.tree.status)
        code = 128 - code if code < 0 else code
        if self._prelude and self._patience:
            self._patience.cancel()
            self._prelude.close()
        self.tree.reach.close()
        was_refused = self._confined and self._confined.not_started
        if not was_refused and (not self._prelude or self._prelude.has_started):
            self.exit_code = code
        return code

    def failure(self) -> Verdict | None:
        """Its first cause. If the program never began, this may block."""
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
            return None
        if verdict := self.watchdog.excess():
            return verdict
        try:
            if not free_disk_mb(self._bench.scratch.path):
                return Verdict("lost", DISK_FULL)
        except OSError as error:
            return Verdict.of_error(error, "reach its scratch folder")
        if self._prelude and self.exit_code is None:
            return self._bench.starter.ways.failure(self._job, self._workspace, self._prelude.step)
        if self._confined and self._confined.not_started:
            return self._confined.refusal(
                self._job.get("executable") or "The merge", self._job.get("stdin", "")
            )
        if self._job_data and (verdict := self._job_data.merge_failure()):
            return verdict
        if "steps" in self._job and (
            verdict := steps.failure(self._job, self._workspace, self.exit_code or 0)
        ):
            return verdict
        return Verdict.of_exit(os.waitstatus_to_exitcode(self.tree.status))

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
            line = self._job_data.command_line(base, attempt.gpus or [], look_up)
        else:
            line = command.build(self._job, self._workspace, base, attempt.gpus or [], look_up)
        for name, value in self._bench.live.environment(attempt).items():
            line.environment[name] = f"{value}:{line.environment[name]}" if name == "PATH" else value
        return line

    def _launch(self, attempt: Attempt, base: dict[str, str], on_exit: Callable[[], object]) -> Tree:
        from dirac_wms.pilot.payload.wrapping import Setting

        job, workspace, starter = self._job, self._workspace, self._bench.starter
        ways, findings = starter.ways, starter.findings
        in_image = bool(job.get("container")) and not (self._job_data and self._job_data.is_own_merge)
        line = self._command_line(attempt, ways.environment(base, workspace, in_image), look_up=False)
        setting = Setting(base, findings.wrappers, [*findings.folders, *self._bench.live.folders])
        if self._job_data and job.get("container") and not in_image:
            # The image may have no Python, so only the merge's recipe runs in it.
            self._job_data.run_recipe_after(shlex.join(ways.container_words(job, workspace, setting)))
        workspace.open_logs()
        launch = ways.launch(job, workspace, line, setting, in_image)
        self._prelude, line = launch.prelude, launch.command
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
            return self._spawn(line, launch.stdin, launch.reach, on_exit, cgroup)
        except (Verdict, OSError) as error:
            launch.prelude.close()
            launch.reach.close()
            if cgroup:
                cgroup.remove()
            raise ways.unfit(workspace, f": {error}") from None

    def _confine(self, line: Command, stdin: str, on_exit: Callable[[], object]) -> Tree:
        workspace, bench = self._workspace, self._bench
        assert workspace.sandbox
        workspace.sandbox.start(line, workspace.folder, stdin, workspace.open_logs())
        self._confined = workspace.sandbox.follow(bench.loop, bench.supervisor, on_exit)
        return self._confined.tree

    def _spawn(
        self,
        line: Command,
        stdin: int,
        reach: ProcessAccess,
        on_exit: Callable[[], object],
        cgroup: Cgroup | None = None,
    ) -> Tree:
        """It closes `stdin`."""
        try:
            streams = (stdin, *self._workspace.open_logs())
            try:
                tree = self._bench.supervisor.start(line, self._workspace.root, streams, on_exit, reach)
            except Verdict as verdict:
                name = line.program if self._prelude else self._job.get("executable") or "The merge"
                raise Verdict(verdict.outcome, f"{name} can't be run: {verdict.message}") from None
        finally:
            os.close(stdin)
        tree.cgroup = cgroup
        return tree

    def _check_prelude(self, seconds: float, on_excess: Callable[[Verdict], object]) -> None:
        if self._prelude and not self._prelude.has_started and not self.tree.suspended:
            on_excess(self._bench.starter.ways.overdue(self._prelude.step, seconds))

    @staticmethod
    def _audit(write: Callable[[], object]) -> None:
        try:
            write()
        except OSError as error:
            raise Verdict("unfit", f"The site's audit log can't be written: {error.strerror}") from None
