"""The faults. Each is done, kept up for a while and undone, and says whether it found a victim."""

import contextlib
import os
import random
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from scripts.soaking.grid import START_SECONDS, Grid, Site
from scripts.soaking.machines import Daemon, within
from scripts.soaking.user import EVIDENCE

CENTRAL = ("kill-server", "restart-mariadb", "cut-server", "fill-server-disk")
KINDS = (*CENTRAL, "kill-agent", "kill-pilot", "freeze-pilot", "cut-site", "fill-site-disk")


class Fault(NamedTuple):
    kind: str
    pick: int  # chooses the victim
    leases: float  # how long it lasts


def schedule(seed: int, kinds: list[str], rounds: int) -> list[Fault]:
    """Each kind once in each round."""
    chance = random.Random(seed)
    return [
        Fault(kind, chance.randrange(6), chance.uniform(0.2, 1.6))
        for _ in range(rounds)
        for kind in chance.sample(kinds, len(kinds))
    ]


class Saboteur:
    """Faults may overlap, except for those of one kind."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._turns = defaultdict(threading.Lock)

    def cause(self, fault: Fault) -> bool:
        # A pilot that is killed while frozen would make no late report.
        with self._turns[fault.kind.replace("freeze", "kill")]:
            act = getattr(self, f"_{fault.kind.replace('-', '_')}")
            return act(fault.pick, fault.leases * self._grid.lease_seconds)

    def _kill_server(self, pick: int, seconds: float) -> bool:
        servers = list(self._grid.servers.values())
        return _kill(servers[pick % len(servers)], seconds)

    def _restart_mariadb(self, pick: int, seconds: float) -> bool:
        was_alive = _kill(self._grid.mariadb, seconds / 2)
        within(START_SECONDS, lambda: self._grid.ask("SELECT 1"))
        return was_alive

    def _cut_server(self, pick: int, seconds: float) -> bool:
        hosts = list(self._grid.servers)
        with hosts[pick % len(hosts)].cut_off():
            time.sleep(seconds)
        return True

    def _fill_server_disk(self, pick: int, seconds: float) -> bool:
        self._grid.disk.keep_full(seconds)
        return True

    def _kill_agent(self, pick: int, seconds: float) -> bool:
        return _kill(self._sites(pick)[0].agent, seconds)

    def _cut_site(self, pick: int, seconds: float) -> bool:
        with self._sites(pick)[0].host.cut_off():
            time.sleep(seconds)
        return True

    def _fill_site_disk(self, pick: int, seconds: float) -> bool:
        self._sites(pick)[0].disk.keep_full(seconds)
        return True

    def _kill_pilot(self, pick: int, seconds: float) -> bool:
        with self._stopped_pilot(pick) as (pid, _):
            if pid:
                os.kill(pid, signal.SIGKILL)
        return bool(pid)

    def _freeze_pilot(self, pick: int, seconds: float) -> bool:
        """It thaws at the worst time: its results are ready, and its jobs are running again elsewhere."""

        def count(table: str, more: int, condition: str = "") -> int:
            keys = " OR ".join(f"(job_id = {job} AND number = {number + more})" for job, number in held)
            return len(self._grid.ask(f"SELECT 1 FROM {table} WHERE ({keys}) {condition}") or ())

        with contextlib.ExitStack() as lingering:
            with self._stopped_pilot(pick) as (pid, held):
                if not pid:
                    return False
                for job, number in held:
                    (marker := EVIDENCE / f"linger.{job}.{number + 1}").touch()
                    lingering.callback(marker.unlink)
                expired = within(START_SECONDS, lambda: self._has_lost_lease(pid))
                within(30, lambda: count("attempts", 1) >= count("attempts", 0, "AND outcome = 'lost'"))
            within(self._grid.lease_seconds, lambda: count("results", 0) == len(held))
        return bool(expired)

    def _has_lost_lease(self, pid: int) -> bool:
        return bool(
            self._grid.ask(f"SELECT 1 FROM pilots WHERE batch_id = '{pid}' AND lease_expires_at IS NULL")
        )

    def _sites(self, pick: int) -> list[Site]:
        sites = self._grid.sites
        return sites[pick % len(sites) :] + sites[: pick % len(sites)]

    @contextlib.contextmanager
    def _stopped_pilot(self, pick: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """The process id of a pilot that is at work, or 0, and the attempts that it runs."""

        def stop_one() -> tuple[int, list[tuple[int, int]]] | None:
            for pid in filter(None, (site.pilot() for site in self._sites(pick))):
                _signal(pid, signal.SIGSTOP)
                time.sleep(0.2)  # for a call that it has just sent
                if held := self._grid.ask(
                    "SELECT job_id, number FROM attempts a JOIN pilots p ON p.id = holder_id"
                    f" WHERE p.batch_id = '{pid}' AND a.started_at IS NOT NULL"
                ):
                    return pid, held
                _signal(pid, signal.SIGCONT)
            return None

        pid, held = within(START_SECONDS, stop_one) or (0, [])
        try:
            yield pid, held
        finally:
            if pid:
                _signal(pid, signal.SIGCONT)


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _kill(daemon: Daemon, seconds: float) -> bool:
    with daemon.killed() as was_alive:
        time.sleep(seconds)
    return was_alive
