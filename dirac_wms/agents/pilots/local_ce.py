"""The agent's own machine as a CE: one pilot fills all of its slots."""

import contextlib
import logging
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dirac_wms.agents.backoff import Backoff
from dirac_wms.agents.batch.base import State
from dirac_wms.agents.computing_element import ComputingElement
from dirac_wms.agents.outbox import PilotNews
from dirac_wms.agents.pilot_files import PLAIN, Start
from dirac_wms.agents.pilot_job import Shape, advertisement, pilot_config
from dirac_wms.agents.settings import CeSettings
from dirac_wms.agents.state import PilotEntry
from dirac_wms.agents.zipapp import pilot_command
from dirac_wms.core.errors import BadInput, WmsError
from dirac_wms.core.pilot_sizes import Size, longest_job_seconds
from dirac_wms.pilot.common.config import LEAVE_LATER_SECONDS, LEAVE_WITHIN_SECONDS, PilotConfig
from dirac_wms.pilot.host import deadlines, node, procfs, scratch_faults
from dirac_wms.pilot.host.guardian import send_signal, sweep
from dirac_wms.wire.endpoint import Endpoint

_START_SECONDS = 10.0
_ADOPTED_CHECK_SECONDS = 0.1
_REREAD_DEADLINE_SECONDS = 300
# A pilot leaves this long before an allocation ends.
_ALLOCATION_MARGIN_SECONDS = 30


log = logging.getLogger(__name__)


class CeError(WmsError):
    """The CE didn't do as asked, in its own words. It may do so later."""

    code = "ce_error"


@dataclass(frozen=True, slots=True)
class ProcessStatus:
    state: State
    reason: str = ""  # why it ended
    failed_at_start: bool = False


