"""On a fake clock, a campaign on 64 slots, with one node of eight five times as slow and pilots that die."""

import random

import pytest

from dirac_wms.services.jobdb.ledger import Source
from dirac_wms.services.pilots.service import lose_jobs_of, mark_ended
from tests.support.services import TRUE, World

NODES, SLOTS, SLOWER = 8, 8, 5
STEP = 0.5


class Farm:
    """The payloads keep their own checkpoints, so it shows the server's choices and nothing else."""

    def __init__(self, world, seed, subjobs, seconds, checkpoint_seconds, life_seconds):
        self.world, self.chance = world, random.Random(seed)
        self.subjobs, self.seconds = subjobs, seconds
        self.checkpoint_seconds, self.life_seconds = checkpoint_seconds, life_seconds
        self.pilots = [self.pilot(node) for node in range(NODES)]
        self.done, self.saved, self.began = {}, {}, {}

    def pilot(self, node):
        return self.world.pilot(SLOTS, node={"host": f"wn{node}"})

    def run(self, jdl):
        """Its time, as a multiple of the ideal."""
        world = self.world
        parent, began = world.submit(f"{TRUE} Parameters = {self.subjobs}; {jdl}"), world.now
        duties = [world.wms.optimizer, world.wms.speculator]
        for pilot in self.pilots:
            self.call(pilot)
        while world.state(parent) != "Outputready":
            world.now += STEP
            if self.chance.random() < STEP * NODES / self.life_seconds:
                self.kill(self.chance.randrange(NODES))
            ended = [
                self.work(pilot, STEP / (SLOWER if node == 0 else 1))
                for node, pilot in enumerate(self.pilots)
            ]
            for duty in duties:
                duty.run_once()
            held = {pilot.call(): pilot for pilot in self.pilots if len(pilot.held) < SLOTS}
            woken = [held[call] for call in self.would_get_jobs(held)]
            told = {pilot_id for news in world.news for pilot_id in news.pilots}
            world.news.clear()
            for pilot, has_news in zip(self.pilots, ended, strict=True):
                if has_news or pilot in woken or pilot.id in told:
                    self.call(pilot)
        capacity = SLOTS * (NODES - 1 + 1 / SLOWER)
        return (world.now - began) / (self.subjobs * self.seconds / capacity)

    def would_get_jobs(self, held):
        for call, pilot in held.items():
            call.resource = pilot.resource
        return self.world.wms.match_maker.would_get_jobs(list(held))

    def call(self, pilot):
        call = pilot.call()
        (reply,) = self.world.wms.match_maker.sync([call])
        pilot.hear(call, reply)
        pilot.resource = call.resource
        for key in reply["stop"]:
            self.end(pilot, key, "stopped")
        for job in reply["jobs"]:
            key = job["job"], job["attempt"]
            self.done[key], self.began[key] = self.saved.get(job["job"], 0), self.world.now
            pilot.report(job["job"], "started")
        if pilot.reports:
            self.call(pilot)

    def work(self, pilot, seconds):
        for key in pilot.held:
            self.done[key] += seconds
            whole = self.done[key] // self.checkpoint_seconds * self.checkpoint_seconds
            self.saved[key[0]] = max(self.saved.get(key[0], 0), whole)
            if self.done[key] >= self.seconds - 1e-6:
                self.end(pilot, key, "succeeded")
        return bool(pilot.reports)

    def end(self, pilot, key, outcome):
        pilot.end(key[0], outcome, send=False, wall_seconds=self.world.now - self.began[key])

    def kill(self, node):
        def bury(ledger):
            lose_jobs_of(ledger, {dead: "The pilot was killed"}, Source.AGENT, self.world.settings)
            mark_ended(ledger, dead, "killed")

        dead = self.pilots[node].id
        self.world.wms.db.change(bury)
        self.pilots[node] = self.pilot(node)
        self.call(self.pilots[node])


@pytest.mark.parametrize(("jdl", "least", "most"), [("Speculate = true;", 1, 1.15), ("", 1.3, 5)])
def test_second_attempts_bring_a_campaign_near_its_ideal_time(tmp_path, jdl, least, most):
    world = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path)
    farm = Farm(world, seed=0, subjobs=288, seconds=15, checkpoint_seconds=1.5, life_seconds=120)
    assert least < farm.run(jdl) < most
    world.check_books()
    world.database.close()
