"""One campaign at once on real Slurm behind the relay, an HTCondor-CE and Kubernetes, from real WebDAV.

Everything runs in Kubernetes' network namespace, which is the login node. Slurm's nodes have one of their
own, with a single link to that.
"""

import contextlib
import json
import random
import socket
import subprocess
import threading

import pytest

from dirac_wms.services.scheduling.run_times import SHORT_SECONDS
from tests.support.batch import REAL, real_system
from tests.support.cluster import Cluster, setting, until
from tests.support.htcondor_ce import htcondor_ce_settings
from tests.support.kubernetes import kubernetes_cluster
from tests.support.namespaces import Namespace, entered, link
from tests.support.storage import WebDAV
from tests.wire.servers import Listener

pytestmark = [*REAL, pytest.mark.e2e]

LOGIN, WORKER = "10.1.0.1", "10.1.0.2"
FILES = 9
SELECT = """#!/bin/sh\nawk '$2 % 7 == 0 { print $1, $2 / 7 }' "$@" >selected.txt\n"""
# Each site has one slot, and the test answers no subjob until all three sites are running one.
# A pilot would take very short jobs ahead, and each that it handed back would count as an attempt.
SUBJOB = """\
#!/bin/bash
sleep {short}
[ "$DIRAC_WMS_SITE" = slurm ] && test={login} || test=127.0.0.1
exec 3<>/dev/tcp/$test/{port} && echo "$DIRAC_WMS_SITE" >&3 && cat <&3 || exit
sh select.sh $(cat "$DIRAC_WMS_INPUT_LIST")
"""


def test_a_campaign_runs_at_three_sites_at_once_and_merges_to_the_bytes_of_a_local_run(tmp_path):
    callers, all_are_running = {}, threading.Event()

    def meet(sock, _):
        with sock.makefile() as lines:
            callers[lines.readline().strip()] = sock.getpeername()[0]
        all_are_running.wait()

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        kube = enter(kubernetes_cluster())
        worker = enter(Namespace())
        link(enter(Namespace(kube.netns)), LOGIN, worker, WORKER)
        condor = enter(real_system("htcondor-ce"))
        slurm = enter(
            real_system("slurm", WORKER_NETNS=worker.path, HEAD_ADDRESS=LOGIN, WORKER_ADDRESS=WORKER)
        )
        webdav, cluster = enter(WebDAV()), enter(Cluster(tmp_path))
        meeting = enter(Listener(meet, host="0.0.0.0"))
        stack.callback(all_are_running.set)
        cluster.start_server(setting("storage_elements", [webdav.element("dav")]))
        with entered(worker.path):
            for address in ("127.0.0.1", LOGIN):
                for port in (cluster.endpoint.port, webdav.port):
                    with pytest.raises(ConnectionRefusedError):
                        socket.create_connection((address, port))

        numbers, names = random.Random(1), [f"run{run}.txt" for run in range(FILES)]
        for name in names:
            text = "".join(f"{name}:{event} {numbers.randrange(10**5)}\n" for event in range(20_000))
            stored = cluster.client.put_data(cluster.write(name, text), f"/exp/raw/{name}", element="dav")
            assert [replica["Element"] for replica in stored[0]["Replicas"]] == ["dav"]
        subprocess.run([cluster.write("select.sh", SELECT), *names], cwd=cluster.work, check=True)
        cluster.write(
            "subjob.sh", SUBJOB.format(login=LOGIN, port=meeting.server_address[1], short=SHORT_SECONDS)
        )
        campaign = cluster.submit(
            'Executable = "subjob.sh"; InputSandbox = "select.sh"; OutputSandbox = "selected.txt";'
            'InputData = "/exp/raw/*.txt"; FilesPerJob = 1; Merge = true;'
        )
        small = {"slots": 1, "max_pilots": 1, "poll_seconds": 1, "storage_elements": ["dav"]}
        sites = {
            "slurm": slurm.settings(type="slurm", relay=True, **small),
            "condor": htcondor_ce_settings(condor, **small),
            "kube": kube.ce(**small),
        }
        for site, ce in sites.items():
            config = cluster.write(f"{site}.yaml", json.dumps({"site": site, "ces": [ce]}))
            cluster.spawn("agent", "--config", config, "--state", cluster.folder / site)

        until(lambda: callers.keys() == sites.keys(), "a subjob to run at each site")
        all_are_running.set()
        cluster.await_state(campaign, "Outputready")

        assert callers["slurm"] == WORKER
        subjobs = [job for job in cluster.client.jobs(parent=campaign) if not job.get("IsMerge")]
        assert [job["Attempts"] for job in subjobs] == [1] * FILES
        assert {job["Site"].partition("/")[0] for job in subjobs} == set(sites)
        cluster.cli("output", campaign)
        expected = (cluster.work / "selected.txt").read_bytes()
        assert len(expected) > 100_000
        assert (cluster.work / f"{campaign}/selected.txt").read_bytes() == expected
