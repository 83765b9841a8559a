"""Whose jobs are confined, where that rules them out, and where a delegated credential may go."""

import pytest

from dirac_wms.core.errors import BadInput, NotPermitted
from dirac_wms.services.control.service import Modify, Reschedule
from dirac_wms.services.matching.resources import CeShape
from dirac_wms.services.pilots.service import PilotUpdate
from dirac_wms.services.why.file_systems import file_systems
from tests.services.auth.test_delegation import given
from tests.services.matching.test_policy import AGENT, set_policy
from tests.services.why.test_why import cause, follow
from tests.support.services import ANA, BOB, OPERATOR, TRUE

ASKS = TRUE + "DelegatedCredential = true;"
ANAS = {"isolation": "auto", "trusted_owners": ["ana"]}
FAULT = "User namespaces are turned off"
UNABLE = {"attributes": {"Isolation": "none", "IsolationFault": FAULT}}
MACHINE = [{"name": "pc", "paths": ["/"], "hosts": []}, {"name": "lab", "paths": ["/data"], "hosts": []}]


def confined(pilot):
    return {job["owner"]: job.get("isolate", False) for job in pilot.sync()["jobs"]}


def warnings(world, jdl, caller):
    return world.wms.receiver.submit(caller, jdl)["warnings"]


@pytest.mark.parametrize(
    ("shape", "wish", "expected"),
    [
        (ANAS, "", {"ana": False, "bob": True}),
        (ANAS, "REQUIRED", {"ana": True, "bob": True}),
        (ANAS, "NEVER", {"ana": False}),
        ({"isolation": "bubblewrap"}, "NEVER", {}),
        ({**ANAS, "require_isolation": True}, "", {"ana": True, "bob": True}),
        ({"isolation": "auto", "trusted_owners": ["*"]}, "", {"ana": False, "bob": False}),
        ({**ANAS, "isolation": "none"}, "", {"ana": False}),
        ({**ANAS, "node": UNABLE}, "", {"ana": False}),
        ({**ANAS, "node": UNABLE}, "REQUIRED", {}),
        (
            {"isolation": "auto", "trusted_owners": ["Ana", "an", "ana@sign-on"]},
            "",
            {"ana": True, "bob": True},
        ),
        # As the last release stored a CE.
        ({"trusted_owners": None}, "", {}),
    ],
)
def test_who_is_confined(world, shape, wish, expected):
    set_policy(world, Isolation=wish)
    world.submit(caller=ANA), world.submit(caller=BOB)
    assert confined(world.pilot(cores=2, **shape)) == expected


def test_a_server_that_ignores_placement_still_keeps_users_apart(world):
    world.settings = type(world.settings)(ignore_placement=True)
    world.restart()
    world.submit(caller=ANA), world.submit(caller=BOB)
    assert confined(world.pilot(cores=2, node=UNABLE, **ANAS)) == {"ana": False}


def test_the_token_decides_what_a_ce_leaves_unsaid():
    told = CeShape("ce", started_by="ana")
    by_agent, by_operator = told.as_offered_by(AGENT), told.as_offered_by(OPERATOR)
    assert (by_agent.trusted_owners, by_agent.started_by) == ([], "")
    assert (by_operator.trusted_owners, by_operator.started_by) == (["root"], "root")
    assert CeShape("ce", trusted_owners=[]).as_offered_by(OPERATOR).trusted_owners == []


def test_nobody_can_pose_as_a_trusted_owner(world):
    claims = TRUE + 'Owner = "ana"; OwnerName = "ana"; Isolation = "NEVER"; GLIDEIN_Glexec_Use = "NEVER";'
    pilot = world.pilot(isolation="auto", trusted_owners=["ana", "root"])
    job = world.submit(claims, caller=BOB)
    with pytest.raises(BadInput, match="can't be changed"):
        world.command(Modify, job, caller=OPERATOR, changes={"Owner": "ana"})
    world.command(Modify, job, caller=OPERATOR, changes={"Priority": "3"})
    world.settle()
    assert confined(pilot) == {"bob": True}
    pilot.end(job, "failed")
    world.command(Reschedule, job, caller=OPERATOR)
    world.settle()
    assert confined(pilot) == {"bob": True}


def test_a_merge_is_confined_as_its_subjobs_are(world):
    world.submit(TRUE + 'Parameters = 2; MergeExecutable = "/bin/cat";', caller=BOB)
    ran = []
    world.pilot(**ANAS).run_all(lambda job: ran.append(("merge" in job, job["isolate"])) or "succeeded")
    assert ran == [(False, True), (False, True), (True, True)]


