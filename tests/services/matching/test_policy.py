"""START, PREEMPT, bans, isolation and containers, through the real Match Maker."""

import pytest

from dirac_wms.core.errors import BadInput, NotPermitted
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db import tables
from dirac_wms.services.matching.node_forecast import expected
from tests.support.services import ANA, BOB, OPERATOR, TRUE, open_ce

PLACES = "(stringListMember(GLIDEIN_SEs, DESIRED_SEs)=?=True) || (stringListMember(GLIDEIN_Site, DESIRED_Sites)=?=True)"  # noqa: E501
TIMES = (
    "ifthenelse(LastVacateTime=?=UNDEFINED, NormMaxWallTime < (GLIDEIN_ToDie-MyCurrentTime), "
    "MaxWallTime < (GLIDEIN_ToDie-MyCurrentTime))"
)
SIZE = "ImageSize <= (GLIDEIN_MaxMemMBs*1024)"
AGENT = Caller(Role.AGENT, "admin", sites=("A",))


def set_policy(world, caller=OPERATOR, site="", group="", **changes):
    world.wms.policies.change(caller, changes, site, group)
    world.settle()


def usage(pilot, job, memory_mb=0, wall_seconds=1):
    number = pilot.attempt(job)["attempt"]
    return [
        {
            "job": job,
            "attempt": number,
            "memory_mb": memory_mb,
            "cpu_seconds": 1,
            "wall_seconds": wall_seconds,
        }
    ]


def explain(world, site="A"):
    def ask(tx):
        world.wms.filter.refresh(tx)
        (backlog,) = world.wms.queues.backlogs(tx)
        (shape,) = (row.shape for row in tx.rows(tables.ces.select()) if row.site == site)
        ce = expected(tx, site, shape)
        return world.wms.filter.explain(backlog.queue, ce, ce.total)

    return world.database.read(ask)


def test_a_start_that_reads_new_attributes_binds_the_jobs_that_already_wait(world):
    parent = world.submit(
        TRUE + 'Parameters = 4; Parameters.Site = {"A,C", "B", "C", "C"};'
        'Parameters.SE = {"x", "x", "se1,se2", "x"};'
        'DESIRED_Sites = "%(Site)s"; DESIRED_SEs = "%(SE)s"; Seed = %n;'
    )
    assert len(world.wms.overview.queues(ANA)) == 1
    a, b = world.pilot(4, attributes={"GLIDEIN_SEs": "se2"}), world.pilot(4, "B")
    world.wms.policies.change(OPERATOR, {"GLIDECLIENT_Start": PLACES})
    assert a.take() == []  # not yet sorted, so no job can slip through
    world.settle()
    assert (sorted(a.take()), b.take()) == ([parent + 1, parent + 3], [parent + 2])
    assert world.states(parent + 4) == ["Ready", "Waiting"]


def test_attributes_that_no_policy_reads_split_no_queue(world):
    set_policy(world, Start=PLACES)
    world.submit(TRUE + 'Parameters = 20; DESIRED_Sites = "A"; Seed = %n;')
    assert len(world.wms.overview.queues(ANA)) == 1


def test_an_evicted_job_needs_its_longer_time(world):
    job = world.submit(TRUE + "NormMaxWallTime = 1000; MaxWallTime = 5000;")
    set_policy(world, group="users", GLIDECLIENT_Group_Start=TIMES)
    pilot = world.pilot()
    assert pilot.take(seconds_left=900) == []
    assert pilot.take(seconds_left=1100) == [job]
    pilot.start(job)
    pilot.end(job, "evicted")
    assert pilot.take(seconds_left=4900) == []
    assert pilot.take(seconds_left=5100) == [job]


def test_preempt_evicts_and_the_job_keeps_its_size(world):
    job = world.submit(TRUE + "RetryCount = 0; ShallowRetryCount = 0;")
    small = world.pilot(memory_mb=2000, start=SIZE)
    world.settle()
    assert small.take() == [job]
    small.start(job)
    assert "wants_usage" not in small.sync()
    set_policy(world, AGENT, site="A", PREEMPT=f"!({SIZE})")
    reply = small.sync(usage=usage(small, job, 2000))
    assert (reply["wants_usage"], reply["stop"]) == (True, [])
    assert small.sync(usage=usage(small, job, 2001))["stop"] == [(job, 1)]
    assert "Evicted by the site's PREEMPT" in world.status(job)["MinorStatus"]
    small.end(job, "stopped")
    assert small.take() == []
    start, preempt = explain(world)
    assert start == (
        "the CE's START is not true: ImageSize <= GLIDEIN_MaxMemMBs * 1024, "
        "where the job's ImageSize is 2097152, the site's GLIDEIN_MaxMemMBs is 2000"
    )
    assert preempt.kind == "preempt"
    assert world.pilot(site="B", memory_mb=2048, start=SIZE).take() == [job]


