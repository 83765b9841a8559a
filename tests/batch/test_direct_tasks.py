"""The rendezvous of a parallel job's tasks, on a real Slurm."""

import pytest

from tests.batch.test_direct import site, slurm
from tests.support.batch import PYTHON, REAL

__all__ = ["site", "slurm"]
pytestmark = [*REAL, pytest.mark.e2e]


def test_the_tasks_that_srun_starts_on_several_nodes_meet(site):
    cluster = site.cluster
    site.start(
        queue="nodes", node_types={"quick": {"nodes": 2, "cores": 8, "selector": "fast"}}, python=PYTHON
    )
    # srun would listen on every address.
    script = f"""export LD_PRELOAD={site.slurm.environment["LOOPBACK_SO"]}
        srun sh -c 'echo $(dirac-wms-job meet up --tasks $SLURM_NTASKS --message $SLURMD_NODENAME)'"""
    job = cluster.submit(cluster.script_job(script, 'NodeGroups = {"2:quick:ppn=2"};'))
    cluster.await_state(job, "Outputready")
    assert cluster.output(job).splitlines() == ["0 fast1 1 fast1 2 fast2 3 fast2"] * 4