class PilotProcesses:
    """Starts, watches and ends pilots on this machine.

    Only the agent's thread calls it. Settings that can't work are a BadInput when it is made.
    """

    def __init__(self, settings: CeSettings, zipapp: Path, on_change: Callable[[], object]) -> None:
        """`on_change` may be called from any thread, to have the agent ask for the status now."""
        self.settings = settings
        self.zipapp = zipapp
        self.on_change = on_change
        python = shutil.which(os.path.expanduser(settings.python or sys.executable))
        if python is None:
            raise BadInput(f"CE {settings.name}: its python, {settings.python}, is not a program")
        self._python = os.path.abspath(python)
        scratch = os.path.abspath(os.path.expanduser(settings.scratch or tempfile.gettempdir()))
        try:
            os.makedirs(scratch, exist_ok=True)
            tempfile.TemporaryFile(dir=scratch).close()
        except OSError as error:
            raise BadInput(
                f"CE {settings.name}: can't write in its scratch, {scratch}: {error.strerror}"
            ) from None
        if scratch_faults.of_mount(scratch) == scratch_faults.NO_PROGRAMS:
            raise BadInput(
                f"CE {settings.name}: its scratch, {scratch}, is mounted noexec, so no job's own program "
                "could run: set `scratch` or TMPDIR to another folder"
            )
        self._scratch = scratch
        self._watched: dict[PilotEntry, _Watch] = {}
        self._shape = self._measure()

    def shape(self) -> Shape:
        # What is free while a pilot works says nothing of what the next will have.
        if not self._watched:
            with contextlib.suppress(OSError):
                self._shape = self._measure()
        return self._shape

    def submit(self, pilot: PilotEntry) -> str:
        """Returns the process id, or raises CeError."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DIRAC_WMS_")}
        try:
            with pilot.log_file.open("ab") as log:
                process = subprocess.Popen(
                    pilot_command(self._python, self.zipapp, pilot.settings_file),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env=environment,
                    # A Ctrl-C is for the agent, which then ends its pilots in good order.
                    start_new_session=True,
                )
        except OSError as error:
            raise CeError(f"can't run {self._python}: {error.strerror}") from None
        self._watched[pilot] = _Watch(pilot, process.pid, process, self.on_change)
        return str(process.pid)

    def status(self, pilots: Sequence[PilotEntry]) -> list[ProcessStatus]:
        """Of each, in order. An earlier agent may have started one, and died before noting its id."""
        statuses = [self._watch(pilot).status for pilot in pilots]
        for pilot, status in zip(pilots, statuses, strict=True):
            if status.state is State.ENDED:
                del self._watched[pilot]
        return statuses

    def cancel(self, pilots: Sequence[PilotEntry]) -> None:
        for pilot in pilots:
            self._watch(pilot).send(signal.SIGTERM)
            self._watch(pilot).send(signal.SIGCONT)

    def close(self, pilots: Sequence[PilotEntry]) -> None:
        """The agent is stopping. Returns once the pilots have ended."""
        self.cancel(pilots)
        for watch in map(self._watch, pilots):
            watch.join(LEAVE_WITHIN_SECONDS + LEAVE_LATER_SECONDS + 2)
            watch.send(signal.SIGKILL)
            watch.join(LEAVE_WITHIN_SECONDS)

    def _measure(self) -> Shape:
        given = self.settings
        resources = node.resources(given.slots, given.memory_mb, given.disk_mb, given.gpus, self._scratch)
        return Shape(resources, given.platform or node.platform(), self._scratch)

    def _watch(self, pilot: PilotEntry) -> "_Watch":
        if pilot not in self._watched:
            self._watched[pilot] = _Watch(pilot, _find(pilot), None, self.on_change)
        return self._watched[pilot]


class _Watch(threading.Thread):
    """Waits for a pilot's process to end, and sweeps in case its guardian was killed with it."""

    def __init__(
        self, pilot: PilotEntry, pid: int, child: subprocess.Popen[bytes] | None, on_end: Callable[[], object]
    ) -> None:
        """`child` is None for an earlier agent's pilot, and `pid` is 0 if that has gone."""
        super().__init__(name=f"pilot-{pilot.record.id}", daemon=True)
        self.status = ProcessStatus(State.RUNNING)
        self._pilot = pilot
        self._pid = pid
        self._child = child
        self._on_end = on_end
        self._signalled = False
        self.start()

    def send(self, number: int) -> None:
        self._signalled = True
        if self._child:
            self._child.send_signal(number)
        elif _is_pilot(self._pid, self._pilot):
            send_signal([self._pid], number)

    def run(self) -> None:
        began = time.monotonic()
        code = self._child.wait() if self._child else None
        while code is None and _is_pilot(self._pid, self._pilot):
            time.sleep(_ADOPTED_CHECK_SECONDS)
        early = bool(code) and not self._signalled and time.monotonic() - began < _START_SECONDS
        if code != 0:
            with contextlib.suppress(OSError, ValueError):
                scratch = PilotConfig.load(str(self._pilot.settings_file)).scratch_folder(os.environ)
                sweep(scratch, session=self._pid)
        self.status = ProcessStatus(State.ENDED, self._reason(code), early)
        self._on_end()

    def _reason(self, code: int | None) -> str:
        if code is None:
            return "The pilot's process is gone"
        if code < 0:
            return f"The pilot was ended by signal {-code} ({signal.strsignal(-code)})"
        return self._pilot.last_words() or f"The pilot exited with code {code}"


def _is_pilot(pid: int, pilot: PilotEntry) -> bool:
    """By its command line, since after a reboot its process id may be anyone's."""
    arguments = procfs.arguments(pid)[-2:]
    return len(arguments) == 2 and arguments[0].endswith(".pyz") and arguments[1] == str(pilot.settings_file)


def _find(pilot: PilotEntry) -> int:
    """The pilot leads its session. Its guardian has the same command line, and doesn't."""
    leaders = (process.pid for process in procfs.all_processes() if process.session == process.pid)
    return next((pid for pid in leaders if _is_pilot(pid, pilot)), 0)


