"""`why` names the true blocker, with no pilot alive, and agrees with the Match Maker."""

import itertools
import json
import shlex

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dirac_wms.core.errors import NotPermitted
from dirac_wms.core.pilot_sizes import Size
from dirac_wms.db import tables
from dirac_wms.services.control.service import Hold, Kill, Modify
from dirac_wms.services.matching.resources import RefusedSize
from dirac_wms.services.matching.sites import SiteState
from dirac_wms.services.pilots.service import PilotUpdate
from tests.support.services import ANA, BOB, OPERATOR, TRUE, ScriptedPilot, World, open_ce, sized
from tests.support.sharing import member, sqlite_only

SHAPE = {"name": "ce", "cores": 4, "memory_mb": 4000, "disk_mb": 1000, "seconds": 3600, "tags": ["cvmfs"]}


@pytest.fixture
def lite(tmp_path):
    made = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path)
    yield made
    made.database.close()


def register(world, site="A", **shape):
    world.wms.pilots.register_ces(OPERATOR, site, [open_ce(**SHAPE | shape)])


def causes(world, job, caller=ANA):
    return world.wms.why.job(caller, job)["Causes"]


def cause(world, job):
    (only,) = causes(world, job)
    return only


def follow(world, command):
    """Does what a `modify` command says."""
    _, verb, job, *changes = shlex.split(command)
    assert verb == "modify"
    world.command(Modify, int(job), changes=dict(change.split("=", 1) for change in changes))
    world.settle()


@pytest.mark.parametrize(
    ("wish", "kind", "words", "changes"),
    [
        ("Memory = 9000", "memory", "needs 9000 MB of memory, and there are 4000", {"Memory": "4000"}),
        ("NumberOfProcessors = 6", "cores", "needs 6 cores", {"NumberOfProcessors": "4"}),
        ("Disk = 2000; GPUs = 1", "disk", "needs 1 GPUs", {"Disk": "1000", "GPUs": "0"}),
        ("WallTime = 4000", "time", "needs 4000 s", {"WallTime": "3600"}),
        ('Tags = {"cvmfs", "fast"}', "tag", "the tag fast", {"Tags": '{"cvmfs"}'}),
        ('Tags = "fast"', "tag", "the tag fast", {"Tags": ""}),
        ('Site = "far"', "site", "only far", {"Site": '{"A", "far"}'}),
        ('BannedSites = {"A", "B"}', "banned_site", "BannedSites", {"BannedSites": '{"B"}'}),
        ('CEName = "A/other"', "ce", "A/other", {"CEName": ""}),
        (
            "Least = 7; Requirements = other.Cpus > 2 && other.Speed > Least",
            "requirements",
            "the site's Speed is 5, the job's Least is 7",
            {"Requirements": "other.Cpus > 2"},
        ),
    ],
)
def test_it_names_what_the_job_asks_too_much_of_and_a_change_that_works(lite, wish, kind, words, changes):
    register(lite, attributes={"Speed": 5})
    register(lite, "B", cores=1, memory_mb=100, disk_mb=10, seconds=60, tags=[], banned_users=["ana"])
    jdl = f"{TRUE} {wish};"
    (of_file,) = lite.wms.why.file(ANA, jdl)["Causes"]
    assert lite.rows(tables.jobs) == []
    accepted = lite.wms.receiver.submit(ANA, jdl)
    lite.settle()
    found = cause(lite, accepted["job"]["JobID"])
    assert (found["Kind"], found["Changes"]) == (of_file["Kind"], of_file["Changes"]) == (kind, changes)
    assert words in found["Reason"]
    assert len(accepted["warnings"]) == 1
    follow(lite, found["Command"])
    assert cause(lite, found["JobID"])["Kind"] == "next"
    assert lite.pilot(**SHAPE, attributes={"Speed": 5}).take() == [found["JobID"]]


