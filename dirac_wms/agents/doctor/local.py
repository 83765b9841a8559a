"""The steps on the agent's own machine, where a submission is the start of a process."""

import os
import pwd
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from dirac_wms.agents.batch.base import LOG_BYTES, State
from dirac_wms.agents.doctor.checkup import Checkup
from dirac_wms.agents.doctor.findings import Fault, Passed
from dirac_wms.agents.doctor.patience import looks
from dirac_wms.agents.pilots.local_ce import CeError, PilotProcesses
from dirac_wms.agents.zipapp import PYTHON_FLAGS, pilot_command
from dirac_wms.core.errors import BadInput

_PYTHON_ADVICE = "Set `python` to Python 3.9 or newer, or leave it out."


class LocalCheckup(Checkup):
    _processes: PilotProcesses
    _python: str

    def auth(self) -> Passed:
        return Passed(self.visit.server.check_token())

    def account(self) -> Passed:
        try:
            name = pwd.getpwuid(os.geteuid()).pw_name
        except KeyError:
            name = f"uid {os.geteuid()}"
        return Passed(f"jobs run as {name}")

    def staging(self) -> Passed:
        zipapp = self.prepare_folder()
        if not (python := shutil.which(os.path.expanduser(self.settings.python or sys.executable))):
            raise Fault(f"{self.settings.python} is not a program", _PYTHON_ADVICE)
        self._python = os.path.abspath(python)
        try:
            self.make_for_now(Path(os.path.expanduser(self.settings.scratch or tempfile.gettempdir())))
            self._processes = PilotProcesses(self.settings, zipapp, lambda: None)
        except (OSError, BadInput) as error:
            raise Fault(
                str(error), "Set `scratch` to a folder that you can write and run programs in."
            ) from None
        return Passed(f"{self.folder.parent} and {self._processes.shape().scratch} can be written")

    def script(self) -> Passed:
        words = pilot_command(self._python, self._processes.zipapp, self.entry.settings_file)
        return Passed("this would be run", shlex.join(words))

    def submit(self) -> Passed:
        words = [self._python, *PYTHON_FLAGS, "--version"]
        try:
            result = subprocess.run(
                words,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=self.settings.command_timeout_seconds,
                start_new_session=True,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Fault(f"can't run {self._python}: {error}", _PYTHON_ADVICE) from None
        said = (result.stdout + result.stderr)[-LOG_BYTES:].decode(errors="replace").strip()
        if result.returncode:
            raise Fault(f"{self._python} exited with code {result.returncode}", _PYTHON_ADVICE, said)
        return Passed(f"there is no queue, and {said or self._python} starts")

    def pilot(self) -> Passed:
        visit, shape = self.visit, self._processes.shape()
        pilot_id, login, start = self.cleanup.enter_context(visit.server.pilot(self.settings, shape))
        self.write_orders(shape, self.settings.lifetime_seconds, login, start)
        try:
            process_id = self._processes.submit(self.entry)
        except CeError as error:
            raise Fault(error.message, _PYTHON_ADVICE) from None
        ending = None
        try:
            visit.server.note_batch_id(pilot_id, process_id)
            for _ in looks(visit.timeout_seconds, visit.interrupted):
                if (status := self._processes.status([self.entry])[0]).state is State.ENDED:
                    ending = status.reason
                    break
        finally:
            if ending is None:
                self._processes.close([self.entry])
        log = self.entry.log_file.read_bytes()[-LOG_BYTES:].decode(errors="replace")
        return self.verdict(pilot_id, ending, log)
