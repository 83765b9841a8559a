"""What the steps have in common on every kind of CE."""

import abc
import contextlib
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dirac_wms.agents import pilot_job
from dirac_wms.agents.batch.base import new_name
from dirac_wms.agents.batch.setup_script import FAILURE
from dirac_wms.agents.doctor.findings import Fault, Passed
from dirac_wms.agents.doctor.server import Server
from dirac_wms.agents.pilot_files import Start
from dirac_wms.agents.pilot_job import Shape
from dirac_wms.agents.settings import CeSettings
from dirac_wms.agents.state import PilotEntry, Record
from dirac_wms.agents.zipapp import build_zipapp
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.startup import FAULT_PREFIX
from dirac_wms.wire.trust import EVERYBODY


@dataclass(frozen=True, slots=True)
class Visit:
    server: Server
    state: Path  # the agent's state folder
    timeout_seconds: float
    interrupted: Callable[[], bool]
    tell: Callable[[str], object]  # progress and warnings


class Checkup(abc.ABC):
    """Each step needs those before it, and raises Fault. Closing `cleanup` undoes them all."""

    def __init__(self, settings: CeSettings, visit: Visit) -> None:
        self.settings = settings
        self.visit = visit
        self.cleanup = contextlib.ExitStack()
        # Workers must see it just as they would the agent's own, so it can't be in TMPDIR.
        parent = Path(settings.spool).expanduser() if settings.spool else visit.state
        self.folder = parent.resolve() / f"doctor-{secrets.token_hex(6)}"
        record = Record(0, settings.name, settings.type, "", "", name=new_name())
        self.entry = PilotEntry(self.folder / f"{self.folder.name}-pilot", record)

    @abc.abstractmethod
    def auth(self) -> Passed: ...

    @abc.abstractmethod
    def account(self) -> Passed: ...

    @abc.abstractmethod
    def staging(self) -> Passed: ...

    @abc.abstractmethod
    def script(self) -> Passed: ...

    @abc.abstractmethod
    def submit(self) -> Passed: ...

    @abc.abstractmethod
    def pilot(self) -> Passed: ...

    def prepare_folder(self) -> Path:
        """Returns the pilot's zipapp."""
        try:
            self.make_for_now(self.folder)
            self.cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self.entry.folder.mkdir(0o700)
            return build_zipapp(self.folder)
        except OSError as error:
            setting = "`spool`" if self.settings.spool else "--state"
            raise Fault(
                f"can't write in {self.folder.parent}: {error.strerror}",
                f"Set {setting} to a folder that you can write in and that the workers see.",
            ) from None

    def make_for_now(self, folder: Path) -> None:
        """Folders that were missing go again at the end, unless something else has begun to use them."""
        for each in (*reversed(folder.parents), folder):
            if not each.exists():
                each.mkdir(0o700, exist_ok=True)
                self.cleanup.callback(_remove_if_empty, each)

    def write_orders(self, shape: Shape, lifetime_seconds: int, login: Endpoint, start: Start) -> None:
        site = self.visit.server.site
        config = pilot_job.pilot_config(
            self.settings, shape, lifetime_seconds, self.entry, site, login, start
        )
        # It leaves after its first call, whether or not that is answered.
        config._replace(trial=True, max_idle_seconds=0, failure_hold_seconds=0).save(
            str(self.entry.settings_file)
        )

    def verdict(self, pilot_id: int, ending: str | None, log: str) -> Passed:
        """`ending` says how the pilot's process or batch job ended, and is None if it still runs."""
        record = self.visit.server.record(pilot_id)
        worker, said = record["WorkerNode"] if record["Started"] else None, record["Reason"]
        if said.startswith(FAULT_PREFIX):
            message = f"pilot {pilot_id} called from {worker}, and would take no job: {said}"
            raise Fault(message, self.advice_on_worker(said), log)
        if worker is not None and ending is not None:
            who = self.who_is_confined(record["Isolation"], record["IsolationFault"])
            return Passed(f"pilot {pilot_id} ran a trial script on {worker}, called and left; {who}")
        if ending is None:
            done = "hasn't called" if worker is None else "has called but not ended"
            raise Fault(
                f"the pilot started, and {done} after {self.visit.timeout_seconds:g} s",
                "Look for something that hangs in `setup`, or a firewall that drops the workers' calls. "
                f"{self._advice_on_route()} If the worker is only slow, raise --timeout.",
                log,
            )
        raise self.unanswered(f"the pilot ended without calling the server: {ending}", log)

    def unanswered(self, message: str, log: str) -> Fault:
        last = log.strip().rpartition("\n")[2]
        return Fault(f"{message}: {last}" if last.startswith(FAILURE) else message, self.advice_on(log), log)

    def who_is_confined(self, method: str, fault: str) -> str:
        """From what a worker has found. It is a Fault if no job at all could run there."""
        isolation = self.settings.isolation
        isolation.trust_person(self.visit.server.person)
        trusted = ", ".join(isolation.trusted_owners)
        if EVERYBODY in isolation.trusted_owners:
            return "no job is confined, since isolation.trusted_owners has everybody"
        if method != "none":
            return f"jobs are confined by {method}" + (f", except for those of {trusted}" if trusted else "")
        if trusted:
            taken = f"only the jobs of {trusted}"
            return f"it can't confine ({fault}), so it takes {taken}: see isolation.trusted_owners"
        raise Fault(
            f"the worker can't confine ({fault}) and no owner is trusted, so it would take no job",
            "Allow user namespaces or install bubblewrap there, use `isolation.method: sudo`, or list in "
            "`isolation.trusted_owners` the owners whom you trust with this account.",
        )

    @staticmethod
    def advice_on_worker(fault: str) -> str:
        if "worker's scratch" in fault:
            return "Set `scratch` to a folder on the workers that has room, and where programs may run."
        if "that were asked for" in fault:
            return (
                "Compare `slots`, `memory_mb`, `disk_mb`, `gpus` and `directives` with what the queue gives."
            )
        return "Read the log, and mend the worker, the start-up files or the `isolation` settings."

    def advice_on(self, log: str) -> str:
        if FAILURE in log:
            return "Mend `setup`, or add `|| true` to a line that may fail. `module` needs a login `shell`."
        if any(words in log for words in ("Cut off", "can't work together", "turned the pilot away")):
            return self._advice_on_route()
        if not log.strip():
            return (
                "It left no log. Check that the workers see the state folder or `work_folder`, and that "
                "`shell` and `python` exist there."
            )
        return "Read the log. `setup` must succeed, `python` be 3.9 or newer, and `scratch` be writable."

    def _advice_on_route(self) -> str:
        if self.settings.relay:
            return (
                "Workers must reach the relay on this machine. Set `relay: HOST:PORT` to an address and a "
                "port that are open to them, or use `mode: direct`."
            )
        return (
            f"Workers must reach {self.visit.server.endpoint.url}. If they reach only this machine, set "
            "`relay: true`. Otherwise log in with an address that they can reach, export a proxy in `setup`, "
            "or use `mode: direct`."
        )


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
