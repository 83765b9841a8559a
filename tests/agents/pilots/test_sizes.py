"""A batch CE's pilots of several sizes, with a scripted batch system."""

import contextlib
import json

import msgspec
import pytest

from dirac_wms.agents.batch.base import State, Status
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.batch.stuck import STUCK_SECONDS
from dirac_wms.agents.state import AgentState
from dirac_wms.core.pilot_sizes import Size
from dirac_wms.services.matching.resources import CeShape
from tests.agents.pilots.test_batch_ce import Rig, block

NODE = {"cores": 16, "memory_mb": 16000, "disk_mb": 0, "gpus": 2}
SMALL, LARGE = Size(), Size(8, 12288, gpus=1)


@pytest.fixture
def rig_with(tmp_path):
    def make(node=NODE, **settings):
        rig = Rig(ledger, **settings)
        rig.system.largest_node = lambda: node
        rig.cycle()
        return rig

    with contextlib.closing(AgentState(tmp_path)) as ledger:
        yield make


def advertised(rig):
    return msgspec.convert(rig.fleet.advertisement(), CeShape)


def refused(rig):
    return {each.size: each.reason for each in advertised(rig).refused_sizes}


def block_large(rig):
    def status(jobs):
        return [
            Status(each.state, each.batch_id, reason="BadConstraints", stuck=True)
            if rig.system.jobs[job.name].cores > 1
            else each
            for job, each in zip(jobs, usual(jobs), strict=True)
        ]

    usual, rig.system.status = rig.system.status, status


@pytest.mark.parametrize(
    ("node", "settings", "most", "follows"),
    [
        (NODE, {}, Size(16, 16000, 0, 2), {"cores": 16, "memory_mb": 16000, "gpus": 2}),
        (NODE, {"slots": 4, "gpus": 0}, Size(4, 16000), {"memory_mb": 16000}),
        (None, {}, Size(), {"memory_mb": 0}),
        (None, {"memory_mb": 900}, Size(1, 900), {}),
    ],
)
def test_what_the_site_has_not_set_follows_the_jobs_up_to_the_largest_node(
    rig_with, node, settings, most, follows
):
    shape = advertised(rig_with(node, **settings))
    assert (shape.asked, dict(shape.sizing.follows)) == (most, follows)


def test_the_largest_node_is_read_again_and_kept_while_it_cannot_be(rig_with):
    def fail():
        raise BatchError("down")

    rig, seen = rig_with(), []
    for rig.system.largest_node in (fail, lambda: NODE | {"cores": 64}):
        rig.cycle(31)
        seen.append((advertised(rig).cores, advertised(rig).available))
    assert seen == [(16, True), (64, True)]


def test_a_pilot_asks_for_its_size_but_never_for_other_than_the_site_has_set(rig_with):
    rig = rig_with(gpus=0)
    job = rig.system.jobs[rig.submit(1, LARGE)[0]]
    told = json.loads(job.files[1].read_text())
    assert (
        (job.cores, job.memory_mb, job.gpus)
        == (told["cores"], told["memory_mb"], told["gpus"])
        == (8, 12288, 0)
    )
    assert rig.ledger.entries()[0].record.size == LARGE


def test_a_surplus_is_cancelled_by_size(rig_with):
    rig = rig_with()
    large, _ = rig.submit(2, LARGE), rig.submit(2, SMALL)
    for _ in range(2):
        rig.fleet.note_surplus({LARGE: 1})
        rig.cycle()
    assert list(rig.ended) == large[1:]


def test_a_refused_size_has_a_pause_of_its_own(rig_with):
    rig = rig_with(max_commands=1)
    for ceiling in (60, 120):
        rig.system.faults["submit"] = Rejected("QOSMaxMemoryPerJob")
        rig.system.asked.clear()
        pilots = rig.submit(3, LARGE)
        assert (rig.system.asked["submit"], refused(rig)) == (1, {LARGE: "QOSMaxMemoryPerJob"})
        assert all(rig.ended[each].unneeded for each in pilots)
        rig.system.faults.clear()
        rig.cycle(seconds=0.7 * ceiling)
        assert (rig.submit(1, LARGE), len(rig.submit(3, SMALL))) == ([], 3)
        rig.cycle(seconds=0.3 * ceiling + 1)
    assert (refused(rig), len(rig.submit(2, LARGE))) == ({}, 2)


def test_a_refusal_of_the_default_size_pauses_the_whole_ce(rig_with):
    rig = rig_with()
    rig.system.faults["submit"] = Rejected("no such account")
    rig.submit(1, SMALL)
    assert (refused(rig), rig.fleet.room(LARGE), rig.reason.endswith("no such account")) == ({}, 0, True)


@pytest.mark.parametrize("most", [50, 5], ids=["with room", "in the way"])
def test_stuck_pilots_of_one_size_hold_up_no_others(rig_with, most):
    rig = rig_with(max_queued_pilots=most)
    block_large(rig)
    pilots = rig.submit(5, LARGE)
    rig.cycle()
    assert "BadConstraints" in refused(rig)[LARGE]
    rig.cycle(2)
    assert (len(rig.submit(2, SMALL)), bool(rig.ended)) == (2, most == 5)
    rig.cycle(seconds=STUCK_SECONDS)
    assert rig.fleet.pause_seconds == 0
    rig.cycle(2)
    assert all("BadConstraints" in rig.ended[each].ended for each in pilots)


