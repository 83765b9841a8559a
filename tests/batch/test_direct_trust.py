"""Direct mode on workers that can't confine, where no pilot looks before a job is sent."""

import getpass
import json
import sys

import pytest

from dirac_wms.pilot.isolation import methods
from tests.batch.contract import start_agent
from tests.batch.standins.site_folder import StandIn
from tests.support.cluster import Cluster, until
from tests.support.needs import missing

pytestmark = pytest.mark.e2e

# Nothing can be mounted under Landlock, and it has only so many layers. These forbid nothing else.
UNABLE_PYTHON = f"""#!{sys.executable} -IS
import ctypes, os, struct, sys
libc, refer = ctypes.CDLL(None), 1 << 13
libc.prctl(38, 1, 0, 0, 0)
ruleset = libc.syscall(444, struct.pack("Q", refer), ctypes.c_long(8), 0)
libc.syscall(445, ruleset, 1, struct.pack("=Qi", refer, os.open("/", os.O_PATH)), 0)
while libc.syscall(446, ruleset, 0) == 0:
    pass
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def test_only_trusted_owners_jobs_go_on_being_sent(tmp_path):
    if fault := methods.choose("landlock")[1]:
        missing("Landlock", fault)
    with Cluster(tmp_path / "cluster") as cluster, StandIn("pbs", tmp_path / "pbs") as pbs:
        cluster.start_server()
        python = str(cluster.write("python", UNABLE_PYTHON))
        ce = {"type": "pbs", "mode": "direct", "environment": pbs.environment, "python": python}
        start_agent(cluster, {**ce, "poll_seconds": 0.5, "total_cpus": 100})
        jdl = cluster.script_job(f"echo $DIRAC_WMS_JOB_ID >> {cluster.work}/ran", "ShallowRetryCount = 0;")
        anas = cluster.submit(jdl, env={"DIRAC_WMS_TOKEN": cluster.client.create_token("ana")})

        def refusal():
            causes = cluster.client.session.call("getWhy", id=anas)["Causes"]
            return next((cause["Reason"] for cause in causes if cause["Kind"] == "isolation"), "")

        why = until(refusal, "the worker's reason")
        assert "ana is not in the CE's isolation.trusted_owners" in why and "Can't confine a payload" in why
        own = cluster.submit(jdl)
        cluster.await_state(own, "Outputready")
        assert (cluster.work / "ran").read_text() == f"{own}\n"
        assert cluster.job(anas)["Status"] != "Failed"

        config = cluster.write("doctor.yaml", json.dumps({"site": "here", "ces": [ce]}))
        said = cluster.json("doctor", "--config", config)[-1]["Message"]
        assert "Can't confine a payload" in said and f"only the jobs of {getpass.getuser()}" in said
