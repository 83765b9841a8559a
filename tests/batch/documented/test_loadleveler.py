import pytest

from dirac_wms.agents.batch.base import State
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.core.errors import BadInput
from tests.batch.documented.bench import GROUPS, NODE_TYPES, adapter, recorded, reply


@pytest.fixture
def kind():
    return "loadleveler"


def test_resources_reach_the_system(bench):
    bench.configure(queue="long", account="physics", directives=["@group = a@b @Notification = error"])
    job = bench.submit(cores=4, memory_mb=3000, gpus=2, seconds=3601)
    assert bench.site.job(job.name)["options"] == {
        "job_name": job.name,
        "output": "batch.log",
        "error": "batch.log",
        "restart": "no",
        "class": "long",
        "account_no": "physics",
        "wall_clock_limit": "01:00:01",
        "job_type": "serial",
        "resources": "ConsumableCpus(4) ConsumableMemory(3000 mb) GPUs(2)",
        "group": "a@b",
        "notification": "error",
    }


def test_one_group_of_nodes_reaches_the_system(bench):
    bench.configure(node_types=NODE_TYPES)
    assert bench.understood(cores=32, memory_mb=10, node_groups=GROUPS[1:])["options"].items() >= {
        ("node", "4"),
        ("tasks_per_node", "8"),
        ("requirements", '(Feature == "bigmem")'),
        ("node_resources", "ConsumableMemory(10 mb)"),
    }
    with pytest.raises(Rejected, match="only one group"):
        bench.submit(cores=40, node_groups=GROUPS)


def test_the_site_names_its_gpus(bench):
    bench.configure(options={"gpu_resource": "Tesla"})
    assert "ConsumableCpus(1) Tesla(2)\n" in bench.system.preview(bench.job(gpus=2))
    with pytest.raises(BadInput, match="gpu_resource"):
        bench.configure(options={"gpu_resource": "a(1) b"})


@pytest.mark.parametrize(
    "directive", ["queue", "Queue = 1", "@class = a @job_name = b", "executable = /bin/id"]
)
def test_a_directive_cannot_change_what_runs(directive):
    with pytest.raises(BadInput, match="directive"):
        adapter("loadleveler", directives=[directive])


@pytest.mark.parametrize(
    ("codes", "state"),
    [
        ("I D NQ P XP H S HS", State.QUEUED),
        ("R ST CP CK E EP MP V VP RP", State.RUNNING),
        ("C CA RM X TX NR", State.ENDED),
        ("T SX", State.UNKNOWN),
    ],
)
def test_the_state_table(codes, state):
    listing = "".join(f"node.1.example.267412.0!a!b!{code}!long\n" for code in codes.split())
    listed = adapter("loadleveler").parse_status(reply(listing))
    found = [(each.batch_id, each.name, each.state) for each in listed]
    assert found == [("node.1.example.267412", "a!b", state)] * len(codes.split())


def test_held_jobs_do_not_count_as_waiting():
    listing = "".join(f"a.{n}.0!x!{code}!long\n" for n, code in enumerate(("I", "P", "NQ", "D", "H", "S")))
    assert adapter("loadleveler").count_listed(reply(listing)) == 2


def test_a_job_of_another_schedd_with_the_same_number_is_not_ours(bench):
    job = bench.job().ref("a.7")
    bench.site.replace("llq", "echo 'b.7.0!theirs!R!main'")
    assert bench.status(job).state is State.MISSING
    bench.site.replace("llq", f"echo 'a.7.0!{job.name}!I!main'; echo 'b.7.0!theirs!R!main'")
    assert bench.status(job).state is State.QUEUED


def test_a_reply_that_counts_steps():
    said = 'llsubmit: The job "a.b.12" with 2 job steps has been submitted.\n'
    assert adapter("loadleveler").parse_submit(reply(stderr=said)) == "a.b.12"


def test_recorded_session():
    system = adapter("loadleveler")
    _, submitted, nothing, table = recorded("loadleveler-transcript.txt").split("$ ")
    assert system.parse_submit(reply(submitted)) == "node-d.16247"
    assert not system.parse_status(reply(nothing))
    # The default table has no names, and must not pass for an empty listing.
    with pytest.raises(BatchError):
        system.parse_status(reply(table))
