"""What fair share costs the Match Maker, which is called in this process so that nothing else dilutes it."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from unittest import mock

from dirac_wms.services.jobdb import counts
from dirac_wms.services.scheduling.fair_share import FairShareOrder
from dirac_wms.services.scheduling.share_state import ShareState
from scripts.benchmarks.harness import TRUE, databases, seconds, show
from tests.support.services import World
from tests.support.sharing import member

PILOTS, ROUNDS = 64, 21
# Owners, and queues for each.
CROWDS = (8, 1), (100, 10)
NO_LOAD = {"running_cores": 0, "leased_cores": 0, "changes": 0}


@contextlib.contextmanager
def without_fair_share(spread: bool) -> Iterator[None]:
    """No use is kept. Jobs go by age alone or, with `spread`, to one owner after another."""
    turn, last = itertools.count(1), {}

    def claim(turns, account, seconds):
        key = last.get(account.who, 0), account.next_queue.oldest_job_id, account.name
        return *key, account, load(turns, account).changes

    def load(turns, account):
        return turns._loads.get(account) or turns._loads.setdefault(account, SimpleNamespace(**NO_LOAD))

    def charge(turns, queue, is_ahead):
        for account in turns._payers(queue) if spread else ():
            last[account.who] = next(turn)
            load(turns, account).changes += 1

    with (
        mock.patch.object(counts.Bookkeeper, "_charge", lambda *_: None),
        mock.patch.object(counts, "_count_at_sites", lambda *_: None),
        mock.patch.multiple(FairShareOrder, _claim=claim, _charge=charge, _load=load),
        mock.patch.object(counts, "_add_lengths", lambda *_: None),
        mock.patch.object(ShareState, "_review", lambda *_: None),
    ):
        yield


class Rig:
    """One-core pilots that all call at once: to report a start, and then an end with a wish for more."""

    def __init__(self, url: str | None, folder: Path, owners: int, queues: int) -> None:
        self.world = world = World(
            url or f"sqlite:///{folder}/jobs.db", folder, synchronous=True, lease_seconds=10**7
        )
        jobs = max(10 * PILOTS * ROUNDS // (owners * queues), 20)
        for number in range(owners):
            caller = member(f"owner{number}", f"group{number % 4}")
            world.wms.shares.set_weight(caller.group, "", 1 + number % 4)
            for queue in range(queues):
                world.submit(TRUE + f'Parameters = {jobs}; JobType = "T{queue}";', caller, settle=False)
        world.settle()
        self.pilots = [world.pilot(site=f"site{number % 8}") for number in range(PILOTS)]

    def cycle(self) -> float:
        """The seconds that the Match Maker takes to see a job through on every pilot."""
        spent = self._sync(free=True)
        for pilot in self.pilots:
            ((job, _),) = pilot.held
            pilot.report(job, "started")
        spent += self._sync(free=False)
        self.world.now += 60
        for pilot in self.pilots:
            pilot.end(next(iter(pilot.held))[0], send=False)
        return spent

    def _sync(self, free: bool) -> float:
        calls, replies = [pilot.call(free=free) for pilot in self.pilots], []
        spent = seconds(lambda: replies.extend(self.world.wms.match_maker.sync(calls)))
        for pilot, call, reply in zip(self.pilots, calls, replies, strict=True):
            pilot.hear(call, reply)
        return spent

    def rate(self) -> float:
        self.cycle()  # which ends the jobs that were matched in another way
        return PILOTS / self.cycle()


def measure(rig: Rig) -> tuple[float, float, float]:
    """The rate with fair share, and what it costs against owners in turn and against age alone.

    The costs come from neighbouring batches, which meet the same disturbances.
    """
    rounds = []
    for _ in range(ROUNDS):
        with without_fair_share(spread=True):
            in_turn = rig.rate()
        fair = rig.rate()
        with without_fair_share(spread=False):
            by_age = rig.rate()
        rounds.append((fair, 1 - fair / in_turn, 1 - fair / by_age))
    rate, against_turns, against_age = map(median, zip(*rounds, strict=True))
    return rate, against_turns, against_age


def run() -> None:
    for name, new_database in databases():
        for owners, queues in CROWDS:
            with tempfile.TemporaryDirectory(prefix="wms-benchmark-") as folder:
                rig = Rig(new_database(), Path(folder), owners, queues)
                fair, cost, against_age = measure(rig)
                rig.world.database.close()
            show(f"{name}, {owners} owners, {owners * queues} queues", f"{fair:.0f} matches/s")
            show("  cost against owners in turn, with no use kept", f"{cost:.1%}", "10%", cost < 0.1)
            show("  cost against oldest first, which keeps to one campaign", f"{against_age:.1%}")
