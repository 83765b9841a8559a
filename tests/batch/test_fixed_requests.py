"""A site's directive outranks the agent's, so pilots must offer no more than it asks for."""

import pytest

from dirac_wms.agents import pilot_job
from dirac_wms.agents.batch.largest_node import set_by_site
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.core.pilot_sizes import Size

OPTIONS = {
    "gram": {"contact": "localhost:1/jobmanager", "stage_host": "localhost"},
    "arc": {"url": "https://localhost:1/arex"},
    "custom": {
        "submit": ["put", "{name}"],
        "status": ["list"],
        "status_pattern": r"(?P<name>\S+)",
        "cancel": ["drop", "{ids}"],
    },
}
WANTED = Size(cores=16, memory_mb=64000, gpus=4)


def system(kind, **settings):
    return open_system(CeSettings(type=kind, **{"options": OPTIONS.get(kind, {})} | settings))


@pytest.mark.parametrize(
    ("kind", "directive"),
    [
        ("pbs", "-l cput=10,walltime=1:30:00 -q long"),
        ("torque", "-lwalltime=5400"),
        ("lsf", "-We 10 -W 1:30/hostA"),
        ("lsf", "-W 90"),
        ("sge", "-l arch=lx-amd64,h_rt=1:30:"),
        ("sge", "-l h_rt=9000 -l s_rt=5400 -soft -l h_rt=60"),
        ("drmaa", "-l h_rt=5400"),
        ("gram", '(maxWallTime = "90")'),
        ("arc", "(walltime = 5400)"),
        ("loadleveler", "wall_clock_limit = 1:30:00,1:25:00"),
    ],
)
def test_a_pilot_lives_no_longer_than_the_directive_allows(kind, directive):
    for given, seconds in [(0, 5400), (86400, 5400), (600, 600)]:
        assert (
            system(kind, directives=[directive], lifetime_seconds=given).settings.lifetime_seconds == seconds
        )
    with pytest.raises(BadInput, match="ask for 5400 s"):
        system(kind, directives=[directive], job_max_seconds=6000)


@pytest.mark.parametrize(
    ("kind", "settings", "offered"),
    [
        ("pbs", {"directives": ["-l select=1:ncpus=4:mem=8gb:ngpus=1:model=x+2:ncpus=9"]}, (4, 8192, 1)),
        ("pbs", {"directives": ["-l select=1:model=x"]}, (1, 0, 0)),
        (
            "pbs",
            {"directives": ["-l select=1:mem=8gb"], "slots": 2, "memory_mb": 9000, "gpus": 1},
            (2, 8192, 1),
        ),
        ("torque", {"directives": ["-l nodes=1:ppn=4:gpus=2:fast"]}, (4, 64000, 2)),
        ("torque", {"directives": ["-l nodes=1:fast,mem=2gb"]}, (1, 2048, 0)),
        ("lsf", {"directives": ["-n 4,8 -M 2GB", '-gpu "mode=shared:num=2"']}, (4, 2048, 2)),
        ("lsf", {"directives": ["-M 4000 -gpu -"]}, (16, 0, 1)),
        ("sge", {"directives": ["-pe omp 4-8", "-l h_vmem=1.5G,gpu=1"]}, (4, 6144, 1)),
        ("sge", {"directives": ["-l mem=2g"], "options": {"memory_resource": "mem"}}, (1, 1907, 4)),
        ("sge", {"directives": ["-l h_vmem=2G"], "options": {"memory_per_slot": False}}, (16, 2048, 4)),
        ("sge", {"directives": ["-l gpu=0.25"], "slots": 4, "gpus": 1}, (4, 64000, 1)),
        ("drmaa", {"directives": ["-l h_vmem=2G"], "slots": 2}, (2, 4096, 4)),
        ("drmaa", {"options": {"memory": "none"}}, (16, 0, 4)),
        ("gram", {"directives": ["(max_memory = 3000)"]}, (16, 3000, 4)),
        ("arc", {"directives": ["(memory = 3000)"], "slots": 2}, (2, 6000, 4)),
        ("loadleveler", {"directives": ["resources = ConsumableCpus(1)"]}, (16, 0, 4)),
        ("custom", {}, (16, 0, 4)),
    ],
)
def test_a_pilot_for_a_large_job_offers_only_what_is_asked_for(kind, settings, offered):
    resources = pilot_job.batch_shape(system(kind, **settings).settings, WANTED).resources
    assert (resources["cores"], resources["memory_mb"], resources["gpus"]) == offered


@pytest.mark.parametrize(
    ("kind", "directive"),
    [
        ("pbs", "-l place=excl -W group_list=a"),
        ("torque", "-l file=50gb"),
        ("lsf", '-R "select[mem>1]" -We 10 -nn 3'),
        ("sge", "-P a -soft -l gpu=1 -hard -l arch=lx-amd64"),
        ("gram", "(min_memory = 5)"),
    ],
)
def test_other_directives_leave_pilots_to_follow_the_jobs(kind, directive):
    settings = system(kind, directives=[directive]).settings
    assert (set_by_site(settings), settings.lifetime_seconds) == ({}, 0)