def test_the_smallest_change_is_the_one_advised(lite):
    for site, memory_mb in (("A", 2000), ("B", 7000), ("C", 4000)):
        register(lite, site, memory_mb=memory_mb)
    found = cause(lite, lite.submit(TRUE + "Memory = 8000;"))
    assert found["Changes"] == {"Memory": "7000"}
    assert [site["Site"] for site in found["Sites"]] == ["B", "C", "A"]


@sqlite_only
def test_it_names_a_ban_a_closed_site_and_the_clause_of_start(world):
    register(world, "A", banned_users=["ana"])
    register(world, "B", start='TARGET.Project == "lhc" && TARGET.Owner != "x"')
    register(world, "C")
    world.wms.sites.set_state(OPERATOR, "C", SiteState.BANNED, "disks", False)
    found = {site: cause(world, world.submit(TRUE + f'Project = "x"; Site = "{site}";')) for site in "ABC"}
    assert [found[site]["Kind"] for site in "ABC"] == ["ban", "start", "closed"]
    assert 'the job\'s Project is "x"' in found["B"]["Reason"]
    assert "Owner" not in found["B"]["Reason"]
    assert [site["Site"] for site in found["C"]["Sites"]] == ["C", "A", "B"]


@sqlite_only
def test_it_names_a_limit_and_how_to_raise_it(world):
    register(world)
    job = world.submit(TRUE + "NumberOfProcessors = 2;")
    world.wms.shares.set_limit(owner="ana", site="A", max_cores=1)
    found = cause(world, job)
    assert (found["Kind"], found["Command"]) == (
        "limit",
        "dirac-wms limits set --owner ana --site A --cores 2",
    )
    assert "the limit for owner ana and site A is 1 cores" in found["Reason"]


def test_a_job_is_not_next_while_a_limits_cores_are_saved_up_for_a_wider_one(lite):
    pilot = lite.pilot(8)
    lite.wms.shares.set_limit(owner="ana", max_cores=4)
    assert [lite.submit()] == pilot.take()
    lite.submit(TRUE + "NumberOfProcessors = 5;")  # never within the limit, so not in line
    lite.submit(TRUE + "NumberOfProcessors = 4;")
    narrow = lite.submit()
    assert pilot.take() == []
    found = cause(lite, narrow)
    assert found["Kind"] == "limit"
    assert "1 are taken and 4 promised to jobs ahead of it" in found["Reason"]


@pytest.mark.parametrize(("unneeded", "kind"), [(True, "next"), (False, "pilots_failing")])
def test_a_pilot_that_was_not_needed_is_no_failure_whatever_its_reason_says(world, unneeded, kind):
    job, pilot = world.submit(), world.pilot()
    reason = "withdrawn" if unneeded else "libfoo is no longer needed, and was removed"
    world.wms.pilots.update(OPERATOR, [PilotUpdate(pilot.id, ended=reason, unneeded=unneeded)])
    assert cause(world, job)["Kind"] == kind


def test_it_names_data_that_is_missing_or_far_away(world):
    register(world)
    jdl = TRUE + 'InputData = {"/users/user/ana/a", "/users/user/ana/b"};'
    job = world.submit(jdl)
    assert cause(world, job)["WaitsForFiles"] == ["/users/user/ana/a", "/users/user/ana/b"]
    pattern = world.wms.why.file(ANA, TRUE + 'InputData = "/users/user/ana/*.root";')["Causes"][0]
    assert pattern["WaitsForFiles"] == ["/users/user/ana/*.root"]
    assert world.wms.why.file(ANA, jdl)["Causes"][0]["Kind"] == "missing_data"
    for name in "ab":
        world.put(f"/users/user/ana/{name}", element="disk-B")
    assert not world.wms.why.job(ANA, job)["Settled"]
    world.wms.checker.run_once()
    world.wms.optimizer.run_once()
    for found in (cause(world, job), *world.wms.why.file(ANA, jdl)["Causes"]):
        assert (found["Kind"], "disk-B" in found["Reason"]) == ("data", True)


