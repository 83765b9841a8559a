"""Pilots on the fake clock that queue work, hand it back and gather reports by the real pilot's code."""

import heapq
import itertools
import random
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from dirac_wms.pilot import pilot
from dirac_wms.pilot.attempts import outbox, slots
from dirac_wms.pilot.attempts.slots import Slots
from tests.support.services import TRUE

CALL_SECONDS = 0.008
START_SECONDS = 0.001


class Pool:
    """`runs` has what each payload would say of itself: its owner, cores, start and end."""

    def __init__(self, world, sizes, servers=()):
        """The pilots, one for each number of cores in `sizes`, call the `servers` in turn."""
        self.world, self.runs, self.random = world, [], random.Random(1)
        self._events, self._order, self._campaigns = [], itertools.count(), {}
        makers = itertools.cycle([wms.match_maker for wms in servers or [world.wms]])
        self._pilots = [_Pilot(self, world.pilot(cores), next(makers)) for cores in sizes]

    def submit(self, caller, seconds, jobs, cores=1):
        """`seconds` is a job's length, or a function that draws one from a Random."""
        jdl = TRUE + f"Parameters = {jobs}; NumberOfProcessors = {cores};"
        self._campaigns[self.world.submit(jdl, caller)] = caller.owner, seconds

    def run(self, seconds):
        world, stop = self.world, self.world.now + seconds
        with ExitStack() as stack:
            for module in (outbox, pilot, slots):
                stack.enter_context(
                    mock.patch.object(module, "time", SimpleNamespace(monotonic=lambda: world.now))
                )
            for each in self._pilots:
                each.is_held = False
                self.at(world.now, each)
            while self._events and self._events[0][0] <= stop:
                world.now, _, each, action = heapq.heappop(self._events)
                action()
                each.advance()
        world.now = stop

    def percentages(self, seconds=60):
        """By owner, its part of the payloads' core-seconds in the last so many seconds."""
        now, used = self.world.now, dict.fromkeys((owner for owner, _ in self._campaigns.values()), 0.0)
        for owner, cores, start, end in self.runs:
            used[owner] += cores * max(min(end, now) - max(start, now - seconds), 0)
        self.busy_cores = sum(used.values()) / seconds
        return {owner: 100 * each / sum(used.values()) for owner, each in used.items()}

    def at(self, when, who, action=lambda: None):
        heapq.heappush(self._events, (when, next(self._order), who, action))

    def begin(self, job):
        """Returns the payload's length."""
        owner, seconds = self._campaigns[max(first for first in self._campaigns if first <= job["job"])]
        seconds = seconds(self.random) if callable(seconds) else seconds * self.random.uniform(0.98, 1.02)
        self.runs.append((owner, job["cores"], self.world.now, self.world.now + seconds))
        return seconds


class _Pilot:
    _leaving = ""
    _reports_are_due = pilot.Pilot._reports_are_due

    def __init__(self, pool, scripted, match_maker):
        self.pool, self._scripted, self._match_maker = pool, scripted, match_maker
        total = {name: getattr(scripted.shape, name) for name in ("cores", "memory_mb", "disk_mb", "gpus")}
        self._attempts = slots.HeldAttempts(Slots(total, []), lambda job: "")
        self._outbox, self._loop = outbox.Outbox(), self
        self._alarms, self._is_calling, self.is_held = set(), False, False

    def wake_at(self, when):
        if when not in self._alarms:
            self._alarms.add(when)
            self.pool.at(when, self, lambda: self._alarms.remove(when))

    def advance(self):
        if due := self._attempts.hand_back_overdue():
            self.wake_at(due)
        self._attempts.fill_slots()
        if not self._is_calling and (self._reports_are_due() if self._outbox else not self.is_held):
            self._call()

    def _call(self):
        self._is_calling, self._scripted.reports = True, self._outbox.batch()
        offer = self._attempts.offer()
        extra = {"holding": list(self._attempts.held), "unstarted": len(self._attempts.unstarted)}
        call = self._scripted.call(free=False, **extra)
        if offer:
            call.request["free"] = offer
        (reply,) = self._match_maker.sync([call])
        if any(report.get("outcome") == "returned" for report in self._scripted.reports):
            self.pool.world.settle()
        self.pool.at(self.pool.world.now + CALL_SECONDS, self, lambda: self._hear(reply))

    def _hear(self, reply):
        sent = self._scripted.reports
        self._is_calling, self.is_held = False, not (sent or reply["jobs"])
        self._outbox.acknowledge(sent)
        for report in sent:
            if report["event"] == "ended":
                self._attempts.forget((report["job"], report["attempt"]))
        for job in reply["jobs"]:
            self._attempts.add(_Attempt(job, self, self._attempts, self._outbox))


class _Attempt:
    def __init__(self, job, host, attempts, its_outbox):
        self.job, self.id, self.gpus = job, (job["job"], job["attempt"]), None
        self._host, self._pool, self._attempts, self._outbox = host, host.pool, attempts, its_outbox
        self.received_at = self._pool.world.now

    def stage(self, gpus):
        self.gpus = gpus
        self._after(START_SECONDS, lambda: self._attempts.staged(self))

    def start(self):
        seconds = self._pool.begin(self.job)
        self._report("started")
        self._after(seconds, lambda: self._end("succeeded", exit_code=0, wall_seconds=seconds))

    def evict(self, reason):
        self._end("returned", message=reason)

    def _after(self, seconds, action):
        self._pool.at(self._pool.world.now + seconds, self._host, action)

    def _end(self, outcome, **fields):
        self._report("ended", outcome=outcome, **fields)
        self._attempts.ended(self)

    def _report(self, event, **fields):
        self._outbox.add(
            {"job": self.id[0], "attempt": self.id[1], "key": self.job["key"], "event": event, **fields}
        )
