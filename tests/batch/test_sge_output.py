import pytest

from dirac_wms.agents.batch.base import State
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.settings import NodeType
from dirac_wms.core.errors import BadInput
from tests.batch.canned import Canned

BANNER = "<<< Your job 5 may wait: maintenance on 300 nodes >>>\n2026\n"


@pytest.fixture
def sge(tmp_path):
    return Canned(tmp_path, "sge")


def listing(*states):
    jobs = "".join(
        f"<job_list><JB_job_number>{n}</JB_job_number><JB_name>dw{n - 1}</JB_name>"
        f"<state>{it}</state></job_list>\n"
        for n, it in enumerate(states, 1)
    )
    return f"<?xml version='1.0'?>\n<job_info>\n<queue_info/>\n<job_info>{jobs}</job_info>\n</job_info>\n"


def record(failed, code, task="NONE"):
    return (
        f"main:node:users:ann:dw1:7:sge:0:1:2:3:{failed}:{code}:{'0:' * 18}"
        f"NONE:defaultdepartment:smp:2:0:0.1:0.0:0.0:-pe smp 2:0.0:{task}:0.0:0:0"
    )


def test_the_id_is_found_among_banners(sge):
    sge.answer("qsub", f'{BANNER}Your job 17 ("dw1") has been submitted\n{BANNER}')
    assert sge.system().submit(sge.job()) == "17"


def test_a_lost_reply_is_not_a_rejection(sge):
    sge.answer("qsub", stderr="Unable to run job: failed receiving gdi request response for mid=1", code=1)
    with pytest.raises(Uncertain):
        sge.system().submit(sge.job())


def test_states_are_read_among_banners(sge):
    sge.answer("qstat", BANNER + listing("qw", "hqw", "Rq", "r", "t", "dr", "S", "Rr", "X", "") + BANNER)
    found = sge.system().status(sge.refs(*map(str, range(1, 12))))
    assert [it.state.value for it in found] == ["queued"] * 3 + ["running"] * 5 + ["unknown"] * 2 + [
        "missing"
    ]


@pytest.mark.parametrize(
    "answer",
    [
        {"stderr": "error: commlib error: got select error (Connection refused)", "code": 1},
        {"stdout": "<?xml version='1.0'?>\n<comm_error><AN_text>no qmaster</AN_text></comm_error>"},
        {"stdout": listing("r")[:-13]},
        {"stdout": BANNER},
        {},
    ],
)
def test_a_failed_poll_is_not_an_empty_queue(sge, answer):
    sge.answer("qstat", **answer)
    with pytest.raises(BatchError, match="qstat"):
        sge.system().status(sge.refs("1"))


@pytest.mark.parametrize(
    ("letters", "calls"), [("r", ["qstat"]), ("Eqw", ["qstat", "qstat", "qstat", "qdel"])]
)
def test_the_commands_of_a_poll_do_not_grow_with_the_jobs(sge, letters, calls):
    sge.answer("qstat", listing(*[letters] * 10_000))
    sge.answer("qdel")
    found = sge.system().status(sge.refs(*map(str, range(1, 10_001))))
    assert sge.calls() == calls
    # Only those that were deleted have ended.
    assert sum(it.state is State.ENDED for it in found) == (500 if letters == "Eqw" else 0)


def test_accounting_gives_only_true_ends(sge):
    parse = sge.system().parse_event
    assert [parse(record(*it)).exit_code for it in [(0, 3), (0, 143), (100, 0), (37, 137)]] == [
        3,
        *[None] * 3,
    ]
    for other in (record(25, 99), record(28, 0), record(0, 0, task="1.node"), "# Version: 8.1.9", ""):
        assert parse(other) is None


@pytest.mark.parametrize(
    "settings",
    [
        {"queue": "main -V"},
        {"account": "-V"},
        {"directives": ["-t 1-4"]},
        {"directives": ["-p -5 -N mine"]},
        {"shell": "/bin/sh -V"},
        {"node_types": {"big": NodeType(nodes=1, cores=1, selector="a=1 -V")}},
        {"options": {"parallel_environment": "smp 1 -V"}},
        {"options": {"node_environment": "mpi\n"}},
    ],
)
def test_a_setting_cannot_become_another_option(sge, settings):
    with pytest.raises(BadInput):
        sge.system(**settings)


def test_node_groups_need_their_parallel_environment(sge):
    group = {"type": "", "nodes": 2, "processes": 4}
    plain, able = sge.system(), sge.system(options={"node_environment": "mpi"})
    assert (plain.max_node_groups, able.max_node_groups) == (0, 1)
    for system, groups in [(plain, (group,)), (able, (group, group))]:
        with pytest.raises(Rejected, match="one group"):
            system.preview(sge.job(node_groups=groups))


def test_a_poll_checks_few_of_the_waiting_jobs_and_none_twice(sge):
    sge.answer("qstat", listing(*["qw"] * 5))
    sge.answer("qalter", "Job 1 cannot run in PE\nverification: no suitable queues\n", code=1)
    system, refs = sge.system(), sge.refs(*"12345")
    assert [sum(it.stuck for it in system.status(refs)) for _ in range(4)] == [0, 3, 5, 5]
    assert sge.calls().count("qalter") == 5


def test_a_check_that_fails_does_not_fail_the_poll(sge, monkeypatch):
    sge.answer("qstat", listing("qw", "r"))
    system, refs = sge.system(), sge.refs("1", "2")
    run = system.runner.run

    def slow_qalter(words, **options):
        if words[0] == "qalter":
            raise Uncertain("qalter gave no answer in 60 s")
        return run(words, **options)

    monkeypatch.setattr(system.runner, "run", slow_qalter)
    for _ in range(3):
        assert [it.state for it in system.status(refs)] == [State.QUEUED, State.RUNNING]


def test_a_failed_job_that_cannot_be_deleted_does_not_fail_the_poll(sge):
    sge.answer("qstat", listing("Eqw", "r"))
    sge.answer("qdel", "ann - you do not have the necessary privileges to delete the job", code=1)
    found = sge.system().status(sge.refs("1", "2"))
    assert [(it.state, it.stuck) for it in found] == [(State.QUEUED, True), (State.RUNNING, False)]


def test_queues_on_one_host_share_its_slots(sge):
    instances = "".join(
        f"<Queue-List><name>{name}</name><qtype>{kind}</qtype><slots_total>8</slots_total>"
        f"<state>{state}</state></Queue-List>"
        for name, kind, state in [("a@x", "BP", ""), ("b@x", "B", "a"), ("a@y", "B", "au"), ("c@z", "I", "")]
    )
    sge.answer("qstat", f"<job_info>{instances}</job_info>")
    assert sge.system().count_cpus() == 8


def test_one_listing_gives_the_status_and_the_queues_length(sge):
    sge.answer("qstat", listing("qw", "hqw", "r", "qw"))
    system = sge.system(total_cpus=10)
    system.status(sge.refs("1"))
    assert (system.load().queued, sge.calls()) == (2, ["qstat"])


@pytest.mark.parametrize(("cores", "gpus"), [(6, 1), (3, 2), (12, 2), (48, 1), (4, 4)])
def test_the_slots_parts_of_a_gpu_fit_on_a_host_with_just_that_many(sge, cores, gpus):
    script = sge.system(options={"gpus_per_slot": True}).preview(sge.job(cores=cores, gpus=gpus))
    assert gpus - 0.01 < cores * float(script.partition("-l gpu=")[2].split()[0]) <= gpus
