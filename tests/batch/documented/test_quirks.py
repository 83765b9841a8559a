"""The adapters that have stand-ins, against the ways in which their systems mislead."""

import dataclasses

import msgspec
import pytest

from dirac_wms.agents.batch.base import JobRef, Load, State
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.settings import NodeType
from dirac_wms.core.errors import BadInput
from tests.batch.documented.bench import TYPES, adapter, example
from tests.batch.standins.site_folder import COMMANDS

pytestmark = pytest.mark.parametrize("kind", TYPES)


def commands(kind):
    return COMMANDS.get(kind, COMMANDS["lsf"])


def test_the_example_settings_are_accepted_by_the_system(bench, kind):
    bench.site.switch_on("full")
    for ce in example(kind):
        bench.system = open_system(msgspec.structs.replace(ce, environment=bench.site.environment))
        types = list(ce.node_types)[: bench.system.max_node_groups]
        groups = tuple({"type": name, "nodes": 1, "processes": 2} for name in types)
        job = bench.submit(cores=2 * len(groups) or 1, memory_mb=100, seconds=60, node_groups=groups)
        assert bench.status(job).state is State.QUEUED


@pytest.mark.parametrize("short_id", [False, True])
def test_banners_and_shortened_ids_lose_no_job(bench, short_id):
    for quirk in ("full", "banner", *["short_id"] * short_id):
        bench.site.switch_on(quirk)
    first, second = bench.submit(), bench.submit()
    found = bench.system.status([second, dataclasses.replace(first, batch_id="")])
    assert [(each.name, each.state) for each in found] == [
        (second.name, State.QUEUED),
        (first.name, State.QUEUED),
    ]
    bench.system.cancel([dataclasses.replace(first, batch_id=found[1].batch_id)])
    assert bench.ended(first).exit_code is None
    assert bench.status(second).state is State.QUEUED


def test_a_server_that_is_down_ends_no_job(bench):
    job = bench.running()
    bench.site.switch_on("down")
    for act in (bench.system.status, bench.system.cancel, lambda _: bench.system.load()):
        with pytest.raises(BatchError, match=r"(?i)cannot connect|is down"):
            act([job])
    with pytest.raises(Rejected):
        bench.submit()
    bench.site.switch_off("down")
    assert bench.status(job).state is State.RUNNING


def test_a_live_job_that_one_listing_omits_has_not_ended(bench):
    jobs = [bench.running(), bench.running()]
    bench.site.switch_on("omit_once")
    assert [each.state for each in bench.system.status(jobs)] == [State.MISSING, State.RUNNING]
    assert [each.state for each in bench.system.status(jobs)] == [State.RUNNING, State.RUNNING]


def test_an_unknown_state_counts_as_alive(bench):
    job = bench.running()
    bench.site.switch_on("state", "ZZ")
    assert bench.status(job).state is State.UNKNOWN


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_job_that_is_gone_spoils_no_poll_or_cancel(bench, forgotten):
    bench.site.switch_on("forget" if forgotten else "history")
    gone = bench.submit()
    bench.ended(gone)
    bench.system.cancel([gone])
    alive = bench.running()
    assert bench.system.status([gone, alive])[1].state is State.RUNNING
    bench.system.cancel([gone, alive])
    bench.ended(alive)


def test_a_cancelled_job_that_exits_with_0_is_no_success(bench):
    bench.site.switch_on("history")
    job = bench.running("trap 'exit 0' INT TERM")
    bench.system.cancel([job])
    assert bench.ended(job).exit_code is None
    assert bench.site.job(job.name)["status"] == 0


def test_a_broken_connection_leaves_a_submission_uncertain(bench, kind):
    bench.site.replace(commands(kind)[0], "echo 'Premature end of message' >&2; exit 1")
    with pytest.raises(Uncertain, match="Premature end"):
        bench.submit()


def test_a_refusal_is_in_the_systems_words(bench):
    bench.configure(queue="nowhere")
    with pytest.raises(Rejected, match=r"(?i)unknown (queue|class)|no such queue|not valid"):
        bench.submit()
    bench.configure(directives=["bogus = 1" if bench.kind == "loadleveler" else "-bogus 1"])
    with pytest.raises(Rejected, match="bogus"):
        bench.submit()
    assert not bench.site.server.jobs()


def test_ten_thousand_jobs_take_one_command(bench, kind):
    job = bench.running()
    others = [JobRef(name=f"other{n}", folder=job.folder, batch_id=str(5000 + n)) for n in range(10_000)]
    before = len(bench.site.calls())
    states = [each.state for each in bench.system.status([*others, job])]
    assert states == [State.MISSING] * 10_000 + [State.RUNNING]
    call, *more = bench.site.calls()[before:]
    assert len(call) < 20
    # PBS is then asked for the absent ones by id, since it may have moved them to another server.
    assert len(more) == (20 if kind in ("pbs", "torque") else 0)


def test_load_counts_the_queues_waiting_jobs_and_the_cpus_in_service(bench, kind):
    assert bench.system.count_queued() == 0
    bench.running()
    bench.site.switch_on("full")
    bench.submit()
    bench.configure(queue="short")
    bench.submit()
    job, load = bench.submit(), Load(3, 0) if kind == "bqs" else Load(2, 16)
    assert bench.system.load() == load
    before = len(bench.site.calls())
    bench.status(job)
    assert bench.system.load() == load
    # PBS can't list everyone's jobs cheaply, and the example of `custom` has a command for the count.
    assert len(bench.site.calls()) - before == (2 if kind in ("pbs", "torque", "custom") else 1)


def test_no_folder_or_script_line_becomes_a_directive(bench):
    lines = "#PBS -q long\n#BSUB -q long\n#BQS -q long\n  #@ class = long\n# @ queue\nit's"
    bench.configure(setup=lines.removesuffix("it's"))
    job = bench.submit(f"cat <<'END'\n{lines}\nEND\npwd", parent=f"a b:%J $(touch x)\n{lines}")
    bench.ended(job)
    assert bench.system.fetch_log(job) == f"{lines}\n{job.folder}\n"
    understood = bench.site.job(job.name)
    assert "long" not in understood["options"].values()
    assert understood.get("steps", 1) == 1


def test_the_job_inherits_no_variable(bench, monkeypatch):
    monkeypatch.setenv("AGENTS_SECRET", "hunter2")
    job = bench.submit("env")
    bench.ended(job)
    log = bench.system.fetch_log(job)
    assert "PATH=" in log
    assert "hunter2" not in log


@pytest.mark.parametrize(
    "settings",
    [
        {"queue": "main -V"},
        {"queue": "-V"},
        {"account": "a;touch x"},
        {"account": "$(jobid)"},
        {"directives": ["comment = a \\"]},
        {"directives": ["#PBS -q long"]},
        {"node_types": {"a": NodeType(nodes=1, cores=1, selector='x"] -q "long')}},
        {"node_types": {"a\nb": NodeType(nodes=1, cores=1)}},
    ],
)
def test_a_setting_that_could_become_more_is_refused(kind, settings):
    with pytest.raises(BadInput, match=f"CE {kind}: .*(one word|directive|selector like)"):
        adapter(kind, **settings)
