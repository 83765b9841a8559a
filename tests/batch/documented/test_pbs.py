"""PBS Pro and Torque."""

from dataclasses import replace

import pytest

from dirac_wms.agents.batch.base import Load, State, Status
from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.pbs import qstat
from dirac_wms.core.errors import BadInput
from tests.batch.canned import Canned
from tests.batch.documented.bench import GROUPS, NODE_TYPES, adapter, recorded, reply

both = pytest.mark.parametrize("kind", ["pbs", "torque"])


@pytest.mark.parametrize(
    ("kind", "resources"),
    [
        ("pbs", {"select": "1:ncpus=4:mem=3000mb:ngpus=2"}),
        ("torque", {"nodes": "1:ppn=4:gpus=2", "mem": "3000mb"}),
    ],
)
def test_resources_reach_the_system(bench, resources):
    bench.configure(queue="long", account="physics", directives=["-p 5"])
    job = bench.understood(cores=4, memory_mb=3000, gpus=2, seconds=360_061)
    assert job["resources"] == resources | {"walltime": "100:01:01"}
    assert {"-q": "long", "-A": "physics", "-p": "5", "-r": "n"}.items() <= job["options"].items()


@pytest.mark.parametrize(
    ("kind", "resources"),
    [
        (
            "pbs",
            {
                "select": "2:ncpus=4:mpiprocs=4:mem=10mb:fast=true+4:ncpus=8:mpiprocs=8:mem=10mb:bigmem=true",
                "place": "scatter",
            },
        ),
        ("torque", {"nodes": "2:ppn=4:fast+4:ppn=8:bigmem", "mem": "60mb"}),
    ],
)
def test_node_groups_reach_the_system(bench, resources):
    bench.configure(node_types=NODE_TYPES)
    assert bench.understood(cores=40, memory_mb=10, node_groups=GROUPS)["resources"] == resources


@both
def test_the_sites_directive_replaces_ours(bench, kind):
    bench.configure(queue="main", directives=["-l cput=10,walltime=600 -qlong"])
    script = bench.system.preview(bench.job(seconds=60))
    assert (script.count("walltime"), script.count("-q"), script.count("#PBS -l")) == (1, 1, 2)
    with pytest.raises(BadInput, match="can't hold -N"):
        adapter(kind, directives=["-m n -N mine"])


@both
def test_exit_codes_and_causes(bench):
    bench.site.switch_on("history")
    assert bench.ended(bench.submit("exit 0")).exit_code == 0
    assert bench.ended(bench.submit("exit 3")).exit_code == 3
    killed = bench.ended(bench.submit("kill -9 $$"))
    assert (killed.exit_code, killed.reason) == (None, "exit status 265: signal 9")
    bench.site.switch_on("time_is_up")
    late = bench.ended(bench.submit("sleep 600"))
    assert late.exit_code is None
    assert "wall time" in late.reason


@pytest.mark.parametrize("kind", ["pbs"])
def test_a_server_without_history_is_never_asked_for_it(bench):
    assert bench.ended(bench.submit()).state is State.MISSING
    assert not any("-x" in call for call in bench.site.calls())


@pytest.mark.parametrize(
    ("kind", "added"),
    [("pbs", '-u "$(id -un)"'), ("pbs", "-F json"), ("torque", "-x")],
    ids=["table", "json", "xml"],
)
def test_a_listing_in_another_format_is_a_failed_poll(bench, added):
    job = bench.running()
    (bench.site.folder / "bin" / "qstat").rename(bench.site.folder / "bin" / "real")
    bench.site.replace("qstat", f'exec real {added} "$@"')
    with pytest.raises(BatchError, match="unknown format"):
        bench.status(job)


@both
def test_a_queue_that_is_not_there_is_named(bench):
    bench.configure(queue="mian")
    with pytest.raises(BatchError, match="no queue mian"):
        bench.system.check_access()


@pytest.mark.parametrize(
    ("stdout", "code", "expected"),
    [
        ("2024\n2024.12\n7.head\n30\n", 0, "7.head"),
        ("Budget: 93\n7\n", 0, "7"),
        ("2024\n7\n", 0, None),
        ("2024\n", 1, None),
    ],
)
def test_an_id_is_taken_only_when_it_is_certain(stdout, code, expected):
    assert adapter("pbs").parse_submit(reply(stdout, code=code)) == expected


def test_a_login_banner_does_not_spoil_an_unknown_id():
    system = adapter("pbs")
    assert not system.parse_status(reply(stderr="Welcome\nqstat: Unknown Job Id 7.head\n", code=153))
    with pytest.raises(BatchError):
        system.parse_status(reply(stderr="qstat: End of File\nqstat: Unknown Job Id 7.head\n", code=153))


def test_a_moved_job_is_alive():
    (status,) = adapter("pbs").parse_status(reply("Job Id: 7.head\n    job_state = M\n"))
    assert status.state is State.UNKNOWN