class LocalCe(ComputingElement):
    """It is available while it has no pilot, since a pilot takes every free slot.

    It takes no pilots for a while after one dies at its start, and for longer after each further one.
    """

    def __init__(self, processes: PilotProcesses, clock: Callable[[], float]) -> None:
        super().__init__(processes.settings)
        self._processes = processes
        self._news: list[PilotNews] = []
        self.alive: dict[PilotEntry, ProcessStatus] = {}
        self._backoff = Backoff(clock)
        self._clock = clock
        self._ends_at = math.inf
        self._reread_at = -math.inf

    @property
    def pause_seconds(self) -> float:
        return self._backoff.pause_seconds

    def room(self, size: Size | None = None) -> int:
        return 0 if self.pause_seconds or self.alive else 1

    def advertisement(self) -> dict[str, object]:
        why = (
            "It is paused because a pilot failed" if self.pause_seconds else "Its pilot has all of its slots"
        )
        seconds = longest_job_seconds(self._life_seconds())
        return advertisement(self.settings, self._processes.shape(), seconds, "" if self.room() else why)

    def _life_seconds(self) -> int:
        """Of a pilot that starts now, or 0 for no limit. The agent may itself run in a batch job."""
        now = self._clock()
        if now >= self._reread_at:
            deadline = deadlines.earliest(os.environ, self._processes.shape().resources["cores"])
            self._ends_at = now + deadline[0] if deadline else math.inf
            self._reread_at = now + _REREAD_DEADLINE_SECONDS
        if self._ends_at == math.inf:
            return self.settings.lifetime_seconds
        left = self._ends_at - now
        life = max(int(left - min(_ALLOCATION_MARGIN_SECONDS, left / 10)), 1)
        # In steps of a few percent, since the server judges its jobs anew whenever the number changes.
        life -= life % (1 << max(life.bit_length() - 6, 0))
        return min(life, self.settings.lifetime_seconds or life)

    def adopt(self, pilot: PilotEntry, unwanted: bool) -> None:
        self.alive[pilot] = ProcessStatus(State.UNKNOWN)
        if unwanted:
            self._processes.cancel([pilot])

    def close(self) -> None:
        self._processes.close(list(self.alive))

    def submit(self, pilot: PilotEntry, site: str, endpoint: Endpoint, start: Start = PLAIN) -> None:
        """Afterwards the pilot's record has either a batch id or the reason for its end."""
        try:
            settings, shape = self.settings, self._processes.shape()
            config = pilot_config(settings, shape, self._life_seconds(), pilot, site, endpoint, start)
            config.save(str(pilot.settings_file))
            pilot.record.batch_id = self._processes.submit(pilot)
        except (CeError, OSError) as error:
            pilot.record.ended = f"The pilot could not be submitted: {error}"
            self._back_off(pilot)
        else:
            self.alive[pilot] = ProcessStatus(State.QUEUED)
            log.info("%s: submitted pilot %d as %s", self.name, pilot.record.id, pilot.record.batch_id)
        self._news.append(PilotNews.on_record(pilot))
        pilot.save()

    def take_news(self) -> list[PilotNews]:
        ended = self.refresh()
        # First, so that a full disk loses no news.
        self._news += map(PilotNews.on_record, ended)
        for pilot in ended:
            pilot.settings_file.unlink(missing_ok=True)
            pilot.save()
        news, self._news = self._news, []
        return news

    def refresh(self) -> list[PilotEntry]:
        """Returns the pilots that have ended since the last time, with the reasons in their records."""
        pilots = list(self.alive)
        try:
            self.alive.update(zip(pilots, self._processes.status(pilots), strict=True))
        except CeError as error:
            log.warning("%s: no status, so its pilots count as alive: %s", self.name, error)
        ended = [pilot for pilot in pilots if self.alive[pilot].state is State.ENDED]
        for pilot in ended:
            status = self.alive.pop(pilot)
            pilot.record.ended = status.reason
            if status.failed_at_start:
                self._back_off(pilot)
            else:
                self._backoff.reset()
                log.info("%s: pilot %d ended: %s", self.name, pilot.record.id, status.reason)
        return ended

    def _back_off(self, pilot: PilotEntry) -> None:
        pause, record = self._backoff.fail(), pilot.record
        log.warning(
            "%s: pilot %d died at its start; pausing %.0f s: %s", self.name, record.id, pause, record.ended
        )