def test_it_names_the_share_and_the_true_place_and_no_job_of_another(world):
    used, pilot = world.submit(TRUE + "NumberOfProcessors = 4;"), world.pilot(**SHAPE)
    pilot.take()
    pilot.end(used, wall_seconds=2000.0)
    pilot.sync(free=False, leaving="done")
    world.submit(TRUE + "Parameters = 30; GPUs = 1;", member("cy", "users"))
    world.submit(TRUE + "Parameters = 30;", BOB)
    world.submit(TRUE + "Parameters = 2; Priority = 2;")
    job = world.submit(TRUE + "Parameters = 9;") + 5
    found = cause(world, job)
    assert (found["Kind"], found["Line"]["OwnJobsAhead"]) == ("share", 6)
    assert "ana has had 100% of the recent use" in found["Reason"] and "is due 50%" in found["Reason"]
    assert "bob" not in json.dumps(found)
    assert found["Line"]["Place"] == world.pilot(100).take().index(job) + 1
    for ask in (
        lambda: causes(world, job, BOB),
        lambda: world.wms.why.file(BOB, TRUE + f"DependsOn = {job};"),
    ):
        with pytest.raises(NotPermitted):
            ask()


def test_a_higher_priority_is_advised_behind_ones_own_jobs(lite):
    register(lite)
    lite.submit(TRUE + "Parameters = 3; Priority = 4;")
    found = cause(lite, lite.submit())
    assert (found["Kind"], found["Line"]["Place"]) == ("own_jobs", 4)
    follow(lite, found["Command"])
    assert lite.pilot().take() == [found["JobID"]]


def test_it_follows_a_job_as_agents_and_pilots_come_and_go(world):
    def new_pilot():
        pilot_id = world.wms.pilots.create(OPERATOR, "A", "ce")["id"]
        world.wms.pilots.update(OPERATOR, [PilotUpdate(pilot_id, "7")])
        return pilot_id

    job = world.submit()
    assert cause(world, job)["Kind"] == "no_site"
    register(world)
    world.now += 301
    assert cause(world, job)["Kind"] == "no_agent"
    register(world, available=False, reason="full")
    assert cause(world, job)["Kind"] == "busy"
    pilot_id = new_pilot()
    assert cause(world, job)["Kind"] == "pilots_queued"
    world.wms.pilots.update(OPERATOR, [PilotUpdate(pilot_id, ended="python3: not found")])
    found = cause(world, job)
    assert (found["Kind"], found["Sites"][0]["FailedPilots"]) == ("pilots_failing", 1)
    assert "python3: not found" in found["Reason"]
    pilot = world.pilot()
    pilot.take()
    assert cause(world, job)["Kind"] == "leased"
    pilot.end(job)
    assert cause(world, job)["Kind"] == "ended"


def test_it_says_that_a_pilot_is_making_room_or_is_sent_to_look(lite):
    lite.submit(TRUE + "Parameters = 9;", BOB)
    pilot = lite.pilot(4)
    pilot.end(pilot.take()[0], send=False)
    wide = lite.submit(TRUE + "NumberOfProcessors = 4;")
    pilot.take()
    assert cause(lite, wide)["Kind"] == "making_room"
    shape = open_ce("new")
    lite.wms.pilots.register_ces(OPERATOR, "B", [shape])
    lite.command(Kill, 1, caller=BOB)
    accepted = lite.wms.receiver.submit(ANA, TRUE + "Requirements = other.HasCVMFS;")
    lite.settle()
    assert (accepted["warnings"], cause(lite, accepted["job"]["JobID"])["Kind"]) == ([], "scout")
    assert lite.wms.pilots.demand("B", [shape]) == {"new": 1}
    lite.wms.pilots.create(OPERATOR, "B", "new")
    assert lite.wms.pilots.demand("B", [shape]) == {"new": 0}


