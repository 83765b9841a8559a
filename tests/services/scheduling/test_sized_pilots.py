"""A batch CE's pilots ask for what the waiting jobs need."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dirac_wms.core.pilot_sizes import RESOURCE_NAMES, Size, Sizing, sizes_for
from dirac_wms.services.control.service import Kill
from dirac_wms.services.matching.resources import RefusedSize
from dirac_wms.services.pilots.service import PilotUpdate
from tests.services.why.test_why import cause, lite  # noqa: F401
from tests.support.grid import Grid
from tests.support.services import ANA, BOB, OPERATOR, TRUE, ScriptedPilot, World, open_ce, sized
from tests.support.sharing import HOUR

NODE = {"cores": 16, "memory_mb": 16000, "gpus": 2}
CE = open_ce("ce", **sized(**NODE))


@pytest.fixture
def site(lite):  # noqa: F811
    lite.wms.pilots.register_ces(OPERATOR, "A", [CE])
    return lite


def demand(world, shape=CE):
    world.wms.pilots.register_ces(OPERATOR, "A", [shape])
    return {each["size"]: each["pilots"] for each in world.wms.pilots.demand("A", [shape])["ce"]}


def queued(world, size, shape=CE, **granted):
    pilot = ScriptedPilot(world, "A", shape, size, **granted)
    world.wms.pilots.update(OPERATOR, [PilotUpdate(pilot.id, "7")])
    return pilot


def refusing(*sizes, node=NODE):
    return open_ce("ce", **sized(**node), refused_sizes=[RefusedSize(size, "QOSMaxMemory") for size in sizes])


@pytest.mark.parametrize(
    ("node", "set_by_site", "wish", "size"),
    [
        (NODE, {}, "", Size()),
        (NODE, {}, "Memory = 100;", Size(1, 1000)),
        (NODE, {}, "Memory = 5000;", Size(1, 6144)),
        (NODE, {}, "Memory = 15000;", Size(1, 16000)),
        (NODE, {}, "NumberOfProcessors = 5;", Size(6)),
        (NODE, {}, "GPUs = 1; Disk = 5000;", Size(gpus=1)),
        (NODE | {"disk_mb": 90000}, {}, "Disk = 5000;", Size(disk_mb=6144)),
        (NODE, {"cores": 4}, "Memory = 3000;", Size(4, 12288)),
        (NODE, {"memory_mb": 4000}, "NumberOfProcessors = 2; Memory = 10;", Size(2, 4000)),
        (NODE, {"gpus": 2}, "GPUs = 1;", Size(2, gpus=2)),
        ({}, {}, "Memory = 20000;", Size(1, 24576)),
        ({}, {"cores": 8}, "Memory = 20000;", Size(8, 24576)),
    ],
)
def test_a_pilot_is_wanted_in_a_rounded_size_and_takes_the_job(lite, node, set_by_site, wish, size):  # noqa: F811
    shape = open_ce("ce", **sized(set_by_site, **node))
    job = lite.submit(TRUE + wish)
    assert demand(lite, shape) == {size: 1}
    pilot = queued(lite, size, shape)
    assert demand(lite, shape) == {}
    assert pilot.take() == [job]


SIZES = st.builds(Size, st.integers(1, 40), *[st.integers(0, 70000)] * 2, st.integers(0, 5))


@given(SIZES, SIZES, st.sets(st.sampled_from(RESOURCE_NAMES)))
def test_every_size_keeps_the_sites_settings_fits_the_node_and_holds_a_job_that_does(job, node, follows):
    sizing = Sizing(
        Size().replacing({name: getattr(node, name) for name in RESOURCE_NAMES if name not in follows}),
        tuple((name, getattr(node, name)) for name in sorted(follows)),
    )
    choices = sizes_for(sizing, job)
    for size in (choices.usual, choices.if_refused[0], choices.if_granted_less):
        for name in RESOURCE_NAMES:
            asked, most, needed = (getattr(each, name) for each in (size, node, job))
            if name in follows:
                assert min(needed, most or needed) <= asked <= (most or asked)
            else:
                assert asked == most


@pytest.mark.parametrize(
    ("wish", "words", "changes"),
    [
        ("Memory = 20000;", "needs 20000 MB of memory, and there are 16000", {"Memory": "16000"}),
        ("NumberOfProcessors = 17;", "needs 17 cores, and there are 16", {"NumberOfProcessors": "16"}),
        ("GPUs = 3;", "needs 3 GPUs, and there are 2", {"GPUs": "2"}),
    ],
)
def test_a_job_that_no_node_holds_is_told_so_and_calls_for_no_pilot(site, wish, words, changes):
    accepted = site.wms.receiver.submit(ANA, TRUE + wish)
    site.settle()
    found = cause(site, accepted["job"]["JobID"])
    assert words in accepted["warnings"][0] and words in found["Reason"]
    assert (found["Changes"], demand(site)) == (changes, {})


def test_requirements_see_the_pilot_that_would_be_sent_and_not_the_largest_node(site):
    narrow = site.submit(TRUE + "Requirements = other.Cpus >= 4;")
    site.submit(TRUE + "Requirements = other.Cpus >= 4; NumberOfProcessors = 4;")
    assert (cause(site, narrow)["Kind"], demand(site)) == ("requirements", {Size(4): 1})


@pytest.mark.parametrize(
    ("wish", "memory_mb"),
    [
        ("MinRAM = 8000;", 8192),
        ("Requirements = other.GlueHostMainMemoryRAMSize>8192;", 12288),
        ("Wanted = 12000; Requirements = other.memory >= Wanted && other.Cpus > 0; Memory = 100;", 12288),
    ],
)
def test_memory_that_a_job_requires_of_its_resource_sizes_the_pilot(site, wish, memory_mb):
    job = site.submit(TRUE + wish)
    assert demand(site) == {Size(1, memory_mb): 1}
    assert queued(site, Size(1, memory_mb)).take() == [job]


def test_small_jobs_dont_keep_a_pilot_that_has_much_memory(site):
    small = [site.submit(), site.submit(TRUE + "Memory = 500;")]
    assert queued(site, Size(1, 12288)).take() == []
    heavy = site.submit(TRUE + "Memory = 3000;")
    assert queued(site, Size(1, 12288)).take() == [heavy]
    assert queued(site, Size(4, 12288)).take() == small


def test_queued_pilots_count_and_are_cancelled_by_size(world):
    small, large = Size(), Size(1, 8192)
    queued(world, small), queued(world, small), queued(world, large)
    heavy = world.submit(TRUE + "Memory = 8000; Parameters = 3;")
    assert demand(world) == {small: -2, large: 2}
    world.submit(TRUE + "Parameters = 3;")
    assert demand(world) == {small: 1, large: 2}
    world.command(Kill, heavy)
    assert demand(world) == {small: 1, large: -1}


def test_pilots_from_before_a_ce_was_sized_still_count_and_are_cancelled(site):
    queued(site, None, open_ce("ce"))
    assert demand(site) == {None: -1}
    site.submit()
    assert demand(site) == {}


def test_a_running_pilot_takes_any_job_that_fits_but_keeps_its_gpu_for_those_that_need_one(site):
    jobs = [site.submit(), site.submit(TRUE + "Memory = 3000;")]
    assert queued(site, Size(2, 4096, gpus=1)).take() == []
    assert queued(site, Size(2, 4096)).take() == jobs


def test_a_refused_size_gives_way_to_a_closer_one_and_then_to_its_reason(site):
    usual, close = Size(1, 12288), Size(1, 9000)
    heavy = site.submit(TRUE + "Memory = 9000;")
    light = site.submit()
    queued(site, usual), queued(site, usual)
    assert demand(site, refusing(usual)) == {usual: -1, close: 1, Size(): 1}
    assert demand(site, refusing(usual, close)) == {usual: -1, Size(): 1}
    found = cause(site, heavy)
    assert found["Kind"] == "batch"
    assert "a pilot of 1 core, 12288 MB of memory (QOSMaxMemory)" in found["Reason"]
    assert cause(site, light)["Kind"] in ("next", "own_jobs")
    assert "QOSMaxMemory" in site.wms.sites.records()[0]["CEs"][0]["Reason"]
    site.command(Kill, heavy)
    assert demand(site, refusing(usual, close)) == {usual: -2, Size(): 1}


def test_a_pilot_of_the_closer_size_keeps_its_place_when_the_refusal_lapses(site):
    site.submit(TRUE + "Memory = 9000;")
    queued(site, Size(1, 9000), refusing(Size(1, 12288)))
    assert demand(site) == {}


def test_a_system_that_refuses_all_requests_for_memory_is_asked_for_none(site):
    shape = refusing(Size(1, 2048), Size(1, 500), node={})
    small, large = site.submit(TRUE + "Memory = 500;"), site.submit(TRUE + "Memory = 2000;")
    assert demand(site, shape) == {Size(): 1, Size(1, 2000): 1}
    shape = refusing(Size(1, 2048), Size(1, 500), Size(1, 2000), node={})
    assert queued(site, Size(), shape, memory_mb=1000).take() == [small]
    assert (demand(site, shape), cause(site, large)["Kind"]) == ({}, "batch")


@pytest.mark.parametrize("is_capped", [False, True])
def test_a_job_does_not_call_for_ever_for_pilots_that_are_granted_too_little(site, is_capped):
    job, asked = site.submit(TRUE + "Memory = 2000;"), []
    site.submit(TRUE + "Parameters = 2;", BOB)
    assert queued(site, Size(2), memory_mb=100).take()
    while wanted := demand(site):
        (size,) = wanted
        asked.append(size.memory_mb)
        assert len(asked) < 5
        pilot = queued(site, size, memory_mb=1500 if is_capped else size.memory_mb - 100)
        if not pilot.take():
            pilot.sync(leaving="idle")
    assert asked == [2048, 3072]
    assert cause(site, job)["Kind"] == ("memory" if is_capped else "leased")


@pytest.mark.parametrize("less", [{"cores": 2}, {"memory_mb": 2000}, {"gpus": 0}])
def test_pilots_of_a_set_size_are_believed_too_until_the_agent_starts_again(site, less):
    given = {"cores": 4, "memory_mb": 8000, "gpus": 1}
    site.submit(TRUE + "NumberOfProcessors = 4; Memory = 8000; GPUs = 1;")
    shapes = [open_ce("ce", **given, agent_started_at=time) for time in (1, 2)]
    assert queued(site, None, shapes[0], **less).take() == []
    assert [site.wms.pilots.demand("A", [shape])["ce"] for shape in shapes] == [0, 1]


def test_small_pilots_say_nothing_of_what_a_large_one_will_have(site):
    assert queued(site, Size(), memory_mb=1000).take() == []
    site.submit(TRUE + "Memory = 12000;")
    site.submit(TRUE + "GPUs = 1; Requirements = other.HasCuda;")
    assert demand(site) == {Size(1, 12288): 1, Size(gpus=1): 1}


def test_a_memory_limit_grows_beyond_the_pilot_that_it_stopped_the_job_in(site):
    job, pilot = site.submit(TRUE + "Memory = 2000;"), queued(site, Size(1, 2048))
    pilot.take()
    pilot.end(job, "failed", limit="memory", memory_mb=2010.0)
    assert demand(site) == {Size(1, 4096): 1}


@pytest.mark.parametrize("limit", [{}, {"group": "users", "max_cores": 8}], ids=["no limit", "a limit"])
def test_jobs_of_every_size_start_among_a_stream_of_small_ones(tmp_path, limit):
    world = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, lease_seconds=1000 * HOUR)
    grid = Grid([world])
    ce = grid.ce("A", most=4, seconds=HOUR, **sized(**NODE))
    if limit:
        world.wms.shares.set_limit(**limit)
    grid.submit(TRUE + "Parameters = 99; WallTime = 1500;", ANA, 1000)
    grid.run(HOUR / 2)
    wishes = ("NumberOfProcessors = 7;", "Memory = 9000;", "GPUs = 1;", "Memory = 17000;")
    *possible, impossible = [grid.submit(TRUE + wish, BOB, 1500) for wish in wishes]
    grid.run(4 * HOUR, until=lambda: grid.starts.keys() >= set(possible))
    world.database.close()
    assert grid.starts.keys() >= set(possible) and impossible not in grid.starts
    # A pilot that comes for a limit's room may find it taken.
    assert ce.left_unused <= (len(possible) if limit else 0)


def test_a_size_that_has_filled_its_queue_keeps_its_pilots_and_goes_on_to_the_next_ce(world):
    small, large = Size(), Size(1, 8192)
    queued(world, large)
    world.submit(TRUE + "Memory = 8000; Parameters = 3;")
    world.submit(TRUE)
    shapes = [open_ce("ce", **sized(**NODE), full_sizes=[large]), open_ce("next", **sized(**NODE))]
    world.wms.pilots.register_ces(OPERATOR, "A", shapes)
    assert world.wms.pilots.demand("A", shapes) == {
        "ce": [{"size": small, "pilots": 1}],
        "next": [{"size": large, "pilots": 2}],
    }


def rationed(core_minutes):
    given = sized(**NODE)
    given["sizing"] = msgspec.structs.replace(given["sizing"], resource_minutes=(("cores", core_minutes),))
    return open_ce("ce", **given, seconds=86000)


def test_a_pilot_that_is_allowed_less_time_for_its_size_is_sent_only_for_jobs_that_fit(site):
    shape = rationed(3000)
    jobs = [site.submit(TRUE + f"NumberOfProcessors = 5; WallTime = {n};") for n in (29000, 35000, 36000)]
    assert demand(site, shape) == {Size(6): 1, Size(5): 1}
    assert "needs 36000 s, and 29850 are left" in cause(site, jobs[2])["Reason"]


def test_its_short_life_says_nothing_of_a_small_pilots(site):
    shape = rationed(3000)
    pilot = queued(site, Size(16), shape)
    pilot.node["attributes"]["GLIDEIN_Max_Walltime"] = 11000
    pilot.sync(free=False)
    site.submit(TRUE + "WallTime = 80000;")
    assert demand(site, shape) == {Size(): 1}


def test_submit_warns_of_a_refused_size_in_the_words_of_why(site):
    demand(site, refusing(Size(4)))
    accepted = site.wms.receiver.submit(ANA, TRUE + "NumberOfProcessors = 4;")
    site.settle()
    words = "The nearest is A/ce: its batch system won't start a pilot of 4 cores (QOSMaxMemory)"
    assert words in accepted["warnings"][0] and words in cause(site, accepted["job"]["JobID"])["Reason"]
    assert site.wms.receiver.submit(ANA, TRUE)["warnings"] == []


def test_a_size_whose_pilots_die_is_no_failure_to_the_jobs_of_another(site):
    job = site.submit()
    site.wms.pilots.update(OPERATOR, [PilotUpdate(queued(site, Size(4)).id, "7", ended="Killed")])
    demand(site, refusing(Size(4)))
    assert cause(site, job)["Kind"] == "next"
