"""Attempts that found storage unavailable."""

from dirac_wms.core.retry import MAX_INTERRUPTIONS, Spent, outage_seconds
from tests.services.accounting.test_accounting import report
from tests.support.services import OPERATOR, TRUE

WORDS = "Can't store a: storage element far is full"


def test_the_pause_doubles_up_to_a_limit_and_outlasts_a_weekend():
    pauses = [outage_seconds(Spent(interruptions=count + 1)) for count in range(MAX_INTERRUPTIONS)]
    assert (pauses[:3], max(pauses), sum(pauses) // 86400) == ([4, 8, 16], 1800, 4)


def test_an_outage_is_charged_to_no_job_node_or_campaign(world):
    pilot = world.pilot(cores=24)
    parent = world.submit(TRUE + "Parameters = 24; RetryCount = 0; ShallowRetryCount = 0;")
    for pause in (4, 8):
        jobs = pilot.take()
        assert len(jobs) == 24
        for job in jobs:
            pilot.end(job, "unavailable", send=job == jobs[-1], message=WORDS, exit_code=0)
        world.pass_time(pause - 1, calling=[pilot])
        assert world.status(parent)["Subjobs"] == {"Rescheduled": 24}
        assert world.status(jobs[0])["MinorStatus"] == WORDS
        world.pass_time(1, calling=[pilot])
    assert not world.wms.quarantine.records(OPERATOR)
    pilot.run_all()
    assert world.state(parent) == "Outputready"
    total = report(world)["Total"]
    assert [total[name] for name in ("Jobs", "Attempts", "Failures", "Losses")] == [24, 72, 0, 48]


def test_a_job_whose_pilot_keeps_its_output_says_why(world):
    pilot, job = world.pilot(), world.submit()
    pilot.take()
    pilot.report(job, "exited", message=WORDS)
    pilot.sync(free=False)
    assert (world.state(job), world.status(job)["MinorStatus"].endswith(WORDS)) == ("Done", True)
    pilot.end(job)
    assert world.status(job)["MinorStatus"] == "Finished"