def test_a_hold_and_a_dependency_come_with_what_would_be_in_the_way_afterwards(world):
    register(world)
    held = world.submit(hold=True)
    assert (cause(world, held)["Kind"], cause(world, held)["Command"]) == (
        "hold",
        f"dirac-wms release {held}",
    )
    jdl = TRUE + f"DependsOn = {held}; Memory = 5000;"
    for found in (causes(world, world.submit(jdl)), world.wms.why.file(ANA, jdl)["Causes"]):
        assert [each["Kind"] for each in found] == ["dependency", "memory"]
        assert found[0]["WaitsForJobs"] == [held]


def test_a_parents_subjobs_are_grouped_by_cause(world):
    sizes = ", ".join(["100"] * 4 + ["200", "5000", "6000", "6000"])
    parent = world.submit(TRUE + f'Parameters = {{{sizes}}}; Memory = "%s"; Merge = true;')
    world.pilot(**SHAPE | {"cores": 1}).take()
    world.command(Hold, parent + 2)
    assert [(each["Kind"], each["Jobs"], each["JobID"] - parent) for each in causes(world, parent)] == [
        ("next", 3, 3),
        ("memory", 3, 6),
        ("hold", 1, 2),
        ("dependency", 1, 9),
        ("leased", 1, -parent),
    ]


def test_a_large_parent_is_sampled_and_its_counts_still_add_up(lite, monkeypatch):
    monkeypatch.setattr("dirac_wms.services.why.campaign._SAMPLE", 5)
    monkeypatch.setattr("dirac_wms.services.why.campaign._MOST_COUNTED", 10)
    register(lite)
    parent = lite.submit(TRUE + "Parameters = 40; Memory = 5000;")
    assert cause(lite, parent)["Command"] == f"dirac-wms modify {parent} Memory=4000"
    lite.command(Modify, parent + 1, changes={"Memory": "1"})
    lite.command(Hold, f"{parent + 2}-{parent + 9}")
    lite.settle()
    assert {each["Kind"]: (each["Jobs"], each.get("AtLeast", False)) for each in causes(lite, parent)} == {
        "memory": (31, False),
        "next": (1, False),
        "hold": (5, True),
        "unexamined": (3, False),
    }


def test_submit_warns_only_of_what_no_known_site_could_ever_run(lite):
    def warnings(wish):
        return lite.wms.receiver.submit(ANA, TRUE + wish)["warnings"]

    assert warnings("GPUs = 1;") == []
    register(lite)
    lite.wms.sites.set_state(OPERATOR, "A", SiteState.DRAINING, "", False)
    lite.wms.shares.set_limit(owner="ana", max_jobs=0)
    assert warnings("Memory = 4000;") == []
    assert warnings("GPUs = 1;")[0].startswith(
        "no known site can run this job. The nearest is A/ce: needs 1 GPUs"
    )
    assert "some of these jobs" in warnings('Parameters = {1, 5000}; Memory = "%s";')[0]


def test_neither_submit_nor_why_speaks_of_the_ce_that_doctor_leaves_behind(lite):
    register(lite, name="ce.doctor", owners=[])
    assert lite.wms.receiver.submit(ANA, TRUE)["warnings"] == []
    assert "doctor" not in str(lite.wms.receiver.submit(ANA, TRUE + 'CEName = "A/ce";')["warnings"])
    assert cause(lite, lite.submit())["Kind"] == "no_site"
    register(lite)
    (warning,) = lite.wms.receiver.submit(ANA, TRUE + "GPUs = 1;")["warnings"]
    assert "The nearest is A/ce:" in warning


def test_a_local_pilot_in_a_short_allocation_is_too_short_for_submit_and_for_why(lite):
    pilot = lite.pilot(node={"attributes": {"GLIDEIN_Max_Walltime": 570}})
    pilot.take(seconds_left=562)
    accepted = lite.wms.receiver.submit(ANA, TRUE + "WallTime = 5000;")
    lite.settle()
    found = cause(lite, accepted["job"]["JobID"])
    assert "needs 5000 s, and 540 are left" in accepted["warnings"][0]
    assert (found["Kind"], found["Changes"]) == ("time", {"WallTime": "540"})


