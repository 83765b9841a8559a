import json
import logging
import re
import threading

from prometheus_client.parser import text_string_to_metric_families

from dirac_wms.api import metrics
from dirac_wms.cli.display import logs
from dirac_wms.core.errors import Unavailable
from dirac_wms.db.tables import queues
from dirac_wms.services import health
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.control.service import Hold
from dirac_wms.services.monitoring.job_log import JobLog
from tests.support.cluster import until
from tests.support.needs import ROOT
from tests.support.services import LEASE, TRUE


def scrape(source):
    """By name and label values."""
    families = text_string_to_metric_families(source.render().decode())
    return {
        (s.name.removeprefix("dirac_wms_"), *s.labels.values()): s.value for f in families for s in f.samples
    }


def test_the_figures_follow_the_jobs_and_name_no_user(world):
    world.submit(TRUE + "Parameters = 6;")
    world.command(Hold, world.submit(), reason="")
    pilot, silent = world.pilot(cores=3), world.pilot(site="B")
    good, bad, running = pilot.take()
    silent.start(*silent.take())
    pilot.end(good)
    pilot.end(bad, "failed")
    pilot.start(running)
    world.pass_time(1.5 * LEASE, calling=[pilot])
    found = scrape(metrics.Metrics(world.wms))
    expected = {
        ("jobs", "Waiting"): 3,
        ("jobs", "Running"): 1,
        ("jobs", "Held"): 1,
        ("jobs", "Failed"): 1,
        ("jobs", "Killed"): 0,
        ("jobs_waiting",): 3,
        ("jobs_leased",): 1,
        ("queues",): sum(queue.occupied for queue in world.rows(queues)),
        ("attempts_total", "succeeded"): 1,
        ("attempts_total", "failed"): 1,
        ("attempts_total", "lost"): 1,
        ("leases_lost_total",): 1,
        ("pilots", "A", "running"): 1,
        ("pilots", "B", "silent"): 1,
        ("database_up", "job"): 1,
        ("database_up", "provenance"): 1,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert found["match_seconds_count",] == pilot.sequence + silent.sequence
    assert 0 < found["longest_wait_seconds",] <= 1.5 * LEASE
    assert not {"ana", "users"} & {word for key in found for word in key}


def test_a_database_that_refuses_or_hangs_is_shown_as_down(world, monkeypatch):
    source, released, calls = metrics.Metrics(world.wms), threading.Event(), []

    def refuse(work):
        raise Unavailable("no")

    monkeypatch.setattr(world.wms.archive, "read", refuse)
    found = scrape(source)
    assert (found["database_up", "job"], found["database_up", "provenance"]) == (1, 0)
    monkeypatch.setattr(world.wms.archive, "read", lambda work: calls.append(released.wait()))
    monkeypatch.setattr(metrics, "_PATIENCE_SECONDS", 0.05)
    assert [scrape(source)["database_up", "provenance"] for _ in range(3)] == [0, 0, 0]
    released.set()
    assert len(until(lambda: calls, "the probe")) == 1


def test_a_costly_reading_is_used_again_for_a_while(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(health, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    probe = health.Probe(lambda: now.__setitem__(0, now[0] + 1) or now[0], reuse=50)
    assert probe.start().result() == 1
    now[0] = 50
    assert probe.start().result() == 1
    now[0] = 52
    assert probe.start().result() == 53


def test_a_failing_duty_is_counted(world):
    duty, source = world.wms.duties[0], metrics.Metrics(world.wms)
    duty.run_once = lambda: 1 / 0
    duty.start()
    until(lambda: scrape(source)["duty_failing", duty.name], "the failure")
    duty.stop()
    assert scrape(source)["duty_failures_total", duty.name] >= 1


def test_the_manual_and_the_alerts_name_the_metrics_that_exist(world):
    source = metrics.Metrics(world.wms)
    names = set(re.findall(r"^# TYPE (dirac_wms_\w+)", source.render().decode(), re.M))
    names = {name for name in names if not name.endswith("_created")} | {"dirac_wms_issuer_up"}
    assert set(re.findall(r"`(dirac_wms_\w+)", (ROOT / "docs/operators/operations.md").read_text())) == names
    alerts = (ROOT / "services/alerts.yaml").read_text().replace("_bucket", "")
    assert set() < set(re.findall(r"dirac_wms_\w+", alerts)) <= names


def test_each_change_of_a_job_is_one_json_line(world, caplog):
    assert JobLog(world.wms.db, ServerSettings()).duties == []
    world.submit()
    job_log = JobLog(world.wms.db, ServerSettings(log_format="json"))
    job, pilot = world.submit(), world.pilot(cores=2)
    pilot.take()
    pilot.end(job, "failed", message='two\n"lines"')
    world.submit(TRUE + "Parameters = 300;")
    with caplog.at_level(logging.INFO, "dirac_wms.services.job_log"):
        job_log.catch_up()
        caught_up = len(caplog.records)
        assert not job_log.run_once()
    assert len(caplog.records) == caught_up
    texts = [logs._Json().format(record) for record in caplog.records if hasattr(record, "job_id")]
    lines = [line for line in map(json.loads, texts) if line["job_id"] == job]
    assert [line["state"] for line in lines] == world.states(job)
    assert (lines[0]["attempt"], lines[-1]["attempt"], lines[-1]["time"]) == (
        0,
        1,
        "2027-01-15T08:00:00.000Z",
    )
    assert 'two\n"lines"' in lines[-1]["message"]
    assert "\n" not in "".join(texts)