def test_a_new_preempt_sees_the_attributes_of_jobs_that_already_run(world):
    jobs = [world.submit(TRUE + f"Patience = {seconds};") for seconds in (10, 1000)]
    pilot = world.pilot(2)
    for job in pilot.take():
        pilot.start(job)
    set_policy(world, Preempt="RemoteWallClockTime > Patience")
    running = [item for job in jobs for item in usage(pilot, job, wall_seconds=60)]
    assert pilot.sync(usage=running)["stop"] == [(jobs[0], 1)]


def test_every_start_must_be_true(world):
    job, pilot = world.submit(TRUE + "Mass = 3;"), world.pilot(start="Mass > 1")
    for scope in ({"site": "A"}, {"group": "users"}, {}):
        set_policy(world, **scope, Start="Mass > 5")
        assert pilot.take() == []
        set_policy(world, **scope, Start="Mass > 2" if scope else "")
    set_policy(world, site="B", Start="false")
    set_policy(world, group="others", Start="false")
    assert pilot.take() == [job]


def test_a_ces_new_settings_bind_its_running_pilots(world):
    pilot = world.pilot(2)
    pilot.sync()
    world.wms.pilots.register_ces(AGENT, "A", [open_ce("ce", cores=2, banned_users=["ana"])])
    anas, bobs = world.submit(), world.submit(caller=BOB)
    assert pilot.take() == [bobs]
    world.wms.pilots.register_ces(AGENT, "A", [open_ce("ce", cores=2)])
    assert pilot.take() == [anas]


def test_a_script_can_give_a_pilot_its_own_start(world):
    light, _ = (world.submit(TRUE + f"Mass = {mass};") for mass in (1, 9))
    pilot = world.pilot(2, node={"expressions": {"GLIDEIN_Start": "Mass < Most", "Most": "2 * Cpus"}})
    pilot.sync(free=False)
    assert pilot.take() == []
    world.settle()
    assert pilot.take() == [light]
    for wrong in ({"START": "a +"}, {"A": "B + B", "B": "1"}, {"START": "my.START"}):
        with pytest.raises(BadInput):
            world.pilot(node={"expressions": wrong}).sync()


def test_a_banned_user_gets_no_pilot_and_learns_of_no_other_ban(world):
    world.submit()
    set_policy(world, AGENT, site="A", bannedusers="carl, ana")
    shape = open_ce("ce")
    assert [world.wms.pilots.demand(site, [shape])["ce"] for site in "AB"] == [0, 1]
    shown = [[r["Value"] for r in world.wms.policies.records(who)] for who in (ANA, BOB, AGENT)]
    assert shown == [["ana"], [], ["ana,carl"]]


@pytest.mark.parametrize(
    ("wish", "plain", "able", "strict"),
    [("never", False, None, None), ("OPTIONAL", False, True, True), ("Required", None, True, True)],
)
def test_isolation(world, wish, plain, able, strict):
    set_policy(world, GLIDEIN_Glexec_Use=wish)
    world.submit(TRUE + "Parameters = 3;")
    shapes = ({}, {"isolation": "bubblewrap"}, {"isolation": "sudo", "require_isolation": True})
    given = [world.pilot(**shape).sync()["jobs"] for shape in shapes]
    assert [jobs[0].get("isolate", False) if jobs else None for jobs in given] == [plain, able, strict]


def test_a_container_needs_a_node_with_apptainer_and_calls_for_one_scout(world):
    parent = world.submit(TRUE + 'Container = "/images/a.sif"; Parameters = 5;')

    def wanted(site):
        return world.wms.pilots.demand(site, [open_ce("ce")])["ce"]

    assert wanted("A") == 1
    assert world.pilot(node={"attributes": {"HasApptainer": False}}).take() == []
    assert wanted("A") == 0
    (job,) = world.pilot(site="B", node={"attributes": {"HasApptainer": True}}).sync()["jobs"]
    assert (job["job"], job["container"], wanted("B")) == (parent + 1, "/images/a.sif", 4)