def test_a_node_that_cannot_confine_calls_for_no_more_pilots_until_its_agent_starts_again(world):
    job, pilots = world.submit(caller=BOB), world.wms.pilots
    pilot = world.pilot(node=UNABLE, agent_started_at=1, **ANAS)
    assert pilot.take() == []
    for _ in range(2):
        assert pilots.demand("A", [pilot.shape]) == {"ce": 0}
        (why,) = world.wms.why.job(BOB, job)["Causes"]
        (warning,) = warnings(world, TRUE, BOB)
        for text in (why["Reason"], warning):
            assert "bob is not in the CE's isolation.trusted_owners" in text and FAULT in text
        assert why["Kind"] == "isolation"
        pilots.update(OPERATOR, [PilotUpdate(pilot.id, ended="idle")])
    world.settle()
    again = CeShape("ce", cores=2, agent_started_at=2, **ANAS)
    assert pilots.demand("A", [again])["ce"] > 0


def test_one_node_that_can_confine_keeps_the_demand(world):
    able, unable = world.pilot(**ANAS), world.pilot(node=UNABLE, **ANAS)
    able.sync(), unable.sync()
    world.submit(caller=BOB)
    assert world.wms.pilots.demand("A", [able.shape]) == {"ce": 1}


def test_a_container_needs_apptainer_to_work_in_the_sandbox(world):
    for caller in (ANA, BOB):
        world.submit(TRUE + 'Container = "/a.sif";', caller=caller)
    node = {"attributes": {"Isolation": "landlock", "HasApptainer": True, "ConfinedApptainer": False}}
    assert confined(world.pilot(cores=2, node=node, **ANAS)) == {"ana": False}


def test_only_a_trusted_owner_may_work_on_a_whole_machine(world):
    pilot, wms = world.pilot(cores=2, file_systems=MACHINE, **ANAS), world.wms
    offered = [
        [each["Name"] for each in file_systems(wms.db, wms.filter, wms.queue_assigner, who, "")]
        for who in (ANA, BOB)
    ]
    assert offered == [["pc", "lab"], ["lab"]]
    jobs = [world.submit(TRUE + 'SharedFileSystem = "pc"; WorkingDirectory = "/x";', c) for c in (ANA, BOB)]
    assert pilot.take() == jobs[:1]
    assert "pc is a whole machine" in wms.why.job(BOB, jobs[1])["Causes"][0]["Reason"]


@pytest.mark.parametrize(
    ("jdl", "policy", "shape", "goes"),
    [
        ("", "", {}, False),
        ('BannedSites = "B";', "B", {}, False),
        ('Requirements = other.Site == "A";', "", {}, False),
        ("", "", {"started_by": "bob"}, False),
        ('Site = {"A", "B"};', "", {}, True),
        ('CEName = "A/ce";', "", {}, True),
        ("", "B, A", {}, True),
        ("", "*", {}, True),
        ("", "", {"started_by": "ana", "trusted_owners": ["ana"]}, True),
        ("", "A", {"started_by": "root", "trusted_owners": ["root"]}, True),
        ('Site = "A";', "A", {"trusted_owners": ["bob"]}, False),
        ('Site = "A";', "A", {"started_by": "ana", "trusted_owners": ["*"]}, False),
    ],
)
def test_where_a_credential_goes(world, jdl, policy, shape, goes):
    set_policy(world, CredentialSites=policy)
    world.wms.live.delegation.delegate(ANA, "secret")
    job, pilot = world.submit(ASKS + jdl), world.pilot(isolation="auto", **shape)
    assert pilot.take() == [job] * goes
    if goes:
        assert given(pilot, job)["files"] == {"token": "secret"}
    else:
        assert "credential" in cause(world, job)["Reason"]


def test_why_says_how_to_let_a_credential_go(world):
    job, pilot = world.submit(ASKS), world.pilot(isolation="auto")
    why = cause(world, job)
    assert (why["Kind"], why["Changes"]) == ("credential", {"Site": '{"A"}'})
    assert "CredentialSites" in why["Reason"] and "CredentialSites" in warnings(world, ASKS, BOB)[0]
    follow(world, why["Command"])
    assert pilot.take() == [job]


def test_a_site_cannot_name_itself_and_gets_no_renewal_once_it_is_struck_off(world):
    with pytest.raises(BadInput, match="CredentialSites"):
        set_policy(world, AGENT, site="A", CredentialSites="A")
    with pytest.raises(NotPermitted):
        set_policy(world, AGENT, CredentialSites="A")
    set_policy(world, group="users", CredentialSites="A,B")
    assert [record["Value"] for record in world.wms.policies.records(ANA)] == ["A,B"]
    world.wms.live.delegation.delegate(ANA, "old")
    job, pilot = world.submit(ASKS), world.pilot(isolation="auto")
    pilot.take()
    version = given(pilot, job)["version"]
    set_policy(world, group="users", CredentialSites="B")
    world.wms.live.delegation.delegate(ANA, "new")
    news = given(pilot, job, version)
    assert news["files"] == {} and "may not go to A" in news["lack"]
    assert given(pilot, job, news["version"]) is None
