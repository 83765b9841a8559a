import pytest

from dirac_wms.core.errors import BadInput
from dirac_wms.services.control.service import Kill
from dirac_wms.services.matching.resources import NodeType
from dirac_wms.services.pilots.service import PilotUpdate
from dirac_wms.services.scheduling.demand import PATIENCE_SECONDS
from tests.support.services import BOB, LEASE, OPERATOR, TRUE, open_ce, select

WIDE = open_ce("ce", cores=36, seconds=1000)
NODES = {"fat": NodeType(2, 16), "thin": NodeType(4, 8)}


def demand(world, site="A", shape=WIDE):
    world.wms.pilots.register_ces(OPERATOR, site, [shape])
    return world.wms.pilots.demand(site, [shape])[shape.name]


def queue_pilot(world, site="A", batch_id="7"):
    pilot_id = world.wms.pilots.create(OPERATOR, site, "ce")["id"]
    world.wms.pilots.update(OPERATOR, [PilotUpdate(pilot_id, batch_id)])
    return pilot_id


def test_no_pilot_is_wanted_for_jobs_that_could_not_use_it(world):
    assert demand(world) == 0
    too_long = world.submit(TRUE + "WallTime = 1001;")
    world.submit(TRUE + f"DependsOn = {too_long};")
    assert demand(world) == 0


def test_queued_pilots_count_here_and_for_a_while_elsewhere(world):
    campaign = world.submit(TRUE + "Parameters = 110;")
    assert demand(world) == demand(world, "B") == 4
    assert demand(world, shape=open_ce("ce", cores=36, available=False)) == 0
    demand(world)
    for site in "AAB":
        queue_pilot(world, site)
    assert demand(world) == demand(world, "B") == 1
    world.now += PATIENCE_SECONDS + 1
    world.settle()
    assert (demand(world), demand(world, "B")) == (2, 3)
    world.command(Kill, campaign)
    assert (demand(world), demand(world, "B")) == (-2, -1)


def test_two_sites_never_both_cancel_the_pilot_for_one_job(world):
    world.submit()
    for site in "AB":
        demand(world, site)
        queue_pilot(world, site)
    assert demand(world) == demand(world, "B") == 0


def test_a_pilot_that_was_never_submitted_stops_counting(world):
    world.submit()
    demand(world)
    queue_pilot(world, batch_id="")
    assert demand(world) == 0
    world.pass_time(60)
    assert demand(world) == 1


def test_pilots_that_are_nearly_expired_do_not_hide_long_jobs(world):
    world.submit(TRUE + "WallTime = 500;")
    assert world.pilot(36, seconds=1000).take(seconds_left=10) == []
    assert demand(world) == 1


def test_a_pilots_own_calls_outrank_a_listing(world):
    job, pilot = world.submit(), world.pilot()
    pilot.take()
    silent = queue_pilot(world)
    updates = [PilotUpdate(pilot_id, ended="missing", sure=False) for pilot_id in (pilot.id, silent)]
    assert world.wms.pilots.update(OPERATOR, updates) == [True, False]
    records = world.wms.pilots.records(OPERATOR, "A", None, (), 10)
    assert [(record["State"], record["Jobs"]) for record in records] == [("ended", 0), ("running", 1)]
    assert world.state(job) == "Queued"


def test_direct_mode_takes_whole_jobs_under_a_long_lease(world):
    parent = world.submit(TRUE + "Parameters = 5; NumberOfProcessors = 4;")
    agent = world.pilot(4, mode="direct")
    assert world.wms.pilots.demand("A", [agent.shape]) == {"ce": 0}
    assert agent.take() == []
    job, *others = agent.take(batch_slots=3)
    assert (job, len(others), agent.attempt(job)["owner"]) == (parent + 1, 2, "ana")
    agent.report(job, "submitted", batch_id="4711")
    agent.sync()
    world.pass_time(3 * LEASE)
    assert (world.state(job), world.status(job)["MinorStatus"]) == ("Queued", "In the local queue as 4711")
    total = {"cores": 4, "memory_mb": 1, "disk_mb": 1, "gpus": 0}
    agent.end(job, node={"host": "worker", "total": total, "attributes": {}})
    parameters = world.wms.monitoring.parameters(select(job)).items[0]["Parameters"]
    assert (parameters["LocalBatchId"], parameters["WorkerNode"]) == ("4711", "worker")


def test_a_ce_with_an_account_map_gets_only_its_owners_jobs(world):
    world.submit()
    mapped = world.submit(caller=BOB)
    assert world.pilot(mode="direct", owners=["bob"]).take(batch_slots=2) == [mapped]


@pytest.mark.parametrize(
    ("groups", "fits"),
    [
        ('{"2:fat:ppn=4", "4:thin:ppn=8"}', True),
        ('"3:ppn=8+1:fat:ppn=16"', True),
        ('"3:fat"', False),
        ('"1:thin:ppn=9"', False),
        ('"1:gpu"', False),
        ('"2:fat+1:ppn=9"', False),
        ('"1+1+1"', False),
    ],
)
def test_node_groups_match_only_a_ce_that_can_provide_them(world, groups, fits):
    job = world.submit(TRUE + f"NodeGroups = {groups};")
    assert world.pilot(64, name="pilots", node_types=NODES, max_node_groups=2).take() == []
    agent = world.pilot(16, mode="direct", node_types=NODES, max_node_groups=2)
    assert agent.take(batch_slots=1) == [job] * fits
    if fits:
        assert agent.attempt(job)["cores"] == 40


def test_a_ce_that_could_not_be_read_back_is_refused(world):
    with pytest.raises(BadInput, match="NaN"):
        demand(world, shape=open_ce("ce", attributes={"Speed": float("nan")}))
    assert world.wms.sites.records() == []


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_doctors_ce_is_listed_only_while_it_has_its_pilot(world, is_killed):
    demand(world, shape=open_ce("ce", owners=[]))
    pilot_id = queue_pilot(world)
    assert len(world.wms.sites.records()) == 1
    if is_killed:
        world.now += 301
    else:
        world.wms.pilots.update(OPERATOR, [PilotUpdate(pilot_id, ended="The doctor's check is over")])
    assert world.wms.sites.records() == []


@pytest.mark.parametrize("size", ["Memory", "Disk"])
def test_a_job_that_no_worker_fits_calls_for_one_pilot_and_not_for_more(world, size):
    open_ended = open_ce("ce")
    world.submit(TRUE + f"{size} = 900000;")
    assert demand(world, shape=open_ended) == 1
    assert world.pilot(disk_mb=8000).take() == []
    assert demand(world, shape=open_ended) == 0
    world.submit(TRUE + f"{size} = 8000;")
    assert demand(world, shape=open_ended) == 1
