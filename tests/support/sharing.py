"""A seeded simulation of pilots that work through jobs, on the real Match Maker."""

import heapq
import random
from collections import Counter

import pytest

from dirac_wms.core.identity import Caller, Role

HOUR = 3600
# For what only the planner decides, by statements that other tests run on both databases.
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def member(owner, group):
    return Caller(Role.USER, owner, group)


class Farm:
    """Every pilot calls when one of its jobs ends. Those that do so within a tick share a batch."""

    def __init__(self, world, pilots, lengths, tick=60, seed=1):
        """`lengths` has the mean seconds of a job, by its owner."""
        self.world, self.pilots, self.lengths, self.tick = world, pilots, lengths, tick
        self.random = random.Random(seed)
        self.owners = {}  # by the first job id of each submission
        self.runs = []  # (owner, job id, cores, start, end)
        self._ends = []

    def submit(self, jdl, caller):
        job_id = self.world.submit(jdl, caller)
        self.owners[job_id] = caller.owner
        return job_id

    def run(self, seconds):
        world, stop, calling = self.world, self.world.now + seconds, set(range(len(self.pilots)))
        while True:
            self._call([self.pilots[index] for index in sorted(calling)])
            if not self._ends or self._ends[0][0] > stop:
                world.now = stop
                return
            world.now, calling = self._ends[0][0], set()
            while self._ends and self._ends[0][0] <= world.now:
                _, job_id, index = heapq.heappop(self._ends)
                self.pilots[index].end(job_id, send=False)
                calling.add(index)

    def core_hours(self, since):
        used = Counter()
        for owner, _, cores, start, end in self.runs:
            used[owner] += cores * max(min(end, self.world.now) - max(start, since), 0) / HOUR
        return used

    def start_of(self, job_id):
        return next((start for _, each, _, start, _ in self.runs if each == job_id), None)

    def _call(self, pilots):
        started = []
        for pilot, jobs in self._sync(pilots, free=True):
            for job in jobs:
                self._start(pilot, job)
            started += [pilot] * bool(jobs)
        self._sync(started, free=False)

    def _sync(self, pilots, free):
        calls = [pilot.call(free=free) for pilot in pilots]
        replies = self.world.wms.match_maker.sync(calls) if calls else []
        for pilot, call, reply in zip(pilots, calls, replies, strict=True):
            pilot.hear(call, reply)
        return [(pilot, reply["jobs"]) for pilot, reply in zip(pilots, replies, strict=True)]

    def _start(self, pilot, job):
        owner, now = self.owners[max(first for first in self.owners if first <= job["job"])], self.world.now
        end = now + max(round(self.lengths[owner] * self.random.uniform(0.5, 1.5) / self.tick), 1) * self.tick
        pilot.report(job["job"], "started")
        self.runs.append((owner, job["job"], job["cores"], now, end))
        heapq.heappush(self._ends, (end, job["job"], self.pilots.index(pilot)))
