"""Limits that the test clusters aren't set up to enforce, from scripted answers."""

import pytest

from dirac_wms.agents.batch.slurm.limits import Cluster

CONFIG = "AccountingStorageType = accounting_storage/slurmdbd\nAccountingStorageEnforce = limits\n"
QOS = "normal|||cpu=900,mem=2G,gres/gpu=60,gres/gpu:a100=50,gres/gpu:t4=40,billing=800,node=700|||||"
GPUS = [("gpus", 50), ("gpus", 60)]


@pytest.mark.parametrize(
    ("select", "weights", "limits"),
    [
        ("CR_CPU", "", [("cores", 800), ("cores", 900), *GPUS]),
        ("CR_CORE_MEMORY", "TRESBillingWeights=CPU=0.5", [("cores", 900), *GPUS, ("memory_mb", 2048)]),
    ],
)
def test_each_resource_that_slurm_counts_has_its_minutes(select, weights, limits):
    answers = {
        "config": f"{CONFIG}SelectTypeParameters = {select}",
        "partition": f"PartitionName=main Default=YES {weights}",
        "qos": QOS,
    }
    cluster = Cluster(lambda words: answers.get(words[words.index("show") + 1], ""), "", {}, lambda: "me")
    assert (sorted(cluster.resource_minutes("a100")), cluster.time_limits()) == (limits, [700 * 60])