WISHES = st.lists(
    st.sampled_from(
        [
            *("NumberOfProcessors = 4", "Memory = 3000", "Disk = 500", "GPUs = 1", "WallTime = 2000"),
            *('Site = "S0"', 'BannedSites = "S1"', 'Tags = "cvmfs"', 'Platform = "el9"', 'JobType = "Test"'),
            *("Requirements = other.Speed > 4 || other.Cpus > 3", 'Project = "lhc"'),
            "CPUTime = 5000",
        ]
    ),
    unique=True,
    max_size=3,
)
SHAPES = st.fixed_dictionaries(
    {
        "cores": st.sampled_from([4, 2]),
        "memory_mb": st.sampled_from([3000, 2999]),
        "disk_mb": st.sampled_from([500, 499]),
        "gpus": st.sampled_from([1, 0]),
        "seconds": st.sampled_from([2000, 1999]),
        "tags": st.sampled_from([["cvmfs"], []]),
        "platform": st.sampled_from(["el9", "el7"]),
        "attributes": st.sampled_from([{"Speed": 5}, {"Speed": 4}, {}]),
        "start": st.sampled_from(["", "", "", 'TARGET.Project == "lhc"', 'TARGET.Owner == "ana"']),
        "banned_users": st.sampled_from([[], [], ["bob"], ["ana"]]),
        "mode": st.sampled_from(["pilot", "direct"]),
    }
)
LIMITS = st.sampled_from(
    [
        *[{}] * 3,
        {"owner": "ana", "max_cores": 3},
        {"job_type": "test", "max_jobs": 0},
        {"site": "S0", "max_jobs": 0},
        {"site": "S1", "group": "users", "max_cores": 1},
    ]
)


def test_it_says_eligible_exactly_when_the_match_maker_would_match(lite):
    world, names, seen = lite, (f"ce{number}" for number in itertools.count()), set()
    for site in ("S0", "S1"):
        register(world, site)

    @settings(max_examples=80, suppress_health_check=list(HealthCheck))
    @given(WISHES, SHAPES, st.sampled_from(["S0", "S1"]), LIMITS, st.sampled_from([False] * 7 + [True]))
    def check(wishes, shape, site, limit, is_banned):
        world.database.write(lambda tx: tx.execute(tables.ces.delete().where(tables.ces.c.name != "ce")))
        name, jdl = next(names), TRUE + "".join(f"{wish};" for wish in wishes)
        pilot = world.pilot(site=site, name=name, **shape)
        world.wms.sites.set_state(
            OPERATOR, site, SiteState.BANNED if is_banned else SiteState.ACTIVE, "", False
        )
        if limit:
            world.wms.shares.set_limit(**limit)
        job = world.submit(jdl)
        answers = cause(world, job), *world.wms.why.file(ANA, jdl)["Causes"]
        said = [each["Eligible"] for answer in answers for each in answer["Sites"] if each["CE"] == name]
        matched = pilot.take(seconds_left=shape["seconds"], batch_slots=1) == [job]
        world.command(Kill, job)
        if limit:
            world.wms.shares.set_limit(**limit | {"max_jobs": "none", "max_cores": "none"})
        seen.add(matched)
        assert said == [matched, matched]

    check()
    assert seen == {True, False}


