from tests.support.checkpoints import SAVING, save


def test_a_jobs_page_shows_its_last_checkpoint(world, ana):
    job, pilot = world.submit(SAVING), world.pilot()
    pilot.take()
    save(world, pilot.claim(job), b"state", 12, seconds=40_000.0)
    assert "Checkpoint 12 holds 11 hours of work. Attempt 1 saved it at" in ana.get(f"/jobs/{job}").text
