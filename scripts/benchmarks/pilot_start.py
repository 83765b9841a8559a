"""How soon a pilot is at work after its bootstrap starts, and what it costs while its payloads run."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from dirac_wms.agents import pilot_job
from dirac_wms.agents.pilot_files import StartFiles
from dirac_wms.agents.settings import AgentSettings, CeSettings
from dirac_wms.agents.state import PilotEntry, Record
from dirac_wms.agents.zipapp import BOOTSTRAP, PYTHON_FLAGS, build_zipapp
from dirac_wms.pilot.host import procfs
from dirac_wms.wire.endpoint import Endpoint
from scripts.benchmarks.harness import serving, show
from tests.support.cluster import Cluster, until
from tests.support.needs import ROOT

SLOTS, ROUNDS = 64, 3
SETTLE_SECONDS, WATCH_SECONDS = 5, 20


def one_pilot(cluster: Cluster, zipapp: Path, watch: bool) -> tuple[float, float, float]:
    """Seconds to its first payload and to its last, and with `watch` its share of a core afterwards."""
    folder, session = Path(tempfile.mkdtemp(dir=cluster.folder)), cluster.client.session
    (marks := folder / "marks").mkdir()
    script = f": >{marks}/$DIRAC_WMS_JOB_ID; exec sleep 600"
    job = cluster.submit(cluster.script_job(script, f"Parameters = {SLOTS}; Memory = 50;"))
    until(lambda: cluster.job(job)["Subjobs"].get("Waiting") == SLOTS, "the jobs to wait")

    ce = CeSettings(type="slurm", slots=SLOTS, memory_mb=100 * SLOTS)
    ce.isolation.trust(["*"])
    shape = pilot_job.batch_shape(ce)
    session.call("pollDemand", site="here", ces=[pilot_job.advertisement(ce, shape, 0, "")])
    made = session.call("createPilot", site="here", ce=ce.name)
    start = StartFiles(AgentSettings(), zipapp).start(session.connection, ce, made["sets"])
    entry = PilotEntry(folder, Record(made["id"], ce.name, ce.type, "", ""))
    login = Endpoint(cluster.endpoint.url, made["token"])
    pilot_job.pilot_config(ce, shape, 0, entry, "here", login, start).save(str(entry.settings_file))
    words = [zipapp.with_name(BOOTSTRAP), entry.settings_file, start.pilot_manifest, *start.manifests]

    began = time.time()
    with subprocess.Popen(
        [sys.executable, *PYTHON_FLAGS, *words], env=cluster.env, stderr=subprocess.DEVNULL
    ) as pilot:
        try:
            until(lambda: len(os.listdir(marks)) == SLOTS, "every slot to fill")
            share = core_share(pilot.pid) if watch else 0.0
            cluster.client.kill(job)
        finally:
            pilot.terminate()
    moments = [mark.stat().st_mtime - began for mark in marks.iterdir()]
    return min(moments), max(moments), share


def core_share(pid: int) -> float:
    time.sleep(SETTLE_SECONDS)
    before = procfs.status(pid).cpu_seconds
    time.sleep(WATCH_SECONDS)
    return (procfs.status(pid).cpu_seconds - before) / WATCH_SECONDS


def run() -> None:
    with serving() as cluster:
        # A validation script and a wrapper.
        cluster.cli("pilots", "publish", ROOT / "agents/pilot-files")
        zipapp = build_zipapp(cluster.folder)
        cold, *warm = [one_pilot(cluster, zipapp, watch=number == ROUNDS) for number in range(ROUNDS + 1)]
    first, full, share = median(each[0] for each in warm), median(each[1] for each in warm), warm[-1][2]
    show("Bootstrap to first payload, cold cache", f"{cold[0]:.2f} s")
    show("  warm cache", f"{first:.2f} s", "1 s", first < 1)
    show(f"  to {SLOTS} slots filled", f"{full:.2f} s", "2 s", full < 2)
    show("The pilot's share of a core while they run", f"{share:.2%}", "1%", share < 0.01)
