import json
from dataclasses import replace
from pathlib import Path

import pytest

from dirac_wms.agents.batch.base import State, new_name
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.core.errors import BadInput
from tests.batch.canned import Canned

BANNER = "[notice] Maintenance 24.12 - 26.12 on 300 nodes\n2026\n"


@pytest.fixture
def condor(tmp_path):
    return Canned(tmp_path, "htcondor")


def listing(*ads):
    named = [{"ClusterId": n + 1, "ProcId": 0, "JobBatchName": f"dw{n}", **ad} for n, ad in enumerate(ads)]
    return json.dumps(named, indent=1) + "\n"


def test_the_id_is_found_among_banners(condor):
    condor.answer("condor_submit", f"{BANNER}24.12 - 26.12\n17.0 - 17.0\n{BANNER}")
    assert condor.system().submit(condor.job()) == "17.0"
    condor.answer("condor_submit", BANNER)
    with pytest.raises(Uncertain):
        condor.system().submit(condor.job())


def test_states_are_read_among_banners(condor):
    paused = {"JobStatus": 5, "HoldReasonCode": 1, "HoldReason": "via condor_hold\n]"}
    ads = [{"JobStatus": 1}, {"JobStatus": 2}, {"JobStatus": 42}, {}, paused, {"JobStatus": 3, "ExitCode": 0}]
    condor.answer("condor_q", BANNER + listing(*ads) + BANNER)
    found = condor.system().status(condor.refs(*(f"{n}.0" for n in range(1, 8))))
    expected = "queued running unknown unknown queued running missing"
    assert [it.state.value for it in found] == expected.split()
    assert found[5].exit_code is None
    assert condor.calls() == ["condor_q"]


def test_a_poll_removes_the_jobs_that_are_held_for_a_failure(condor):
    condor.answer("condor_q", listing(*[{"JobStatus": 5, "HoldReasonCode": 34, "HoldReason": "memory"}] * 3))
    condor.answer("condor_rm")
    found = condor.system().status(condor.refs("1.0", "2.0", "3.0"))
    assert {(it.state, it.reason) for it in found} == {(State.ENDED, "held: memory")}
    assert condor.calls() == ["condor_q", "condor_q", "condor_rm"]


def test_an_empty_queue_prints_only_the_banner(condor):
    condor.answer("condor_q", BANNER)
    assert condor.system().status(condor.refs("1.0"))[0].state is State.MISSING


@pytest.mark.parametrize(
    "answer",
    [
        {"stderr": "-- Failed to fetch ads from: <127.0.0.1:9618>", "code": 1},
        {"stdout": listing({"JobStatus": 2}), "code": 1},
        {"stdout": listing({"JobStatus": 2}, {"JobStatus": 2})[:-20]},
        {"stdout": "[\n"},
        {"stdout": '[\n{"JobStatus": 2}\n]'},
    ],
)
def test_a_failed_poll_is_not_an_empty_queue(condor, answer):
    condor.answer("condor_q", **answer)
    with pytest.raises(BatchError, match="condor_q"):
        condor.system().status(condor.refs("1.0"))


def test_ten_thousand_jobs_take_one_command(condor):
    condor.answer("condor_q", listing(*[{"JobStatus": 2}] * 10_000))
    found = condor.system().status(condor.refs(*(f"{n}.0" for n in range(1, 10_001))))
    assert {it.state for it in found} == {State.RUNNING}
    assert condor.calls() == ["condor_q"]


def test_a_job_that_names_no_memory_or_disk_asks_for_some_for_each_core(condor):
    preview = condor.system().preview(condor.job(cores=4))
    assert "request_memory = 8000M\n" in preview and "request_disk = 16000M\n" in preview
    assert "request_disk" not in condor.system(mode="direct").preview(condor.job())


def test_a_schedd_that_flocks_is_not_judged_by_its_own_pool(condor):
    refused = {"JobStatus": 1, "JobBatchName": new_name(), "AutoClusterId": 1}
    condor.answer("condor_q", listing({**refused, "LastRejMatchReason": "no match found"}))
    condor.answer("condor_config_val", "other.pool\n")
    system = condor.system()
    (found,) = system.status([replace(condor.refs("1.0")[0], name=refused["JobBatchName"])])
    assert (found.state, found.stuck, system.largest_node()) == (State.QUEUED, False, None)
    assert "condor_status" not in condor.calls()


def test_a_refused_removal_is_an_error(condor):
    condor.answer("condor_q", listing({"JobStatus": 2}, {"JobStatus": 2}))
    condor.answer("condor_rm", stderr="Job 1.0 not found\nPermission denied to remove job 2.0\n", code=1)
    with pytest.raises(BatchError, match="Permission denied"):
        condor.system().cancel(condor.refs("1.0", "2.0"))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            "005 (012.000.000) 2026-01-02 03:04:05 Job terminated.\n\t(0) Abnormal termination (signal 9)",
            "ended",
        ),
        ("012 (012.000.000) 01/02 03:04:05 Job was held.\n\tvia condor_hold\n\tCode 1 Subcode 0", "queued"),
        ("012 (012.000.000) 01/02 03:04:05 Job was held.\n\tover memory\n\tCode 34 Subcode 0", "ended"),
        ("099 (012.000.000) 2026-01-02 03:04:05 Something new", None),
        ("half of a record", None),
    ],
)
def test_events(condor, record, expected):
    event = condor.system().parse_event(record)
    assert (event and (event.state.value, event.batch_id, event.exit_code)) == (
        expected and (expected, "12.0", None)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"queue": 'a" || "b'},
        {"account": "$ENV(HOME)"},
        {"directives": ["queue 100"]},
        {"directives": ["Queue = 100"]},
        {"directives": ["include command : true"]},
        {"directives": ["priority = 1 \\"]},
        {"options": {"queue_attribute": "A\nqueue"}},
        {"options": {"transfer_files": True}, "mode": "direct"},
    ],
)
def test_a_setting_cannot_become_another_statement(condor, settings):
    with pytest.raises(BadInput):
        condor.system(**settings)


def test_paths_that_htcondor_would_misread_are_refused(condor):
    condor.answer("condor_submit", "1.0 - 1.0\n")
    for system, job in [
        (condor.system(), condor.job(files=(Path("a, b"),))),
        (condor.system(), condor.job(folder=condor.folder / "$(x)")),
        (condor.system(event_log=f"{condor.folder}/a\nqueue"), condor.job()),
    ]:
        with pytest.raises(Rejected, match="HTCondor"):
            system.submit(job)
    assert condor.calls() == []


def test_with_an_account_map_there_is_no_log_and_one_listing_gives_the_queues_length(condor):
    idle = {"JobStatus": 1, "JobBatchName": new_name()}
    condor.answer("condor_q", listing(idle, {"JobStatus": 2}, {"JobStatus": 5, "HoldReasonCode": 1}))
    system = condor.system(total_cpus=10, mode="direct", account_map="map")
    system.status(condor.refs("1.0"))
    assert (system.events(), system.load().queued, condor.calls()) == (None, 1, ["condor_q"])
