"""A seeded simulation of agents, batch queues and pilots, on the real Match Maker and demand."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

from dirac_wms.services.matching.resources import CeShape
from dirac_wms.services.pilots.service import PilotUpdate
from dirac_wms.wire.messages import LEVEL
from tests.support.services import OPERATOR, ScriptedPilot, open_ce

TICK = 300
MAX_IDLE = 1200


@dataclass(eq=False)
class Ce:
    """In direct mode, `most` is its jobs and otherwise its pilots."""

    world: object  # the server that its agent and its pilots call
    site: str
    shape: CeShape
    most: int = 8
    queue_seconds: float = 600
    pilots: list = field(default_factory=list)
    submitted: int = 0
    sent_at: dict = field(default_factory=dict)  # by size
    left_unused: int = 0  # pilots that started, and left without having run a job


class Pilot(ScriptedPilot):
    def __init__(self, ce, starts_at, size=None):
        super().__init__(ce.world, ce.site, ce.shape, size)
        self.starts_at = self.idle_since = starts_at
        self.leaves_at = starts_at + (ce.shape.seconds or math.inf)
        self.ends, self.ran = {}, 0


class Grid:
    """Pilots call in a random order, but those whose job has ended first, as theirs aren't held calls."""

    def __init__(self, worlds, seed=1):
        self.worlds, self.random = worlds, random.Random(seed)
        self.ces, self.lengths = [], {}
        self.starts = {}  # by job id
        self.loads = []  # the running jobs after each tick, by owner
        self.most_jobs = self.most_cores = 0  # after any call
        self._owners = {}

    @property
    def now(self):
        return self.worlds[0].now

    def ce(self, site, most=8, queue_seconds=600, server=0, **shape):
        shape = open_ce(**{"name": "ce", "memory_mb": 8000, "pilot_level": LEVEL, **shape})
        self.ces.append(made := Ce(self.worlds[server], site, shape, most, queue_seconds))
        made.world.wms.pilots.register_ces(OPERATOR, site, [shape])
        if shape.mode == "direct":
            made.pilots.append(Pilot(made, self.now))
        return made

    def submit(self, jdl, caller, seconds):
        job_id = self.worlds[0].submit(jdl, caller)
        self.lengths[job_id] = caller.owner, seconds
        return job_id

    def run(self, seconds, until=lambda: False):
        for _ in range(int(seconds // TICK)):
            for site in dict.fromkeys(ce.site for ce in self.ces):
                self._poll([ce for ce in self.ces if ce.site == site])
            started = [(ce, p) for ce in self.ces for p in ce.pilots if p.starts_at <= self.now]
            self.random.shuffle(started)
            started.sort(key=lambda pair: min(pair[1].ends.values(), default=math.inf) > self.now)
            for ce, pilot in started:
                self._call(ce, pilot)
            self.loads.append(Counter(self._owner(job["job"])[0] for job in self._running()))
            if until():
                return
            now = self.now + TICK
            for world in self.worlds:
                world.now = now

    def _owner(self, job_id):
        return self.lengths[max(first for first in self.lengths if first <= job_id)]

    def _running(self):
        return [job for ce in self.ces for pilot in ce.pilots for job in pilot.held.values()]

    def _poll(self, ces):
        service, site = ces[0].world.wms.pilots, ces[0].site
        wanted = service.demand(
            site, [ce.shape for ce in ces if len(ce.pilots) < ce.most or self._queued(ce)]
        )
        for ce in ces:
            counts = wanted.get(ce.shape.name, 0)
            sizes = counts if isinstance(counts, list) else [{"size": None, "pilots": counts}]
            # They take turns, as with a real agent.
            for each in sorted(sizes, key=lambda each: ce.sent_at.get(each["size"], 0)):
                self._follow(ce, each["size"], each["pilots"])

    def _follow(self, ce, size, count):
        service = ce.world.wms.pilots
        for _ in range(min(count, ce.most - len(ce.pilots))):
            ce.pilots.append(pilot := Pilot(ce, self.now + ce.queue_seconds, size))
            ce.submitted += 1
            ce.sent_at[size] = self.now
            service.update(OPERATOR, [PilotUpdate(pilot.id, str(pilot.id))])
        for pilot in [pilot for pilot in self._queued(ce)[::-1] if pilot.size == size][: max(-count, 0)]:
            ce.pilots.remove(pilot)
            service.update(OPERATOR, [PilotUpdate(pilot.id, ended="cancelled")])

    def _queued(self, ce):
        return [pilot for pilot in ce.pilots if pilot.starts_at > self.now]

    def _call(self, ce, pilot):
        is_direct, was_busy = ce.shape.mode == "direct", bool(pilot.held)
        for job_id in [job_id for job_id, end in pilot.ends.items() if end <= self.now]:
            del pilot.ends[job_id]
            pilot.end(job_id, send=False)
        offer = {"batch_slots": ce.most - len(pilot.ends)} if is_direct else {}
        if ce.shape.seconds:
            offer["seconds_left"] = max(pilot.leaves_at - self.now, 0)
        reply = pilot.sync(**offer)
        for job in reply["jobs"]:
            mean = self._owner(job["job"])[1]
            self.starts[job["job"]] = self.now
            pilot.ends[job["job"]] = self.now + mean * self.random.uniform(0.5, 1.5)
            pilot.report(job["job"], "started")
            pilot.ran += 1
        running = self._running()
        self.most_jobs = max(self.most_jobs, len(running))
        self.most_cores = max(self.most_cores, sum(job["cores"] for job in running))
        if was_busy or pilot.held or reply.get("stay"):
            pilot.idle_since = self.now
        is_over = self.now - pilot.idle_since >= MAX_IDLE or self.now >= pilot.leaves_at
        if is_over and not is_direct and not pilot.held:
            pilot.sync(leaving="idle")
            ce.pilots.remove(pilot)
            ce.left_unused += not pilot.ran
