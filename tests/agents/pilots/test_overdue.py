"""Pilots that wait where the batch system doesn't say whether they ever will start.

A scripted batch system stands behind the agent's real CE, which talks to the real services.
"""

import contextlib
import json

import msgspec
import pytest

from dirac_wms.agents.batch.base import State, new_name
from dirac_wms.agents.batch.stuck import OVERDUE_SECONDS, STUCK_SECONDS
from dirac_wms.agents.outbox import Outbox
from dirac_wms.agents.state import AgentState
from dirac_wms.core.pilot_sizes import Size
from dirac_wms.db import tables
from dirac_wms.services.control.commands import Kill
from dirac_wms.services.matching.resources import CeShape
from dirac_wms.services.pilots.service import PilotUpdate
from tests.agents.pilots.test_batch_ce import ENDPOINT, Rig
from tests.agents.pilots.test_sizes import NODE
from tests.services.why.test_why import cause, lite  # noqa: F401
from tests.support.services import OPERATOR, TRUE

WORDS = "PEND (Not enough job slots)"
WIDE = TRUE + "NumberOfProcessors = 4;"
HOUR = 3600


class Site:
    def __init__(self, world, ledger, **settings):
        self.world, self.rig = world, Rig(ledger, **settings)
        self.rig.system.largest_node, self.rig.system.reason = lambda: NODE, WORDS
        self.ids = {}
        self.run(0)

    def call(self, operation, params):
        if operation == "listPilots":
            return self.world.wms.pilots.records(OPERATOR, "A", None, params["ids"], 100)
        if operation == "updatePilots":
            updates = msgspec.convert(params["updates"], list[PilotUpdate])
            return self.world.wms.pilots.update(OPERATOR, updates)
        return True

    def run(self, seconds):
        """Then come as many of the agent's cycles as a surplus needs. Returns the pilots that it sent."""
        rig, pilots, before = self.rig, self.world.wms.pilots, len(self.ids)
        for step in (seconds, 30, 30, 30):
            rig.now += step
            self.world.now += step
            rig.fleet.work()
            self._tell()
            shape = msgspec.convert({**rig.fleet.advertisement(), "trusted_owners": ["*"]}, CeShape)
            pilots.register_ces(OPERATOR, "A", [shape])
            self.wanted = {each["size"]: each["pilots"] for each in pilots.demand("A", [shape])["slurm"]}
            rig.fleet.note_surplus({size: -count for size, count in self.wanted.items() if count < 0})
            for size, count in self.wanted.items():
                for _ in range(min(count, rig.fleet.room(size))):
                    made = pilots.create(OPERATOR, "A", "slurm", size=size)["id"]
                    pilot = rig.ledger.add(made, "slurm", "slurm", ENDPOINT, new_name(), size=size)
                    self.ids[made] = pilot.record.name
                    rig.fleet.submit(pilot, "A", ENDPOINT)
            rig.fleet.work()
            self._tell()
        return list(self.ids)[before:]

    def _tell(self):
        outbox = Outbox(ENDPOINT, self.rig.ledger)
        for news in self.rig.fleet.take_news():
            outbox.add(news)
        outbox.send(self)

    def start(self, pilot, job):
        """It runs that job, and leaves."""
        called = tables.pilots.update().where(tables.pilots.c.id == pilot).values(started_at=self.world.now)
        self.world.database.write(lambda tx: tx.execute(called))
        self.rig.set([self.ids[pilot]], State.ENDED)
        self.world.command(Kill, job)

    @property
    def queued(self):
        return [pilot for pilot, name in self.ids.items() if self.rig.system.states[name] is State.QUEUED]

    def explanations(self, job, pilot):
        """Of `why`, `sites` and `pilots`."""
        wms = self.world.wms
        (record,) = wms.pilots.records(OPERATOR, "A", None, [pilot], 1)
        return cause(self.world, job)["Reason"], wms.sites.records()[0]["CEs"][0]["Reason"], record["Reason"]


@pytest.fixture
def site_with(lite, tmp_path):  # noqa: F811
    with contextlib.closing(AgentState(tmp_path / "agent")) as ledger:
        yield lambda **settings: Site(lite, ledger, **settings)


