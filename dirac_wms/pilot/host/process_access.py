"""How the pilot signals and measures a payload's processes."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable

from dirac_wms.pilot.host import procfs
from dirac_wms.pilot.host.signals import send_signal, signal_all
from dirac_wms.pilot.host.usage import Meter, Sample, measure_disk

_PR_SET_CHILD_SUBREAPER = 36


class ProcessAccess:
    """For processes of the pilot's own account. The first `helpers` of them are not the payload's."""

    uid: int | None = None  # the account, if it is another
    is_launched = False  # by a launcher, which outlasts the payload and says how it ended

    def __init__(self, helpers: int = 0) -> None:
        self.helpers = helpers
        self._meter: Meter | None = None

    def send(self, members: Callable[[], list[int]], number: int) -> None:
        signal_all(lambda: members()[self.helpers :], number)

    def force(self, pids: list[int]) -> None:
        """Kills them, helpers and all. It may block."""
        send_signal(pids, signal.SIGKILL)

    def sample(self, members: list[int], folders: list[str]) -> Sample:
        """It blocks. With no folders it leaves the disk out."""
        self._meter = self._meter or Meter()
        sample = self._meter.sample(members[self.helpers :])
        return Sample(sample.cpu_seconds, sample.peak_bytes, *measure_disk(folders)) if folders else sample

    def close(self) -> None:
        """The payload has ended."""


def traces_to(pid: int, folder: str) -> bool:
    """Whether a process was started by a payload that ran in or under `folder`."""
    paths = (procfs.marked_folder(pid), procfs.open_path(pid, "fd/1"), procfs.open_path(pid, "fd/2"))
    return any(f"{path}/".startswith((f"{folder}/", f"{folder}.post/")) for path in paths)


def adopt_orphans() -> None:
    """Without ctypes, a process that leaves its payload's group and parent lives until the pilot ends."""
    prctl(_PR_SET_CHILD_SUBREAPER, 1)


def prctl(option: int, value: int) -> None:
    with contextlib.suppress(ImportError):
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
