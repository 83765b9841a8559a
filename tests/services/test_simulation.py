"""Feeds the real services random events, with messages lost, repeated and late, and checks the promises."""

import contextlib
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from dirac_wms.core.errors import StaleAttempt
from dirac_wms.core.merging import MergeTree
from dirac_wms.core.states import FINAL
from dirac_wms.db import tables
from dirac_wms.services.control import Hold, Kill, Modify, Release, Reschedule
from tests.support.services import ANA, LEASE, TRUE, World, inline

JDLS = [
    TRUE,
    TRUE + "RetryCount = 1; ShallowRetryCount = 1;",
    TRUE + "Parameters = 3; MaxRunning = 2;",
    TRUE + "Splittable = true; NbEvents = 3; EventsPerJob = 1; MergeFanIn = 2; MinSuccessFraction = 0.5;",
    TRUE + "DependsOn = {1}; Parameters = 2;",
    TRUE + 'Type = "DAG"; Nodes = [a = [description = []]; b = [description = []]]; Dependencies = {{a, b}};',
]
picks = st.integers(0, 1000)


class Simulation(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.world = World(f"sqlite:///{self.folder.name}/db", Path(self.folder.name))
        self.pilots = [self.world.pilot(2) for _ in range(2)]
        self.acknowledged, self.sent, self.merged = {}, [], {}

    @initialize(request=st.sampled_from([2, 3, 5]))
    def begin(self, request):
        self.submit(request)
        self.sync(0, lose_reply=False)

    @rule(request=st.integers(0, 5))
    def submit(self, request):
        job = self.world.submit(JDLS[request % len(JDLS)], request_id=str(request))
        assert self.acknowledged.setdefault(request, job) == job

    @rule(pick=picks, lose_reply=st.booleans())
    def sync(self, pick, lose_reply):
        pilot = self.pilots[pick % 2]
        self.sent.append(pilot.call())
        pilot.sync(lose_reply=lose_reply)

    @rule(pick=picks)
    def deliver_late(self, pick):
        self.world.wms.match_maker.sync([self.sent[pick % len(self.sent)], self.sent[-1]])

    @rule(pick=picks, what=st.sampled_from(["started", "succeeded", "failed", "lost", "evicted", "returned"]))
    def report(self, pick, what):
        if held := [(pilot, job) for pilot in self.pilots for job, _ in pilot.held]:
            pilot, job = held[pick % len(held)]
            if what == "started":
                pilot.report(job, what)
            else:
                mark = str(pilot.attempt(job)["attempt"]).encode()
                self.note_inputs(pilot, job)
                pilot.end(job, what, send=False, files={"output": inline(mark)})
            self.sync(self.pilots.index(pilot), lose_reply=pick % 3 == 0)

    def note_inputs(self, pilot, job):
        """What a merge attempt read, as the attempt that each input's output names."""
        if "merge" in pilot.attempt(job):
            with contextlib.suppress(StaleAttempt):
                read = [
                    (item["source"], item["data"]) for item in pilot.inputs(job) if item["role"] == "data"
                ]
                self.merged.setdefault((job, pilot.attempt(job)["attempt"]), read)

    @invariant()
    def a_merge_that_stands_holds_each_standing_input_once(self):
        jobs = {job.id: job for job in self.world.rows(tables.jobs)}
        for merge in (job for job in jobs.values() if job.kind == "merge" and job.state == "Outputready"):
            inputs = [jobs[merge.parent_id + 1 + n] for n in MergeTree(3, 2).inputs(merge.position)]
            assert all(job.state in FINAL for job in inputs)
            assert self.merged[merge.id, merge.attempts] == [
                (f"job:{job.id}", inline(str(job.attempts).encode())["data"])
                for job in inputs
                if job.state == "Outputready"
            ]

    @rule(pick=picks)
    def succeed(self, pick):
        """Gets campaigns as far as their merges."""
        for _ in range(3):
            self.world.settle()
            self.sync(pick, lose_reply=False)
            self.report(pick, "succeeded")

    @rule(pick=picks, kind=st.sampled_from([Kill, Hold, Release, Reschedule, Modify]))
    def command(self, pick, kind):
        jobs = self.world.rows(tables.jobs)
        options = {"changes": {"Priority": str(pick % 3)}} if kind is Modify else {}
        self.world.command(kind, jobs[pick % len(jobs)].id, **options)

    @rule(seconds=st.sampled_from([1, LEASE + 1]))
    def pass_time(self, seconds):
        self.world.pass_time(seconds)

    @rule()
    def restart(self):
        self.world.restart()

    @invariant()
    def books_balance(self):
        self.world.check_books()
        successes = Counter(a.job_id for a in self.world.rows(tables.attempts) if a.outcome == "succeeded")
        for job in self.world.rows(tables.jobs):
            if job.kind != "parent":
                assert successes[job.id] == (job.state == "Outputready")
                assert self.world.files(job.id).get("output") in (None, str(job.attempts).encode())

    def teardown(self):
        """With the faults over, every job ends."""
        world = self.world
        world.pass_time(LEASE + 1)
        if self.acknowledged:
            world.command(Release, "1-1000", caller=ANA)
        world.settle()
        world.pilot(4).run_all()
        world.check_books()
        assert all(job.state in FINAL for job in world.rows(tables.jobs))
        world.database.close()
        self.folder.cleanup()


TestSimulation = Simulation.TestCase
TestSimulation.settings = settings(max_examples=40, stateful_step_count=40)