TIMES = st.sampled_from(
    [
        *("", "WallTime = 500;", "WallTime = 2000;", "WallTime = 5000;", "CPUTime = 500;", "CPUTime = 5000;"),
        "Splittable = true; NbEvents = 1; CPUPerEvent = 2000; Merge = true;",
    ]
)
AMOUNTS = st.sampled_from(
    [
        *("", "NumberOfProcessors = 3;", "NumberOfProcessors = 5;", "Memory = 3000;", "Memory = 9000;"),
        *(
            "GPUs = 1;",
            "Disk = 9000;",
            "Requirements = other.Cpus > 1;",
            "Requirements = other.Memory > 5000;",
        ),
    ]
)
CES = st.sampled_from(
    [
        {"type": "local", "cores": 4, "memory_mb": 8000, "disk_mb": 8000},
        {"type": "slurm", "cores": 2},
        {"type": "slurm", **sized(cores=4, memory_mb=8000, gpus=1)},
        {"type": "slurm", **sized({"cores": 3}, cores=4, memory_mb=16000)},
        {"type": "slurm", **sized()},
        {"type": "slurm", **sized(cores=8), "refused_sizes": [RefusedSize(Size(n), "no") for n in (3, 6)]},
    ]
)


def test_submit_why_and_the_pilots_that_are_sent_give_one_answer(lite, monkeypatch):
    """The agent sends what is wanted. Its pilots may get less time or memory than it knows of."""
    monkeypatch.setattr("dirac_wms.services.why.submit_warnings._TRUST_SECONDS", 0)
    world, names, seen = lite, (f"ce{number}" for number in itertools.count()), set()

    @settings(max_examples=50, suppress_health_check=list(HealthCheck))
    @given(TIMES, AMOUNTS, CES, *map(st.sampled_from, ([0, 3000], [0, 600], [16000, 2500], [None, 0, 2900])))
    def check(time, amount, given, seconds, allocation, most_mb, first_age):
        def start(size):
            asked = size or shape.asked
            granted = {"memory_mb": min(asked.memory_mb or 4000, most_mb), "disk_mb": 8000}
            pilots.append((pilot := ScriptedPilot(world, "A", shape, size, **granted), world.now))
            pilot.node["attributes"]["GLIDEIN_Max_Walltime"] = life
            pilot.sync(free=False)

        def is_taken():
            return any(pilot.take(seconds_left=max(at + life - 8 - world.now, 0)) for pilot, at in pilots)

        def wanted():
            counts = world.wms.pilots.demand("A", [shape])[shape.name]
            return [each["size"] for each in counts] if shape.sizing else [None] * counts

        world.database.write(lambda tx: tx.execute(tables.ces.delete()))
        shape, pilots = open_ce(next(names), seconds=seconds, pilot_level=2, **given), []
        life, jdl = allocation or (seconds + 30 if seconds else 10**8), TRUE + time + amount
        if first_age is not None:
            start(shape.sizing and shape.sizing.default)
            world.now += first_age
        world.wms.pilots.register_ces(OPERATOR, "A", [shape])
        job, is_hopeful = world.submit(jdl), True
        for _ in range(4):
            found = causes(world, job)[0]
            is_hopeful = found["Kind"] == "scout" or found["Sites"][0]["Eligible"]
            accepted = world.wms.receiver.submit(ANA, jdl, hold=True)
            assert bool(accepted["warnings"]) == (not is_hopeful)
            matched, sizes = is_taken(), wanted()
            assert is_hopeful == (matched or bool(sizes))
            if matched or not is_hopeful:
                break
            start(*sizes)
        else:
            raise AssertionError("it calls for one pilot after another")
        seen.add((matched, bool(pilots)))
        world.command(Kill, job)
        for pilot, _ in pilots:
            pilot.sync(leaving="done")

    check()
    assert seen == {(True, True), (False, True), (False, False)}


def test_a_ce_that_can_be_sent_no_pilot_is_the_cause_whatever_the_place_in_line(lite):
    jobs = lite.submit(), lite.submit()
    register(lite, available=False, reason="A login is needed")
    for job in jobs:
        found = cause(lite, job)
        assert found["Reason"] == "It fits A/ce, but no pilot can be sent there now: A login is needed"
        assert "Changes" not in found
