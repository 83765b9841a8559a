"""One result stands, whichever of a job's two attempts ends first, and however it ends."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256

import pytest

from dirac_wms.core.errors import NotFound, StaleAttempt
from dirac_wms.db import tables
from dirac_wms.db.tables.live_tables import check_ins
from dirac_wms.services.control.commands import Hold, Kill, Modify, Reschedule, Resume, Suspend
from dirac_wms.services.matching.sites import SiteState
from dirac_wms.services.redo.mending import Wish
from dirac_wms.services.restore.recovery import void_leases
from tests.services.data.test_metadata import change, described
from tests.support.archive import delete
from tests.support.catalogue import store
from tests.support.services import ANA, LEASE, OPERATOR, ScriptedPilot, inline, select
from tests.support.speculation import (
    OVERTAKEN,
    SPECULATING,
    SQLITE,
    USUAL,
    Tail,
    attempts_of,
    outcomes,
    row_of,
    said,
)


def spent(world, job):
    row = row_of(world, job)
    return row.failures, row.losses, row.interruptions


def log(world, job, attempt=0):
    return world.wms.outputs.log(ANA, job, "stdout", attempt)["data"]


def both(tail, winner):
    return (tail.first, tail.other) if winner == 1 else (tail.other, tail.first)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("winner", [1, 2])
@pytest.mark.same_sql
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


@pytest.mark.parametrize("winner", [1, 2])
@pytest.mark.same_sql
def test_only_the_winners_files_reach_the_catalogue_the_merge_and_the_archive(world, winner):
    world.put("/users/ana/in", metadata={"Run": 1})
    jdl = 'Parameters = 4; Merge = true; OutputData = "o.txt"; OutputPath = "/users/ana/made";'
    jdl += 'InputData = "/users/ana/in"; InheritMetadata = true; MergeOutputData = "o.txt";'
    tail = Tail(world, jdl, prepare=ScriptedPilot.inputs, data={"o.txt": b"a sibling's"}).doubled()
    job, (quick, slow) = tail.job, both(tail, winner)
    tail.other.inputs(job)
    stored = [store(slow, job, {"o.txt": b"lost"}), store(quick, job, {"o.txt": b"won"})]
    quick.end(job, files=said("winner"), stored=stored[1])
    slow.end(job, files=said("loser"), stored=stored[0])
    (made,) = [row for row in world.rows(tables.catalogue) if row.job_id == job]
    assert (made.attempt, made.sha256) == (winner, sha256(b"won").hexdigest())
    uses = {(row.number, row.direction) for row in world.rows(tables.lineage) if row.job_id == job}
    assert uses == {(1, "read"), (2, "read"), (winner, "made")}
    (merge,) = quick.take()
    given = {item["sha256"] for item in quick.inputs(merge) if "sha256" in item}
    assert made.sha256 in given
    assert given.isdisjoint(sha256(data).hexdigest() for data in (b"lost", b"loser", b"loser's output"))
    quick.end(merge)
    world.wms.duties = world.all_duties
    for _ in ("live", "archived"):
        line = world.wms.receipts.page(ANA, tail.parent, 0)["items"][0]
        assert (line["Attempt"], line["Site"]) == (winner, world.status(job)["Site"])
        assert world.wms.provenance.replay(ANA, job)["Assignment"]["attempt"] == winner
        past = world.wms.provenance._recipes().past
        assert past.share_state(job, past.run(merge, 1)).id == (job, winner)
        assert (log(world, job), log(world, job, 3 - winner)) == (b"winner", b"loser")
        assert world.wms.follow_log(ANA, job, "stdout", 0, 0).look()["data"] == b"winner"
        rows = world.wms.accounting.report(OPERATOR, ["outcome", "cause"])["Rows"]
        wasted = {(row["Outcome"], row["Cause"]): row["WastedCoreSeconds"] for row in rows}
        assert wasted == {("succeeded", ""): 0, ("overtaken", OVERTAKEN): pytest.approx(60)}
        delete(world, tail.parent)
        tail.wait(1)
        assert not world.rows(tables.jobs)


def test_two_servers_accept_one_of_two_results(world):
    tail = Tail(world, "Parameters = 12;", siblings=8, late=4)
    tail.wait(USUAL)
    servers = [world.wms]
    world.restart()
    world.settle()
    servers.append(world.wms)
    third = world.pilot(4, site="C")

    def at_once(*pilots):
        calls = [pilot.call() for pilot in pilots]
        with ThreadPoolExecutor(2) as pool:
            replies = pool.map(lambda wms, call: wms.match_maker.sync([call])[0], servers, calls)
        for pilot, call, reply in zip(pilots, calls, replies, strict=True):
            pilot.hear(call, reply)

    at_once(tail.other, third)
    doubled = sorted(job for pilot in (tail.other, third) for job, _ in pilot.held)
    assert doubled == tail.jobs[: len(doubled)] != []
    second = max(tail.other, third, key=lambda pilot: len(pilot.held))
    jobs = [job for job, _ in second.held]
    for job in jobs:
        tail.first.end(job, send=False, files=said("1"))
        second.end(job, send=False, files=said("2"))
    at_once(tail.first, second)
    for job in jobs:
        assert sorted(outcomes(world, job)) == ["overtaken", "succeeded"]
        winner = outcomes(world, job).index("succeeded") + 1
        assert world.files(job)["output"] == f"{winner}'s output".encode()


def fail(tail, pilot):
    pilot.end(tail.job, "failed", files=said("failure"), message="Exited with code 1")


def lose_upload(tail, pilot):
    pilot.end(tail.job, files={"output": {"sha256": "0" * 64}})


def fall_silent(tail, pilot):
    tail.world.pass_time(LEASE + 1, [each for each in (tail.first, tail.other) if each is not pilot])


def leave(tail, pilot):
    pilot.sync(leaving="it was told to")


def drain(tail, pilot):
    tail.world.wms.sites.set_state(OPERATOR, "A" if pilot is tail.first else "B", SiteState.BANNED, "", True)


def preempt(tail, pilot):
    tail.world.wms.policies.change(OPERATOR, {"Preempt": "RemoteUserCpu > 5"})
    tail.world.settle()
    used = {"memory_mb": 1, "cpu_seconds": 9, "wall_seconds": 9}
    pilot.sync(usage=[{"job": job, "attempt": number, **used} for job, number in pilot.held])


@pytest.mark.parametrize("survivor", [1, 2])
@pytest.mark.parametrize(
    ("mishap", "outcome"),
    [
        *((fail, "failed"), (lose_upload, "lost"), (fall_silent, "lost")),
        *((leave, "lost"), (drain, "evicted"), (preempt, "evicted")),
    ],
)
@pytest.mark.same_sql
def test_when_one_goes_wrong_the_other_goes_on_and_no_retry_is_spent(world, mishap, outcome, survivor):
    tail = Tail(world, "Parameters = 4; ShallowRetryCount = 0;").doubled()
    job, (going_on, ending) = tail.job, both(tail, survivor)
    mishap(tail, ending)
    world.check_books()
    assert outcomes(world, job)[:: 1 if survivor == 1 else -1] == [None, outcome]
    assert (world.state(job), spent(world, job)) == ("Running", (0, 0, 0))
    assert going_on.sync(free=False)["stop"] == []
    going_on.end(job, files=said("survivor"))
    assert world.files(job)["output"] == b"survivor's output" and log(world, job) == b"survivor"


def test_when_both_fail_one_retry_is_spent_and_the_next_attempt_has_a_new_number(world):
    tail = Tail(world, "Parameters = 4; RetryCount = 1;").doubled()
    fail(tail, tail.other)
    fail(tail, tail.first)
    assert spent(world, tail.job) == (1, 0, 0)
    assert world.wms.follow_log(ANA, tail.job, "stdout", 0, 0).look()["attempt"] == 3
    waited = world.wms.accounting.report(OPERATOR)["Total"]["WaitSeconds"]
    tail.wait(30)
    (again,) = tail.other.sync()["jobs"]
    assert again["attempt"] == 3
    fail(tail, tail.other)
    assert (world.state(tail.job), world.status(tail.job)["Attempts"]) == ("Failed", 3)
    assert world.wms.accounting.report(OPERATOR)["Total"]["WaitSeconds"] == pytest.approx(waited + 30)


@SQLITE
def test_a_second_attempt_that_has_not_started_takes_over_as_queued(world):
    tail = Tail(world).doubled(started=False)
    leave(tail, tail.first)
    assert (world.state(tail.job), world.status(tail.job)["Site"]) == ("Queued", "B/ce")
    assert attempts_of(world, tail.job)[1].started_at is None
    world.command(Hold, tail.parent)
    assert outcomes(world, tail.job) == ["lost", "stopped"]


@SQLITE
def test_a_lost_reply_brings_the_second_attempt_again(world):
    tail = Tail(world)
    tail.wait(USUAL)
    (lost,) = tail.other.sync(lose_reply=True)["jobs"]
    assert tail.other.sync()["jobs"] == [lost]
    tail.other.end(tail.job)
    assert outcomes(world, tail.job) == ["overtaken", "succeeded"]


@SQLITE
def test_a_kill_reaches_both_and_neither_result_stands(world):
    tail = Tail(world).doubled()
    world.command(Kill, tail.parent)
    assert {tail.first.id, tail.other.id} <= {pilot for news in world.news for pilot in news.pilots}
    for number, pilot in enumerate((tail.first, tail.other), 1):
        assert pilot.sync()["stop"] == [(tail.job, number)]
        pilot.end(tail.job, files=said("late"))
    assert outcomes(world, tail.job) == ["stopped", "stopped"] and "output" not in world.files(tail.job)
    world.command(Reschedule, tail.parent)
    world.settle()
    assert tail.other.sync()["jobs"][0]["attempt"] == 3


@SQLITE
def test_a_restore_ends_both_and_the_job_runs_again(world):
    tail = Tail(world).doubled()
    assert void_leases(world.wms.db, world.settings) == 1
    assert (outcomes(world, tail.job), world.state(tail.job)) == (["evicted", "evicted"], "Rescheduled")


def orders(pilot, **word):
    ((job, attempt),) = pilot.held
    reply = pilot.sync(free=False, live={"words": [{"job": job, "attempt": attempt, **word}]})
    return next(iter(reply.get("live", {}).get("orders", ())), {})


@SQLITE
def test_suspend_and_resume_reach_both_also_across_a_takeover(world):
    tail = Tail(world).doubled()
    world.command(Suspend, tail.job)
    assert orders(tail.first)["suspended"] and orders(tail.other)["suspended"]
    # The first had exited before it heard, and then can't store its output.
    tail.first.report(tail.job, "exited")
    tail.first.end(tail.job, "unavailable")
    assert world.state(tail.job) == "Suspended"
    world.command(Resume, tail.job)
    assert orders(tail.other, suspended=True)["suspended"] is False


@SQLITE
def test_suspending_takes_back_a_second_attempt_that_has_not_started(world):
    tail = Tail(world).doubled(started=False)
    world.command(Suspend, tail.job)
    tail.wait(USUAL)
    assert outcomes(world, tail.job) == [None, "stopped"] and not tail.other.take()


@pytest.mark.parametrize(
    ("kind", "options", "gets_one"),
    [
        (Hold, {}, False),
        (Modify, {"changes": {"BannedSites": '"B"'}}, False),
        (Modify, {"changes": {"Priority": "5"}}, True),
    ],
)
@SQLITE
def test_no_second_attempt_starts_against_what_was_asked_of_the_campaign(world, kind, options, gets_one):
    tail = Tail(world)
    tail.wait(USUAL)
    world.command(kind, tail.parent, **options)
    assert tail.other.take() == [], "the list of candidates was older than the command"
    tail.wait(10)
    assert bool(tail.other.take()) == gets_one


def test_each_attempt_has_its_own_live_log_and_status(world):
    tail = Tail(world).doubled()
    job, outputs = tail.job, world.wms.outputs
    for attempt, pilot, other in ((0, tail.first, tail.other), (2, tail.other, tail.first)):
        assert outputs.ask_for_logs(ANA, job, attempt) and not outputs.logs_arrived(job, attempt)
        assert pilot.sync()["peek"] and not other.sync()["peek"]
        pilot.report(job, "log", files={"stdout": inline(b"from %d" % pilot.id)})
        orders(pilot, telling={"serial": 1, "status": f"at {pilot.id}"})
        assert outputs.logs_arrived(job, attempt)
    assert (log(world, job), log(world, job, 2)) == (b"from %d" % tail.first.id, b"from %d" % tail.other.id)
    world.wms.follow_log(ANA, job, "stdout", 0, 0).look()
    assert orders(tail.first)["windows"] and not orders(tail.other)
    assert world.status(job)["ApplicationStatus"] == f"at {tail.first.id}"
    assert not orders(tail.other, check_ins=[{"ticket": 1, "barrier": "go", "message": ""}])
    assert not world.rows(check_ins)
    tail.other.end(job)
    assert world.status(job)["ApplicationStatus"] == f"at {tail.other.id}"


def test_status_why_and_the_history_show_both(world):
    tail = Tail(world, "Parameters = 6;", siblings=5)
    tail.wait(10 * USUAL)
    assert world.status(tail.parent)["SecondsLeft"] >= 5 * USUAL
    tail.doubled()
    words = "The payload is running. A second attempt, number 2, is running at B/ce"
    assert world.status(tail.job)["MinorStatus"] == words
    assert world.status(tail.parent)["SecondsLeft"] == pytest.approx(USUAL, rel=0.1)
    for job in (tail.job, tail.parent):
        (cause,) = world.wms.why.job(ANA, job)["Causes"]
        assert cause["Reason"].endswith("It has a second attempt at B") and "Command" not in cause
    tail.other.end(tail.job)
    steps = world.wms.monitoring.history(select(tail.job)).items
    assert [(step["Attempt"], step["MinorStatus"]) for step in steps[-7:]] == [
        (1, "The payload is running"),
        (2, f"A second attempt is leased to pilot {tail.other.id} on node{tail.other.id}"),
        (2, "The second attempt's payload is running"),
        (1, f"Attempt 1 has ended: {OVERTAKEN}"),
        (2, "Attempt 2 has taken over, and is running"),
        (2, "Storing the output"),
        (2, "Finished"),
    ]


@SQLITE
def test_a_second_attempt_whose_input_has_other_metadata_is_not_given_it(world):
    world.put("/users/ana/in", metadata={"Run": 1})
    jdl = 'Parameters = 4; InputData = "/users/ana/in"; OutputData = "o"; InheritMetadata = true;'
    tail = Tail(world, jdl, prepare=ScriptedPilot.inputs).doubled(started=False)
    change(world, ["/users/ana/in"], Run=2)
    assert "has changed since the job's other attempt began" in tail.other.inputs(tail.job)[-1]["name"]
    tail.first.end(tail.job, stored=store(tail.first, tail.job, {"o": b"x"}))
    (made,) = [row.name for row in world.rows(tables.catalogue) if row.job_id == tail.job]
    assert described(world, made) == {made: {"Run": 1}}


def mend(tail, is_for_all):
    wish = Wish(SPECULATING + 'Parameters = 4; Arguments = "mended";', is_for_all, {}, "")
    tail.world.wms.mender.mend(ANA, tail.parent, wish)


def redo(tail):
    tail.world.wms.redo.jobs(ANA, [tail.job], "Redone")


@pytest.mark.parametrize("send_back", [partial(mend, is_for_all=True), redo])
@SQLITE
def test_a_mend_and_a_redo_stop_both(world, send_back):
    tail = Tail(world).doubled()
    send_back(tail)
    for pilot in (tail.other, tail.first):
        pilot.end(tail.job, files=said("old"))
    assert (outcomes(world, tail.job), world.state(tail.job)) == (["stopped", "stopped"], "Waiting")
    assert tail.first.sync()["jobs"][0]["attempt"] == 3


@SQLITE
def test_a_subjob_that_runs_an_old_program_gets_no_second_attempt(world):
    tail = Tail(world)
    mend(tail, is_for_all=False)
    tail.wait(USUAL)
    assert tail.other.take() == []
