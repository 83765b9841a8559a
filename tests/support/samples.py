"""Runs splits by events on a World. A subjob prints what it was given, and a merge joins what it is given."""

import base64
import gzip
from typing import NamedTuple

from dirac_wms.core.errors import StaleAttempt
from tests.support.catalogue import store
from tests.support.services import ANA, inline

SPLIT = 'Executable = "/bin/sim"; Splittable = true;'
SPLIT += ' Arguments = "%(FirstEvent)s %(NbEvents)s %(Seed)s %(Index)s";'
_DUTIES = ("splitter", "sizer", "optimizer", "dependency checker", "redo", "mender")


class Share(NamedTuple):
    first: int
    events: int
    seed: int
    index: int


def shares(text):
    return [Share(*map(int, line.split())) for line in text.splitlines()]


def assert_partition(some, first, events):
    """In order, with each event once, and with no seed or index twice."""
    assert [each.first for each in some] == [first, *(each.first + each.events for each in some[:-1])]
    assert sum(each.events for each in some) == events and all(each.events > 0 for each in some)
    assert len({each.seed for each in some}) == len({each.index for each in some}) == len(some)
    assert all(0 < each.seed <= 900_000_000 for each in some)


class Simulator:
    """`seconds`, `memory_mb` and `output_bytes` take a subjob's events."""

    def __init__(self, world, cores=4, **shape):
        self.world, self.pilot = world, world.pilot(cores, **shape)
        self.seconds, self.memory_mb, self.output_bytes = lambda n: 2 + n / 100, lambda n: 100, lambda n: 0
        self.fails = lambda share: False
        self.given = {}  # by job, its last assignment

    def settle(self):
        """As `World.settle`, with only the duties that move these jobs on."""
        world = self.world
        duties = [duty for duty in world.wms.duties if duty.name in _DUTIES]
        while True:
            world.news.clear()
            if not any([duty.run_once() for duty in duties]) and not world.news:  # noqa: C419
                return

    def start(self):
        self.settle()
        jobs = self.pilot.sync()["jobs"]
        self.given |= {job["job"]: job for job in jobs}
        return jobs

    def run(self, until=lambda: False):
        while not until() and (jobs := self.start()):
            for job in jobs:
                self.finish(job)
            self.pilot.sync(free=False)
            self.settle()

    def finish(self, job):
        job_id = job["job"]
        if "merge" in job:
            try:
                items = [item for item in self.pilot.inputs(job_id) if item["role"] == "stdout"]
            except StaleAttempt:
                return self.pilot.end(job_id, "lost", send=False)
            text, events = b"".join(base64.b64decode(item["data"]) for item in items), 0
        else:
            self.pilot.inputs(job_id)
            text = f"{' '.join(job['arguments'][:4])}\n".encode()
            if self.fails(share := shares(text)[0]):
                return self.pilot.end(job_id, "failed", send=False, message="Exited with code 3")
            events = share.events
        names = [entry.rpartition("/")[2] for entry in job.get("output_data", ())]
        return self.pilot.end(
            job_id,
            send=False,
            wall_seconds=self.seconds(events),
            memory_mb=self.memory_mb(events),
            files={"stdout": inline(text), "output": inline(gzip.compress(bytes(self.output_bytes(events))))},
            stored=store(self.pilot, job_id, dict.fromkeys(names, text)) if names else [],
        )

    def merged(self, parent):
        assert self.world.state(parent) == "Outputready", self.world.status(parent)
        return shares(self.world.files(parent)["stdout"])

    def subjobs(self, parent):
        """Their assignments, in order."""
        own = (job for job in sorted(self.given) if self.world.status(job).get("ParentID") == parent)
        return [self.given[job] for job in own if "merge" not in self.given[job]]


def extend(world, job, events, caller=ANA, **options):
    return world.wms.extender.extend(caller, job, events, **options)["job"]["JobID"]
