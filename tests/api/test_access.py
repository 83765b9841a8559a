"""A user's jobs and sandboxes are changed and fetched only by that user and operators."""

import json

import pytest

from dirac_wms.api.operations import OPERATIONS
from tests.api.test_xmlrpc import archive
from tests.support.cluster import until

pytestmark = pytest.mark.e2e
NAMES = sorted(OPERATIONS.operations)
NEEDED = {"putSandbox": {"data": ""}, "delegateCredential": {"secret": "bobs"}}
JDL = 'Executable = "/bin/cat"; Arguments = "in"; InputSandbox = "in"; OutputSandbox = "in"; JobGroup = "g";'


class Victim:
    """Ana's jobs: one that has finished, and a campaign that is held."""

    def __init__(self, server):
        self.server, self.token = server, server.token("ana", group="atlas")
        self.file = "/atlas/user/ana/secret"
        self.sha256 = server.proxy(self.token).putSandbox(archive("in", b"secret"))
        self.done = server.call(self.token, "submitJob", jdl=JDL, inputs={"in": self.sha256})
        held = server.call(
            self.token, "submit", jdl=JDL + "Parameters = 2;", inputs={"in": self.sha256}, hold=True
        )
        self.parent = held["job"]["JobID"]
        assert server.call(self.token, "waitJobs", ids=[self.done], timeoutSeconds=60)["final"]
        until(lambda: len(server.call(self.token, "listJobs", parent=self.parent)) == 2, "the subjobs")
        server.call(self.token, "putData", name=self.file, data="c2VjcmV0")
        self.upload = "u" * 16
        server.call(self.token, "beginUpload", upload=self.upload, target="/atlas/user/ana/")
        self.waiting = server.call(self.token, "submitJob", jdl='Executable = "x"; Site = "nowhere";')
        until(
            lambda: server.call(self.token, "getJobStatus", id=self.waiting)["Status"] == "Waiting",
            "the job to be in its queue",
        )

    def history(self):
        files = self.server.call(self.token, "listData", pattern="/atlas/")
        return self.server.call(self.token, "getJobHistory", ids=["1-1000"]), files

    def attempts_at(self, name):
        """Every way in which this operation can name one of the jobs or their input."""
        arguments = OPERATIONS.operations[name].argument_names
        fixed = {"kind": "output", "changes": {"Priority": "9"}, "jdl": JDL, "timeoutSeconds": 0}
        fixed |= {"data": "", "element": "server", "overwrite": True, "path": "atlas/user/ana/x"}
        fixed |= {"events": 1, "count": 0, "target": "/atlas/user/ana/"}
        if name == "addToUpload":
            fixed |= {"name": self.file, "upload": self.upload}
        if name == "mendJob":
            fixed |= {"id": self.parent, "scope": "all"}
        if name == "revokeCredentials":
            fixed["kind"] = "token"
        jobs = [self.done, self.parent, self.parent + 1, self.waiting]
        ways = {
            "id": jobs,
            "ids": [*([job] for job in jobs), ["1-1000"]],
            "name": [] if "status" in arguments else [self.file],  # or it is a filter on jobs
            "names": [[self.file]],
            "files": [[{"JobID": job, "Attempt": 1, "Kinds": ["stdout"]}] for job in jobs]
            * (name == "markFetched"),
            "pattern": [self.file],
            "upload": [self.upload],
            "parent": [self.parent],
            "owner": ["ana"],
            "inputs": [{"in": self.sha256}],
            "group": ["g"] if "ids" in arguments else [],
        }
        common = {key: value for key, value in fixed.items() if key in arguments}
        return [{**common, key: value} for key in arguments for value in ways.get(key, ())]


@pytest.fixture(scope="module")
def victim(server):
    return Victim(server)


@pytest.mark.parametrize("name", NAMES)
def test_another_user_is_refused_by_every_operation(server, victim, name):
    bob, before, attempts = server.token("bob"), victim.history(), victim.attempts_at(name)
    for arguments in attempts:
        status, reply = server.post(bob, name, **arguments)
        assert status in (403, 404) or reply["error"]["code"] == "missing_sandboxes", (arguments, reply)
    if not attempts:
        status, reply = server.post(bob, name, **NEEDED.get(name, {}))
        assert status in (200, 403)
        assert '"ana"' not in json.dumps(reply)
    assert victim.history() == before


