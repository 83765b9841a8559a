"""The reports that only a CE in direct mode makes."""

from tests.support.services import TRUE


def test_a_refused_job_outwaits_the_pause_and_spends_no_retry(world):
    job, pilot = world.submit(TRUE + "RetryCount = 0; ShallowRetryCount = 0;"), world.pilot()
    for pause, delay in ((1, 6), (1, 12), (300, 2416)):
        assert pilot.take() == [job]
        pilot.report(job, "ended", outcome="refused", message="Too much memory", pause_seconds=pause)
        pilot.sync(free=False)
        world.pass_time(delay - 1)
        assert (world.state(job), world.status(job)["MinorStatus"]) == ("Rescheduled", "Too much memory")
        world.pass_time(1)
        assert world.state(job) == "Waiting"
        pilot = world.pilot()


def test_a_job_shows_what_holds_it_in_the_local_queue(world):
    job, pilot = world.submit(), world.pilot()
    pilot.take()
    pilot.report(job, "submitted", batch_id="41", message="it is held")
    pilot.sync(free=False)
    assert world.status(job)["MinorStatus"] == "In the local queue as 41: it is held"
