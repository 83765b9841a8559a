"""The steps on a batch system."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dirac_wms.agents import pilot_job
from dirac_wms.agents.batch.base import BatchJob, State, Status, new_name
from dirac_wms.agents.batch.command_line import CommandLineSystem
from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.batch.runner import Runner
from dirac_wms.agents.direct.accounts import Accounts
from dirac_wms.agents.direct.attempts import Entry
from dirac_wms.agents.direct.checks import misfit
from dirac_wms.agents.direct.folder import Tampered
from dirac_wms.agents.direct.reports import read_report
from dirac_wms.agents.direct.state import JobRecord
from dirac_wms.agents.direct.transfers import Transfers
from dirac_wms.agents.doctor.checkup import Checkup, Visit
from dirac_wms.agents.doctor.findings import Fault, Passed
from dirac_wms.agents.doctor.relay import trial_relay
from dirac_wms.agents.doctor.trial_job import GONE, TrialJob
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.core.pilot_sizes import lifetime_seconds
from dirac_wms.pilot.attempts.trial import failure, trial_files, trial_job
from dirac_wms.pilot.common import spool
from dirac_wms.pilot.common.confinement import ISOLATION_ATTRIBUTE, ISOLATION_FAULT_ATTRIBUTE
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.wire.messages import INLINE_BYTES

_REQUEST_ADVICE = (
    "Compare `queue`, `account`, `slots`, `memory_mb`, `lifetime_seconds` and `directives` with what the "
    "cluster allows you. `--until script` shows what is asked for."
)
_TRACKING_ADVICE = "Try the system's status and cancel commands by hand, as the account that submits."


class BatchCheckup(Checkup):
    _zipapp: Path
    _job: BatchJob

    def __init__(self, settings: CeSettings, visit: Visit) -> None:
        super().__init__(settings, visit)
        self._system = open_system(settings)
        self.cleanup.callback(self._system.close)

    def auth(self) -> Passed:
        ours = self.visit.server.check_token()
        with self._advising("Check that the batch system is up and answers you, and that `queue` exists."):
            return Passed(f"{ours}; {self._system.check_access()}")

    def account(self) -> Passed:
        if not self._system.shared_folder:
            return Passed("jobs run as the account that the remote service gives to your credentials")
        if isinstance(self._system, CommandLineSystem):
            runner = self._system.runner
        else:
            runner = self.cleanup.enter_context(contextlib.closing(Runner(self.settings)))
        with self._advising("Check that this account can run commands there."):
            own = runner.ask(["id", "-un"]).strip()
        try:
            accounts = Accounts(self.settings)
        except BadInput as error:
            raise Fault(error.message, "Correct the file that `account_map` names.") from None
        if accounts.owners is None:
            return Passed(f"jobs run as {own}")
        if not accounts.uses_sudo:
            return Passed(f"there is no sudo, so mapped owners' jobs run as {own}, confined unless trusted")
        mapped = {owner: accounts.account_of(owner) or "" for owner in accounts.owners}
        for name in sorted(set(mapped.values()) - {""}):
            try:
                runner.ask(["id", "-un"], account=name)
            except BatchError as error:
                advice = f"sudoers must let {own} run commands as {name} with no password."
                raise Fault(error.message, advice) from None
        pairs = ", ".join(f"{owner} as {name or own}" for owner, name in mapped.items())
        return Passed(f"jobs run for {pairs or 'nobody, since the map is empty'}")

    def staging(self) -> Passed:
        if self.settings.mode == "direct" and (found := misfit(self._system)):
            raise Fault(found.cause, found.advice)
        self._zipapp = self.prepare_folder()
        system, here = self._system, f"{self.folder.parent} can be written"
        if not (isinstance(system, CommandLineSystem) and self.settings.copies_files):
            return Passed(here)
        sample = self._zipapp.read_bytes()
        with self._advising("Set `work_folder` to a folder that the account can write in and workers see."):
            folder = system.workdir(BatchJob(name=new_name(), folder=self.folder, body=""))
            try:
                system.runner.place(folder, {self._zipapp.name: self._zipapp})
                if system.runner.read(f"{folder}/{self._zipapp.name}", 0, len(sample) + 1) != sample:
                    raise BatchError(f"a file that was put in {folder} came back changed")
            except BatchError:
                with contextlib.suppress(BatchError):
                    system.runner.remove([folder])
                raise
            system.runner.remove([folder])
        host = f" on {self.settings.ssh}" if self.settings.ssh else ""
        return Passed(f"{here}, and files can be placed in {Path(folder).parent}{host}")

    def script(self) -> Passed:
        with self._advising(_REQUEST_ADVICE):
            wall = pilot_job.wall_seconds(self._system)
            self._job = pilot_job.batch_job(self._system, self.entry, self._zipapp, wall)
            if self.settings.mode == "direct":
                body = pilot_job.direct_body(self._system, self.entry.folder)
                self._job = replace(self._job, folder=self.entry.folder / spool.OUT, body=body, files=())
            return Passed("this would be submitted", self._system.preview(self._job))

    def submit(self) -> Passed:
        seconds, name = self.visit.timeout_seconds, new_name()
        (self.folder / name).mkdir(0o700)
        # It asks for what a pilot does, and outlasts the wait, so only the cancellation can end it in time.
        body = f"exec sleep {math.ceil(seconds) + 60}"
        trial = self._send(replace(self._job, name=name, folder=self.folder / name, body=body, files=()))
        with self._advising(_TRACKING_ADVICE):
            trial.cancel()
            status = trial.await_end(seconds, self.visit.interrupted)
        if status.state not in GONE:
            message = f"job {trial.batch_id} is {_words(status)} {seconds:g} s after it was cancelled"
            raise Fault(message, f"{_TRACKING_ADVICE} If the system is only slow, raise --timeout.")
        return Passed(f"job {trial.batch_id} was submitted and cancelled")

    def pilot(self) -> Passed:
        if self.settings.mode == "direct":
            return self._direct_job()
        server, shape = self.visit.server, pilot_job.batch_shape(self.settings)
        relay = self.cleanup.enter_context(trial_relay(self.settings, server.endpoint, self.visit.state))
        pilot_id, login, start = self.cleanup.enter_context(server.pilot(self.settings, shape))
        self.write_orders(shape, lifetime_seconds(self._job.seconds), login, start._replace(relay=relay))
        trial = self._send(self._job)
        server.note_batch_id(pilot_id, trial.batch_id)
        return self.verdict(pilot_id, self._ending(trial), trial.log())

    def _direct_job(self) -> Passed:
        entry = self._fill_spool()
        trial = self._send(self._job)
        ending = self._ending(trial)
        try:
            report = read_report(entry.folder, spool.REPORT, entry.record.job)
        except (Tampered, OSError) as error:
            raise Fault(f"the answer can't be read: {error}", "Check the `spool`.", trial.log()) from None
        if not (report and report["event"] == "ended" and "node" in report):
            raise self.unanswered(f"no answer came: {ending or 'the job still runs'}", trial.log())
        worker, found = report["node"]["host"], report["node"]["attributes"]
        if cause := failure(report):
            message = f"job {trial.batch_id} could not run a trial script on {worker}: {cause}"
            raise Fault(message, self.advice_on_worker(cause), trial.log())
        done = f"job {trial.batch_id} ran a trial script on {worker}, and answered through a file"
        if Accounts(self.settings).advertised().get("isolation") == "sudo":
            return Passed(f"{done}; jobs run as their owners' accounts")
        method, fault = (
            str(found.get(name, "")) for name in (ISOLATION_ATTRIBUTE, ISOLATION_FAULT_ATTRIBUTE)
        )
        return Passed(f"{done}; {self.who_is_confined(method, fault)}")

    def _fill_spool(self) -> Entry:
        """As the agent does, for a job as large as the CE's largest."""
        job, asked, server = trial_job(), self._job, self.visit.server
        job.update({"cores": asked.cores, "memory_mb": asked.memory_mb, "gpus": asked.gpus})
        record = JobRecord(
            name=asked.name,
            job=job,
            folder=str(self.entry.folder),
            account="",
            max_sandbox_bytes=INLINE_BYTES,
        )
        zipapp, private = self._zipapp.read_bytes(), (self.visit.state, self.folder.parent)
        transfers = Transfers(self.settings, server.site, zipapp, server.endpoint, *private)
        try:
            transfers.fill(entry := Entry(record), ServerFiles(trial_files(), job), trial=True)
        except OSError as error:
            message = f"can't fill the job's folder in the spool: {error.strerror}"
            raise Fault(message, "Check the `spool`, and that the server answers.") from None
        return entry

    def unanswered(self, message: str, log: str) -> Fault:
        fault = super().unanswered(message, log)
        fault.advice = self._system.advice(f"{message}\n{log}") or fault.advice
        return fault

    def _send(self, job: BatchJob) -> TrialJob:
        trial = TrialJob(self._system, job)
        self.cleanup.callback(trial.withdraw, self.visit.tell)
        with self._advising(_REQUEST_ADVICE):
            trial.submit()
        return trial

    def _ending(self, trial: TrialJob) -> str | None:
        seconds = self.visit.timeout_seconds
        self.visit.tell(f"{self.settings.name}: waiting up to {seconds:g} s for job {trial.batch_id}")
        with self._advising(_TRACKING_ADVICE):
            status = trial.await_end(seconds, self.visit.interrupted, unless_stuck=True)
        if status.stuck:
            message = f"job {trial.batch_id} is {_words(status)}, which won't pass by waiting"
            raise Fault(message, self._system.advice(status.reason) or _REQUEST_ADVICE)
        if status.state is State.QUEUED:
            raise Fault(
                f"job {trial.batch_id} is still {_words(status)} after {seconds:g} s",
                self._system.advice(status.reason)
                or "If the cluster is busy, raise --timeout. Otherwise try another `queue`, or ask for less "
                "with `slots`, `memory_mb` and `lifetime_seconds`.",
            )
        return f"job {trial.batch_id} is {_words(status)}" if status.state in GONE else None

    @contextlib.contextmanager
    def _advising(self, advice: str) -> Iterator[None]:
        try:
            yield
        except BatchError as error:
            known = self._system.advice(error.message) or self._advice_on_reach(error.message)
            raise Fault(error.message, known or advice) from None

    def _advice_on_reach(self, message: str) -> str:
        """For a command that never got as far as the batch system, which can happen in any step."""
        settings = self.settings
        if message.startswith("A login is needed"):
            return "Log in as it says, and run doctor again. docs/sites/two-factor.md explains."
        if "gave no answer in" in message:
            return "Try that command by hand. If it is only slow, raise `command_timeout_seconds`."
        if not message.startswith("can't run "):
            return ""
        if settings.ssh and ": ssh" in message:
            return f"`ssh {settings.ssh} true` must work with no prompt. Keys and ports go in `ssh_options`."
        if settings.run_as and ": sudo" in message:
            return f"`sudo -n -u {settings.run_as} true` must work with no password."
        return "Run the agent where the system's commands are, or set `environment.PATH` or `ssh`."


def _words(status: Status) -> str:
    state = {State.ENDED: "over", State.MISSING: "no longer listed", State.UNKNOWN: "listed"}
    code = "" if status.exit_code is None else f", with exit code {status.exit_code}"
    reason = f" ({status.reason})" if status.reason else ""
    return f"{state.get(status.state, status.state.value)}{code}{reason}"