@pytest.mark.parametrize(
    "filters", [{}, {"status": "Held"}, {"site": "here"}, {"group": "g"}, {"since": "1d"}]
)
def test_lists_show_only_ones_own_jobs(server, victim, filters):
    assert server.call(server.token("bob"), "listJobs", **filters) == []
    assert server.call(server.token("bob"), "getJobCounts", **filters)["counts"] == {}
    assert (
        server.call(victim.token, "listJobs", **filters)
        == server.call(server.operator, "listJobs", **filters)
        != []
    )


def test_downloads_are_for_the_owner_and_operators(server, victim):
    path = f"/api/v1/jobs/{victim.done}/files/stdout"
    for token in (victim.token, server.operator):
        assert server.request("GET", path, token=token) == (200, b"secret")
    assert server.request("GET", path, token=server.token("bob"))[0] == 403
    assert server.request("GET", path)[0] == 401
    data_path, colleague = f"/api/v1/data?name={victim.file}", server.token("carl", group="atlas")
    assert server.request("GET", data_path, token=colleague) == (200, b"secret")
    assert server.request("GET", data_path, token=server.token("bob"))[0] == 403
    assert server.post(colleague, "removeData", names=[victim.file])[0] == 403
    assert server.call(server.token("bob"), "listData", pattern="/**")["items"] == []
    input_path = f"/api/v1/attempts/{victim.done}/1/inputs/{victim.sha256}"
    assert server.request("GET", input_path, token=server.token("bob"))[0] == 403


def new_pilot(server, agent, site):
    server.call(agent, "pollDemand", site=site, ces=[{"name": "ce"}])
    return server.call(agent, "createPilot", site=site, ce="ce")


def test_agents_and_pilots_reach_no_operation_of_users(server):
    agent = server.token("ana", role="agent", sites=["A"])
    pilot = new_pilot(server, agent, "A")["token"]
    allowed = {
        token: {name for name in NAMES if server.post(token, name)[0] != 403} for token in (agent, pilot)
    }
    assert allowed[pilot] == set()
    assert allowed[agent] == {
        "whoAmI",
        "createPortalLink",
        "rotateToken",
        "startAgent",
        "listSites",
        "pollDemand",
        "createPilot",
        "updatePilot",
        "updatePilots",
        "listPilots",
        "listPolicies",
        "setPolicy",
        "listNodes",
        "releaseNode",
        "getAccounting",
        "putPilotFile",
        "publishPilotFiles",
        "listPilotFiles",
        "getPilotManifests",
        "putPilotLog",
        "getPilotLog",
    }
    assert server.post(agent, "sync")[0] == 403


def test_an_agent_is_bound_to_its_sites(server):
    agent = server.token("admin", role="agent", sites=["A"])
    elsewhere = new_pilot(server, server.operator, "B")["id"]
    assert server.post(agent, "pollDemand", site="B", ces=[])[0] == 403
    assert server.post(agent, "createPilot", site="B", ce="ce")[0] == 403
    assert server.post(agent, "updatePilot", id=elsewhere, ended="gone")[0] == 403
    assert server.post(server.operator, "createToken", owner="x", role="agent")[0] == 400


def test_revoking_a_token_ends_it_and_its_pilots_at_once(server):
    agent = server.token("leaver", role="agent", sites=["A"])
    pilot = new_pilot(server, agent, "A")["token"]
    assert server.call(pilot, "sync", protocol=1, sequence=1, holding=[], reports=[])["jobs"] == []
    (record,) = (row for row in server.call(server.operator, "listTokens") if row["Owner"] == "leaver")
    server.call(server.operator, "revokeToken", id=record["TokenID"])
    assert server.post(agent, "whoAmI")[0] == server.post(pilot, "sync")[0] == 401


def test_a_token_expires_and_is_stored_only_as_a_hash(server):
    token = server.token("guest", lifetimeSeconds=0.5)
    reply = until(lambda: server.post(token, "whoAmI")[1].get("error"), "the token to expire")
    assert "expired" in reply["message"]
    assert not any(token.encode() in path.read_bytes() for path in server.cluster.state.glob("jobs.db*"))
