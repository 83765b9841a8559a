"""One CE in direct mode. The server, the spool and the batch system each get a thread, in case one hangs."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dirac_wms.agents import pilot_job
from dirac_wms.agents.batch.base import BatchSystem
from dirac_wms.agents.computing_element import ComputingElement
from dirac_wms.agents.direct.accounts import Accounts
from dirac_wms.agents.direct.attempts import DirectAttempts
from dirac_wms.agents.direct.checks import misfit
from dirac_wms.agents.direct.dispatcher import Dispatcher
from dirac_wms.agents.direct.stager import Stager
from dirac_wms.agents.direct.state import Records
from dirac_wms.agents.direct.sync import DirectSync
from dirac_wms.agents.direct.transfers import Transfers
from dirac_wms.core.errors import BadInput
from dirac_wms.core.pilot_sizes import Size
from dirac_wms.wire.endpoint import Endpoint

log = logging.getLogger(__name__)

_SHORTEST_SCAN_SECONDS = 0.2
_FOLDERS_A_SECOND = 200
_AFTER_A_FAULT_SECONDS = 5.0
_STOP_SECONDS = 5.0

# Why it takes no job, its longest and largest job, the refused requests, and why it can't confine.
_Standing = tuple[str, int, Size, list[dict[str, object]], str]


class DirectCe(ComputingElement):
    """Settings that can't work are a BadInput when it is made. `on_change` asks for a new advertisement."""

    def __init__(
        self,
        system: BatchSystem[Any],
        endpoint: Endpoint,
        site: str,
        state: Path,
        zipapp: Path,
        on_change: Callable[[], object],
    ) -> None:
        if found := misfit(system):
            raise BadInput(f"CE {system.settings.name}: {found.cause}")
        super().__init__(settings := system.settings)
        self._system = system
        self._on_change = on_change
        self._advertised: _Standing | None = None
        self._accounts = Accounts(settings)
        records = Records(state, settings)
        spool = Path(settings.spool).expanduser().absolute() if settings.spool else records.folder / "spool"
        _make_spool(spool, self._accounts.uses_sudo)
        self._board = board = DirectAttempts(records)
        self._dispatcher = dispatcher = Dispatcher(board, system)
        transfers = Transfers(settings, site, zipapp.read_bytes(), endpoint, state, spool)
        self._stager = Stager(board, settings, transfers, dispatcher.note_failure)
        self._link = DirectSync(
            agent=endpoint,
            site=site,
            settings=settings,
            spool=spool,
            accounts=self._accounts,
            records=records,
            board=board,
            stager=self._stager,
            room=lambda: dispatcher.room().jobs,
            on_failure=dispatcher.note_failure,
        )
        self._scan_due = threading.Event()
        passes = (
            (self._link.work, board.server_due),
            (dispatcher.work, board.batch_due),
            (self._scan, self._scan_due),
        )
        self._threads = [
            threading.Thread(target=self._repeat, args=each, name=f"ce-{settings.name}", daemon=True)
            for each in passes
        ]

    def note_registered(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Its batch jobs go on, for the next agent to adopt."""
        with self._board.lock:
            self._board.closing = True
        for event in (self._board.server_due, self._board.batch_due, self._scan_due):
            event.set()
        self._link.abort()
        self._stager.close()
        self._system.close()
        for thread in self._threads:
            if thread.is_alive():
                thread.join(_STOP_SECONDS)
        self._link.close()

    def advertisement(self) -> dict[str, object]:
        settings = self.settings
        before = self._advertised
        refusal, longest, most, refusals, isolation_fault = self._advertised = self._standing()
        if before and before[3:] != self._advertised[3:]:
            self._link.expect_advertisement()
        shape, seconds = pilot_job.batch_shape(settings, most), pilot_job.longest_job_seconds(longest)
        types = {name: {"nodes": of.nodes, "cores": of.cores} for name, of in settings.node_types.items()}
        return {
            **pilot_job.advertisement(settings, shape, seconds, refusal),
            "cores": settings.slots
            or max([most.cores, *(each.cores for each in settings.node_types.values())]),
            "mode": "direct",
            "node_types": types,
            "max_node_groups": self._system.max_node_groups,
            "refusals": refusals,
            "isolation_fault": isolation_fault,
            **self._accounts.advertised(),
        }

    def _standing(self) -> _Standing:
        dispatcher = self._dispatcher
        room = dispatcher.room()
        passed_over = dispatcher.refusals.advertised(), self._stager.isolation_fault
        return (
            "" if room.jobs else room.reason,
            dispatcher.longest_seconds,
            dispatcher.largest_node.most,
            *passed_over,
        )

    def _scan(self) -> float:
        self._stager.scan()
        self._link.review(self._dispatcher.room().jobs)
        if self._standing() != self._advertised:
            self._on_change()
        return max(_SHORTEST_SCAN_SECONDS, len(self._board.entries()) / _FOLDERS_A_SECOND)

    def _repeat(self, work: Callable[[], float], due: threading.Event) -> None:
        while not self._board.closing:
            due.clear()
            try:
                pause = work()
            except Exception:
                # Such as a fault in a third party's adapter. The jobs must stay tracked.
                log.exception("%s: its cycle failed", self.name)
                pause = _AFTER_A_FAULT_SECONDS
            if not self._board.closing:
                due.wait(pause)


def _make_spool(path: Path, for_others: bool) -> None:
    try:
        if not path.is_dir():
            path.mkdir(parents=True)
            path.chmod(0o711 if for_others else 0o700)
        mode = path.stat().st_mode
    except OSError as error:
        raise BadInput(f"can't make the spool {path}: {error.strerror}") from None
    if mode & 0o022:
        raise BadInput(f"other accounts can write in the spool {path}: run `chmod go-w` on it")
