"""One result stands, whichever of a job's two attempts ends first, and however it ends."""

import pytest

from dirac_wms.core.errors import NotFound, StaleAttempt
from tests.support.services import ANA, OPERATOR, select
from tests.support.speculation import OVERTAKEN, Tail, row_of, said


def spent(world, job):
    row = row_of(world, job)
    return row.failures, row.losses, row.interruptions


def log(world, job, attempt=0):
    return world.wms.outputs.log(ANA, job, "stdout", attempt)["data"]


def both(tail, winner):
    return (tail.first, tail.other) if winner == 1 else (tail.other, tail.first)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("winner", [1, 2])
def test_the_first_of_two_attempts_to_succeed_stands(world, winner, together):
    tail = Tail(world).doubled()
    job, (quick, slow), loser = tail.job, both(tail, winner), 3 - winner
    tail.wait(10)
    quick.end(job, send=False, files=said("winner"), wall_seconds=7)
    if together:
        slow.end(job, send=False, files=said("loser"), wall_seconds=33)
        world.wms.match_maker.sync([quick.call(), slow.call()])
    else:
        quick.sync()
        assert slow.id in world.news[-1].pilots
        assert slow.sync()["stop"] == [(job, loser)]
        with pytest.raises(StaleAttempt):
            world.wms.transfers.check_upload(slow.claim(job), "output")
        world.restart()
        slow.end(job, files=said("loser"), wall_seconds=33)
    status = world.status(job)
    assert (status["Status"], status["MinorStatus"]) == ("Outputready", "Finished")
    assert (status["Attempts"], status.get("Attempt", 2)) == (2, winner)
    assert status["Site"] == ("A/ce", "B/ce")[winner - 1]
    assert world.state(tail.parent) == "Outputready"
    assert world.files(job) == {"output": b"winner's output", "stdout": b"winner", "stderr": b""}
    assert [log(world, job, number) for number in (0, winner, loser)] == [b"winner", b"winner", b"loser"]
    with pytest.raises(NotFound, match="has no attempt 3"):
        log(world, job, 3)
    assert world.wms.monitoring.parameters(select(job)).items[0]["Parameters"]["Attempt"] == winner
    shown = world.wms.monitoring.attempts(ANA, job)
    assert [each.get("Speculative") for each in shown] == [None, True]
    assert (shown[loser - 1]["Outcome"], shown[loser - 1]["Reason"]) == ("overtaken", OVERTAKEN)
    total = world.wms.accounting.report(OPERATOR)["Total"]
    assert (total["Jobs"], total["Attempts"], total["Failures"], total["Losses"]) == (4, 5, 0, 0)
    assert total["WastedCoreSeconds"] == pytest.approx(33)