def test_a_long_queue_name_is_found_though_cut_short():
    table = "a_very_long_nam*   --   --   300:00:0  --   3  1234  20   E R\na  --  --  --  --  1  5 --  D S\n"
    assert [qstat.waiting(table, name) for name in ("a_very_long_name_indeed", "a", "")] == [1234, 5, 1239]


def test_recorded_pbs_pro():
    listing = recorded("pbspro-qstat-f.txt")
    assert [
        (each.batch_id, each.name, each.state) for each in adapter("pbs").parse_status(reply(listing))
    ] == [
        ("68350.mycluster", "cell-Qnormal", State.QUEUED),
        ("69302.mycluster", "Cu-dbp", State.QUEUED),
        ("69301.mycluster", "Cu-dbp", State.RUNNING),
    ]
    assert dict(qstat.records("Job Id", listing))["68350.mycluster"]["Error_Path"].endswith(
        "test/testjob.err"
    )


def test_recorded_torque():
    listing = recorded("torque-qstat-f-raw-newlines.txt") + recorded("torque-qstat-f-running.txt")
    ended, running = adapter("torque").parse_status(reply(listing))
    assert ended == Status(State.ENDED, "543984", "job_543984", "exit status 271: signal 15")
    assert (running.state, running.batch_id) == (State.RUNNING, "55755440.seer.t1.site.example")


@both
def test_a_held_job_says_so_with_no_comment(kind):
    status = adapter(kind)._status("7.server", {"Job_Name": "a", "job_state": "H"})
    assert (status.state, status.reason, status.stuck) == (State.QUEUED, "held", True)


@pytest.mark.parametrize("kind", ["pbs"])
def test_a_job_that_can_never_run_is_stuck(bench):
    bench.site.switch_on("full")
    job, lack = bench.submit(), "Insufficient amount of resource: ncpus (R: 64 A: 8 T: 12)"
    for comment, stuck in [(f"Not Running: {lack}", False), (f"Can Never Run: {lack}", True)]:
        bench.site.switch_on("comment", comment)
        status = bench.status(job)
        assert (status.state, status.reason, status.stuck) == (State.QUEUED, comment, stuck)


@both
def test_strangers_jobs_count_only_if_they_wait_for_cpus(bench):
    for quirk, value in [("full", ""), ("strangers", "Queued:2 Held:990 Waiting:990")]:
        bench.site.switch_on(quirk, value)
    bench.submit()
    assert bench.system.load() == Load(3, 16)
    # Six of sixteen CPUs are idle, so it is a limit that keeps these back.
    bench.site.switch_on("strangers", "Queued:990")
    assert bench.system.load() == Load(1, 16)
    bench.site.switch_on("busy")
    bench.configure()
    assert bench.system.load() == Load(991, 16)


@both
def test_a_routing_queue_is_as_long_as_its_destinations(bench):
    bench.site.switch_on("full")
    bench.configure(directives=["-q route"])
    assert [bench.understood(seconds=it)["options"]["-q"] for it in (60, 9000)] == ["short", "main"]
    assert bench.system.count_queued() == 2


@both
def test_the_limits_are_the_queues_or_else_the_servers(bench):
    hours = {}
    for queue in ("", "short", "long", "route"):
        bench.configure(queue=queue)
        hours[queue] = bench.system.longest_seconds() / 3600
    assert hours == {"": 48, "short": 2, "long": 200, "route": 48}
    assert bench.system.largest_node() == {"cores": 12, "memory_mb": 65536, "disk_mb": 0, "gpus": 2}
    bench.configure(queue="short")
    assert bench.system.largest_node() == {"cores": 4, "memory_mb": 65536, "disk_mb": 0, "gpus": 0}


@pytest.mark.parametrize(
    ("queue", "node", "cpus"),
    [
        ("", "queue = main", 4),
        ("", "queue = other", 8),
        ("default_chunk.Qlist = small", "resources_available.Qlist = tiny,small", 4),
        ("resources_default.neednodes = small", "properties = small", 4),
        ("resources_default.neednodes = absent", "properties = small", 12),
    ],
)
def test_only_the_queues_own_nodes_count(tmp_path, queue, node, cpus):
    canned = Canned(tmp_path, "pbs")
    canned.answer("qstat", f"Queue: main\n    {queue}\n")
    canned.answer("pbsnodes", f"a\n     np = 4\n     {node}\n\nb\n     np = 8\n")
    assert canned.system(queue="main").count_cpus() == cpus


@both
def test_a_job_at_another_server_is_followed(bench):
    for quirk in ("moved", "history"):
        bench.site.switch_on(quirk)
    job = bench.running()
    # One with no id has the whole server listed.
    lost = replace(job, name="dwlost", batch_id="")
    assert [each.state for each in bench.system.status([job, lost])] == [State.RUNNING, State.MISSING]
    bench.system.cancel([job])
    assert bench.ended(job).state is State.ENDED