def test_a_refusal_names_the_clause_of_requirements(world):
    world.submit(TRUE + 'Wanted = "9"; Requirements = other.Cpus > 0 && (Release == Wanted && other.Gone) ;')
    world.pilot(attributes={"Release": "8"})
    assert explain(world) == [
        "Requirements is not true: Release == Wanted, "
        'where the site\'s Release is "8", the job\'s Wanted is "9"'
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"Start": "Memory >"}, "Start: 'Memory >' is not an expression"),
        ({"PREEMPT": 'eval("1")'}, "the function 'eval' is unknown"),
        ({"Start": "a == %s"}, "means nothing"),
        ({"Start": "x || " * 3000 + "x"}, "at most 10,000 characters"),
        ({"Start": '"Memory > 1"'}, "is a string"),
        ({"Isolation": "sometimes"}, "NEVER, OPTIONAL or REQUIRED"),
        ({"Strat": "true"}, "Start"),
        ({"BannedUsers": "a/b"}, "a banned user"),
    ],
)
def test_a_wrong_policy_is_refused_whole(world, changes, cause):
    with pytest.raises(BadInput, match=cause):
        set_policy(world, **{"Preempt": "false", **changes})
    assert world.wms.policies.records(OPERATOR) == []


def test_a_ce_with_a_wrong_policy_is_refused(world):
    with pytest.raises(BadInput, match="CE ce: Preempt"):
        world.pilot(preempt="((")
    with pytest.raises(BadInput, match="CE ce: GLIDEIN_Start"):
        world.pilot(attributes={"GLIDEIN_Start": "Memory >"})


@pytest.mark.parametrize("scope", [{}, {"site": "B"}, {"group": "users"}])
def test_an_agent_sets_only_its_own_sites_policy(world, scope):
    with pytest.raises(NotPermitted):
        set_policy(world, AGENT, **scope, Start="false")


def test_a_life_that_a_script_has_shortened_calls_for_no_pilot_until_the_ce_is_changed(world):
    world.submit(TRUE + "WallTime = 5000;")
    pilot = world.pilot(seconds=9000, node={"attributes": {"GLIDEIN_Max_Walltime": 3600}})
    assert pilot.take(seconds_left=3600) == []
    shapes = (open_ce("ce", seconds=seconds) for seconds in (9000, 20_000))
    assert [world.wms.pilots.demand("A", [shape])["ce"] for shape in shapes] == [0, 1]


def test_a_job_doesnt_go_back_to_where_its_size_evicted_it(world):
    set_policy(world, Preempt="MemoryUsage > 100")
    job, pilot = world.submit(), world.pilot()
    pilot.start(pilot.take()[0])
    assert pilot.sync(usage=usage(pilot, job, 150))["stop"] == [(job, 1)]
    pilot.end(job, "stopped")
    assert pilot.take() == []


def test_a_preempt_on_what_is_measured_binds_before_any_job_is_sorted_again(world):
    job, pilot = world.submit(), world.pilot()
    pilot.start(*pilot.take())
    world.wms.policies.change(OPERATOR, {"Preempt": "RemoteWallClockTime > 10"})
    assert pilot.sync(usage=usage(pilot, job, wall_seconds=60))["stop"] == [(job, 1)]


def test_a_misspelt_wish_for_isolation_is_taken_for_required(world):
    world.submit()
    assert world.pilot(node={"attributes": {"GLIDEIN_Glexec_Use": "REQUIRE"}}).take() == []


@pytest.mark.parametrize(
    "newest",
    [
        {"attributes": {"CMSSW_LIST": "13"}},
        {"attributes": {"CMSSW_LIST": "14"}, "expressions": {"START": "false"}},
    ],
)
def test_a_job_calls_for_a_pilot_if_any_known_node_would_take_it(world, newest):
    for node in ({"attributes": {"CMSSW_LIST": "14"}}, newest):
        world.pilot(node=node).sync(free=False)
    for release in ("14", "15"):
        world.submit(TRUE + f'Requirements = stringListMember("{release}", other.CMSSW_LIST);')
    assert world.wms.pilots.demand("A", [open_ce("ce")])["ce"] == 1