def test_after_a_failure_a_large_pilot_that_waits_does_not_keep_the_trial_to_itself(rig_with):
    rig = rig_with()
    rig.set(rig.submit(1, SMALL), State.ENDED)
    rig.cycle(2)
    assert (len(rig.submit(5, LARGE)), rig.fleet.room()) == (1, 0)
    rig.cycle(5)
    assert len(rig.submit(5, SMALL)) == 1


@pytest.mark.parametrize(
    "settings", [{"max_queued_pilots": 5}, {"total_cpus": 10}, {"total_cpus": 1}], ids=["cap", "ratio", "one"]
)
def test_large_pilots_that_fill_the_queue_and_wait_long_leave_a_place_for_other_sizes(rig_with, settings):
    rig = rig_with(**settings)
    rig.submit(9, LARGE)
    rig.cycle(19)
    assert (rig.fleet.room(SMALL), advertised(rig).available) == (0, False)
    rig.cycle(2)
    for _ in range(3):
        assert (advertised(rig).available, advertised(rig).full_sizes) == (True, [LARGE])
        assert rig.submit(9, LARGE) == []
        (small,) = rig.submit(9, SMALL)
        assert (rig.fleet.room(SMALL), rig.fleet.room(Size(2))) == (0, 0)
        rig.set([small], State.RUNNING)
        rig.cycle()
    assert not rig.ended


def test_it_says_when_only_max_pilots_keeps_a_pilot_back(rig_with):
    rig = rig_with(max_pilots=2)
    pilots = rig.submit(1, SMALL)
    assert advertised(rig).full_at == 0
    pilots += rig.submit(1, SMALL)
    rig.set(pilots, State.RUNNING)
    rig.called.update(pilots)
    rig.cycle()
    assert (advertised(rig).available, advertised(rig).full_at) == (False, 2)
    rig.system.faults["status"] = BatchError("down")
    rig.cycle()
    assert advertised(rig).full_at == 0


def test_that_place_is_not_given_in_a_queue_that_others_have_filled(rig_with):
    rig = rig_with(total_cpus=10)
    rig.submit(9, LARGE)
    rig.system.others_queued = 3
    rig.cycle(21)
    assert (rig.fleet.room(SMALL), advertised(rig).available) == (0, False)


def test_a_large_pilot_that_dies_pauses_only_its_size_which_then_goes_one_at_a_time(rig_with):
    rig = rig_with()
    pilots = rig.submit(3, LARGE)
    for ceiling in (60, 120):
        rig.set(pilots, State.ENDED)
        rig.cycle()
        assert (rig.fleet.pause_seconds, len(rig.submit(3, SMALL))) == (0, 3)
        assert refused(rig)[LARGE].endswith("no such module")
        rig.cycle(seconds=0.7 * ceiling)
        assert rig.submit(3, LARGE) == []
        rig.cycle(seconds=0.3 * ceiling + 1)
        pilots = rig.submit(3, LARGE)
        assert (len(pilots), rig.fleet.room(LARGE), advertised(rig).full_sizes) == (1, 0, [LARGE])
    rig.called.update(pilots)
    rig.cycle()
    assert len(rig.submit(3, LARGE)) == 3


def test_that_death_costs_the_other_pilots_of_its_size_no_place(rig_with):
    """The server has the queued pilots of a refused size cancelled."""
    rig = rig_with()
    rig.set(rig.submit(3, LARGE)[:1], State.ENDED)
    rig.cycle()
    assert (refused(rig), advertised(rig).full_sizes, advertised(rig).available) == ({}, [LARGE], True)


def test_a_large_pilot_asks_for_the_time_that_its_size_is_allowed(rig_with):
    rig = rig_with()
    rig.system.resource_minutes = lambda: (("cores", 4800), ("gpus", 3000))
    rig.cycle(21)
    small, large = (rig.system.jobs[rig.submit(1, size)[0]] for size in (SMALL, LARGE))
    assert (small.seconds, large.seconds) == (86400, 36000)
    life = json.loads(large.files[1].read_text())["lifetime_seconds"]
    assert 35000 < advertised(rig).seconds_of(LARGE) < life < 36000


def test_one_that_asked_for_more_is_replaced_at_once(rig_with):
    rig = rig_with(lifetime_seconds=86400)
    (pilot,) = rig.submit(1, LARGE)
    rig.system.resource_minutes = lambda: (("cores", 4800),)
    block(rig, "QOSMaxCPUMinutesPerJobLimit")
    rig.cycle()
    assert ("where 36000 s are allowed" in rig.ended[pilot].ended, refused(rig)) == (True, {})
    assert rig.system.jobs[rig.submit(1, LARGE)[0]].seconds == 36000