@pytest.mark.parametrize(
    ("settings", "jdl", "size"),
    [({}, TRUE, "1 core"), ({"max_queued_pilots": 1}, WIDE, "4 cores"), ({"total_cpus": 1}, TRUE, "1 core")],
    ids=["with room", "cap", "ratio"],
)
def test_one_that_has_queued_very_long_is_explained_and_joined_by_a_fresh_one(site_with, settings, jdl, size):
    site = site_with(**settings)
    job = site.world.submit(jdl)
    (first,) = site.run(0)
    assert site.run(OVERDUE_SECONDS - 600) == []
    assert "has been queued" not in str(site.explanations(job, first))
    site.rig.restart()
    (fresh,) = site.run(600)
    for text in site.explanations(job, first):
        assert f"a pilot of {size} has been queued for 4 hours ({WORDS})" in text
    site.rig.restart()
    assert (site.run(HOUR), site.queued, site.wanted) == ([], [first, fresh], {})
    site.start(fresh, job)
    assert (site.run(0), site.run(0), site.queued) == ([], [], [])


def test_on_a_busy_cluster_none_loses_its_place_and_few_are_added(site_with):
    site = site_with()
    site.world.submit(TRUE + "Parameters = 2;")
    site.run(0)
    days = {day: len(site.run(24 * HOUR) + site.run(4 * HOUR) + site.run(0)) for day in range(12)}
    assert (site.queued, site.wanted) == (list(site.ids), {})
    assert (len(site.queued), days[10], days[11]) == (2 + 7, 0, 0)


@pytest.mark.parametrize("settings", [{"max_pilots": 1}, {"total_cpus": 10}])
def test_none_is_added_beyond_max_pilots_or_to_a_queue_that_others_have_filled(site_with, settings):
    site = site_with(**settings)
    job = site.world.submit()
    (first,) = site.run(0)
    site.rig.system.others_queued = 3
    assert (site.run(OVERDUE_SECONDS), site.queued, site.wanted) == ([], [first], {})
    assert all("queued for 4 hours" in text for text in site.explanations(job, first))


def test_one_that_small_pilots_overtake_is_doubted_sooner_and_keeps_its_place(site_with):
    site = site_with()
    job = site.world.submit(WIDE)
    (wide,) = site.run(0)
    sent = []
    for _ in range(4):
        small = site.world.submit()
        site.start(*site.run(0), small)
        site.run(0)
        site.rig.restart()
        sent.append(site.run(STUCK_SECONDS))
    assert (list(map(len, sent)), site.queued) == ([1, 0, 0, 0], [wide, *sent[0]])
    assert all("hours, while later ones have started" in text for text in site.explanations(job, wide))


def test_those_that_a_fresh_one_of_their_size_passes_are_replaced_with_no_pause(site_with):
    site = site_with(max_queued_pilots=3)
    jobs = [site.world.submit() for _ in range(3)]
    held = site.run(0)
    site.start(*site.run(OVERDUE_SECONDS), jobs[0])
    assert (site.run(0), site.queued) == ([], held)
    site.rig.restart()
    fresh = site.run(STUCK_SECONDS) + site.run(0)
    assert (len(fresh), site.queued) == (2, fresh)
    assert "a fresh one of its size had passed" in site.explanations(jobs[1], held[0])[2]


def test_when_fewer_are_needed_the_oldest_and_the_fresh_one_stay(site_with):
    site = site_with()
    jobs = [site.world.submit() for _ in range(3)]
    pilots = site.run(0) + site.run(OVERDUE_SECONDS)
    site.world.command(Kill, *jobs[1:])
    assert (site.run(0), site.queued) == ([], [pilots[0], pilots[3]])


@pytest.mark.parametrize("jdl", [TRUE, WIDE])
def test_one_that_is_on_trial_after_a_death_does_not_close_the_ce_for_good(site_with, jdl):
    site = site_with()
    site.world.submit(jdl + "Parameters = 5;")
    site.rig.set([site.ids[each] for each in site.run(0)], State.ENDED)
    assert len(site.run(0) + site.run(HOUR)) == 1
    assert len(site.run(OVERDUE_SECONDS)) == 1


def test_a_spare_is_not_cancelled_while_a_new_agent_waits_for_a_slow_system(site_with):
    site = site_with()
    site.world.submit()
    pilots, rig = site.run(0) + site.run(OVERDUE_SECONDS), site.rig

    def count_slowly():
        for _ in range(2):
            rig.fleet.note_surplus({Size(): 1})
            rig.now += 30
        del rig.system.count_queued
        return 2

    rig.restart()
    rig.system.count_queued = count_slowly
    assert (site.run(0), site.queued) == ([], pilots)


def test_a_record_with_no_age_is_counted_from_its_adoption(site_with):
    site = site_with()
    site.world.submit()
    site.run(0)
    (path,) = site.rig.ledger.folder.glob("pilots/*/record.json")
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k[-3:] != "_at"}))
    site.rig.restart()
    assert [len(site.run(OVERDUE_SECONDS)) for _ in range(2)] == [0, 1]
