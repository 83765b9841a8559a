"""Following, suspending and a payload's own words, against the real services."""

import base64
import os

import pytest

from dirac_wms.api.longpoll.sync import _is_worth_sending
from dirac_wms.core.errors import BadInput, NotFound, NotPermitted
from dirac_wms.db import tables
from dirac_wms.db.tables import live_tables
from dirac_wms.pilot.staging.outputs import _cut
from dirac_wms.services.control.commands import Resume, Suspend
from dirac_wms.services.control.service import Kill
from dirac_wms.services.live.log_stream import OPEN_SECONDS
from dirac_wms.services.monitoring.follow_log import LAST_LOGS_SECONDS
from dirac_wms.wire.live import MAX_MEMBERS, MAX_PARAMETERS, MAX_WINDOWS, WINDOW_BYTES, once_obeyed
from dirac_wms.wire.messages import INLINE_BYTES
from tests.support.services import ANA, BOB, TRUE, inline


def running(world, jdl=TRUE):
    job, pilot = world.submit(jdl), world.pilot()
    pilot.take()
    pilot.start(job)
    return job, pilot


def say(pilot, job, attempt=1, **word):
    """The orders that answer this word, or None."""
    reply = pilot.sync(free=False, live={"words": [{"job": job, "attempt": attempt, **word}]})
    return next((each for each in reply.get("live", {}).get("orders", ()) if each["job"] == job), None)


def look(world, job, attempt=0, offset=0, stream="stdout", caller=ANA):
    return world.wms.follow_log(caller, job, stream, attempt, offset).look()


def send(pilot, job, window, offset, data):
    chunk = {"window": window["id"], "offset": offset, "data": base64.b64encode(data).decode()}
    return say(pilot, job, telling={"serial": 1, "chunks": [chunk]})


def test_orders_are_given_until_they_are_obeyed_and_only_to_a_pilot_that_can(world):
    job, pilot = running(world)
    assert say(pilot, job) is None
    assert world.command(Suspend, job) == {"changed": 1, "refused": []}
    assert world.state(job) == "Suspended"
    assert pilot.id in world.news[-1].pilots
    assert "live" not in pilot.sync(free=False)
    world.restart()
    assert pilot.sync(free=False, live={})["live"]["orders"][0]["suspended"]
    assert say(pilot, job, suspended=True) is None
    assert world.command(Suspend, job) == {"changed": 0, "refused": []}
    world.command(Resume, job)
    assert say(pilot, job, suspended=True)["suspended"] is False
    assert say(pilot, job) is None
    assert world.rows(tables.attempts)[0].orders is None
    assert world.states(job)[-3:] == ["Running", "Suspended", "Running"]


@pytest.mark.parametrize(("outcome", "state"), [("succeeded", "Outputready"), ("evicted", "Waiting")])
def test_a_payload_may_end_before_it_hears_of_its_suspension(world, outcome, state):
    job, pilot = running(world)
    world.command(Suspend, job)
    pilot.start(job)
    assert world.state(job) == "Suspended"
    pilot.end(job, outcome)
    assert world.command(Resume, job)["refused"][0]["Reason"] == f"it is {state}, so it can't be resumed"
    assert "live" not in pilot.sync(live={})
    assert "live" not in pilot.sync(live={})


def test_suspending_a_parent_covers_its_running_subjobs(world):
    parent, pilot = world.submit(TRUE + "Parameters = 3;"), world.pilot(cores=2)
    for job in pilot.take():
        pilot.start(job)
    assert world.command(Suspend, parent) == {"changed": 2, "refused": []}
    assert world.status(parent)["Subjobs"] == {"Waiting": 1, "Suspended": 2}
    assert len(pilot.sync(free=False, live={})["live"]["orders"]) == 2
    assert world.command(Resume, parent)["changed"] == 2
    assert "live" not in pilot.sync(free=False, live={})


def test_a_log_comes_once_through_repeats_a_restart_and_the_jobs_end(world):
    job, pilot = world.submit(), world.pilot()
    assert look(world, job).items() >= {"attempt": 1, "started": False, "ended": False}.items()
    pilot.take()
    pilot.start(job)
    assert look(world, job, 1)["data"] == b""
    first, _ = say(pilot, job)["windows"]
    for offset, data in ((0, b"one\n"), (0, b"one\n"), (4, b"two\n"), (100, b"out of turn")):
        assert send(pilot, job, first, offset, data)["heard"] == 1
    assert any(job in news.followed for news in world.news)
    world.restart()
    assert look(world, job, 1, 2).items() >= {"data": b"e\ntwo\n", "offset": 8}.items()
    pilot.end(job, files={"stdout": inline(b"one\ntwo\nthree\n")})
    assert look(world, job, 1, 8).items() >= {"data": b"three\n", "offset": 14, "ended": False}.items()
    assert look(world, job, 1, 14).items() >= {"data": b"", "ended": True, "status": "Outputready"}.items()
    world.pass_time(OPEN_SECONDS + 1)
    assert look(world, job)["data"] == b"one\ntwo\nthree\n"


def test_windows_are_bounded_and_go_soon_after_their_follower(world):
    job, pilot = running(world)
    look(world, job)
    first, second = say(pilot, job)["windows"]
    send(pilot, job, first, 0, bytes(WINDOW_BYTES + 1))
    assert world.rows(live_tables.log_chunks) == []
    send(pilot, job, first, 0, bytes(WINDOW_BYTES))
    send(pilot, job, second, WINDOW_BYTES, b"more")
    for _ in range(3):
        world.pass_time(OPEN_SECONDS * 0.6, [pilot])
        assert look(world, job, 1, WINDOW_BYTES - 1)["data"] == b"\0more"
    for block in range(2 * MAX_WINDOWS):
        world.now += 0.01
        look(world, job, 1, block * WINDOW_BYTES)
    ids = [window["id"] for window in say(pilot, job)["windows"]]
    assert len(ids) == len(world.rows(live_tables.log_windows)) == MAX_WINDOWS
    world.pass_time(OPEN_SECONDS + 1, [pilot])
    assert say(pilot, job, windows=ids)["windows"] == []
    assert world.rows(live_tables.log_windows) == world.rows(live_tables.log_chunks) == []
    assert world.rows(tables.attempts)[0].orders is None


def test_a_follower_reads_every_attempt_in_turn(world):
    job, pilot = running(world, TRUE + "RetryCount = 1;")
    pilot.end(job, "failed", files={"stderr": inline(b"first")})
    assert look(world, job, stream="stderr").items() >= {"attempt": 2, "data": b""}.items()
    pilot.take()
    pilot.end(job, "returned")
    pilot.take()
    pilot.end(job, files={"stderr": inline(b"second")})
    assert look(world, job, 1, 2, "stderr")["data"] == b"rst"
    assert look(world, job, 1, 5, "stderr").items() >= {"attempt": 3, "data": b"second"}.items()


def test_a_killed_jobs_last_lines_are_waited_for_but_not_for_ever(world):
    (job, pilot), (silent, _) = running(world), running(world)
    world.command(Kill, job, silent)
    assert not look(world, job)["ended"]
    pilot.end(job, "stopped", files={"stdout": inline(b"caught TERM")})
    assert look(world, job)["data"] == b"caught TERM"
    assert look(world, job, 1, 11)["ended"]
    assert not look(world, silent)["ended"]
    world.now += LAST_LOGS_SECONDS + 1
    assert look(world, silent)["ended"]


def test_a_log_that_was_cut_keeps_its_offsets_and_says_what_is_missing(world, tmp_path):
    whole = os.urandom(5 * INLINE_BYTES)
    (tmp_path / "log").write_bytes(whole)
    with (tmp_path / "log").open("rb") as file:
        kept = b"".join(_cut(file.fileno(), len(whole), INLINE_BYTES))
    job, pilot = running(world)
    pilot.end(job, "failed", files={"stdout": inline(kept)})
    head = look(world, job)
    assert head["data"] == whole[: head["offset"]] != b""
    for offset in (head["offset"], 2 * INLINE_BYTES, len(whole) - 10):
        tail = look(world, job, 1, offset)
        assert tail["data"] == whole[offset + tail["skipped"] :] != b""
        assert tail["offset"] == len(whole)
    assert tail["skipped"] == 0
    assert look(world, job, 1, len(whole))["ended"]


def test_only_ones_own_job_with_logs_can_be_followed(world):
    job, _ = running(world)
    with pytest.raises(NotPermitted):
        look(world, job, caller=BOB)
    with pytest.raises(NotFound):
        look(world, 999)
    with pytest.raises(BadInput, match="parent"):
        look(world, world.submit(TRUE + "Parameters = 2;"))
    assert world.rows(live_tables.log_windows) == []


def test_what_a_payload_says_last_arrives_with_its_end_and_only_from_its_pilot(world):
    job, pilot = running(world)
    say(world.pilot(), job, telling={"serial": 1, "status": "forged", "parameters": {"a": "b"}})
    assert world.status(job)["ApplicationStatus"] == ""
    assert world.rows(tables.attempts)[0].parameters is None
    pilot.end(job, send=False)
    parameters = {"bad name": "x", **{f"p{n}": "é" * 5000 for n in range(200)}}
    assert say(pilot, job, telling={"serial": 7, "status": "é" * 999, "parameters": parameters})["heard"] == 7
    assert world.status(job).items() >= {"Status": "Outputready", "ApplicationStatus": "é" * 255}.items()
    assert world.rows(tables.attempts)[0].parameters.count("é" * 1000 + '"') == MAX_PARAMETERS - 1


def test_a_call_is_held_unless_its_pilot_has_something_to_change(world):
    job, pilot = running(world)

    def is_held(also=(), **fields):
        call = pilot.call(free=False, **fields)
        return not _is_worth_sending(call, world.wms.match_maker.sync([call])[0] | dict(also))

    told = [{"job": job, "attempt": 1, "telling": {"serial": 1, "status": "x"}}]
    assert not is_held(live={"words": told})
    assert is_held(live={"words": told, "patient": True})
    wanted = {"wants_usage": True}
    assert not is_held(wanted, live={})
    assert is_held(wanted, live={}, usage=[]) and is_held(wanted)
    world.command(Suspend, job)
    assert not is_held(live={"words": told, "patient": True})
    assert is_held(live={"words": [{"job": job, "attempt": 1, "suspended": True}]})


def test_a_stale_attempt_sets_no_status(world):
    job, old = running(world)
    world.pass_time(150)
    world.pilot().take()
    say(old, job, telling={"serial": 1, "status": "stale"})
    assert world.status(job).items() >= {"Attempts": 2, "ApplicationStatus": ""}.items()


def check_in(pilot, job, message, attempt=1, barrier="go"):
    orders = say(pilot, job, attempt, check_ins=[{"ticket": 1, "barrier": barrier, "message": message}])
    return orders and (orders["answers"][0]["refusal"] or orders["answers"][0]["messages"])


def test_subjobs_meet_and_a_retried_one_replaces_its_check_in(world):
    parent = world.submit(TRUE + "Parameters = 3;")
    (a, first), (b, second), (c, third) = (
        (pilot.take()[0], pilot) for pilot in [world.pilot() for _ in "abc"]
    )
    assert check_in(second, b, "b, at first") is None
    first.end(a, send=False)
    assert check_in(first, a, "a") is None
    world.pass_time(150, [third])
    assert check_in(third, c, "c") is None, "the check-in of a lost attempt was counted"
    assert check_in(second, b, "b, stale") == f"attempt 1 of job {b} has ended"
    again = world.pilot()
    assert again.take() == [b]
    assert check_in(again, b, "elsewhere", 2, "other") is None
    assert check_in(again, b, "b", 2) == ["a", "b", "c"]
    assert third.id in world.news[-1].pilots
    assert check_in(third, c, "c") == ["a", "b", "c"]
    world.settle()
    assert {row.parent_id for row in world.rows(live_tables.check_ins)} == {parent}


def test_check_ins_go_once_their_parent_has(world):
    world.database.write(
        lambda tx: tx.insert_row(
            live_tables.check_ins, parent_id=77, barrier="go", job_id=78, number=1, message="x"
        )
    )
    world.settle()
    assert world.rows(live_tables.check_ins) == []


def test_a_job_with_no_siblings_or_too_many_is_told_so(world):
    job, pilot = running(world)
    assert "no sibling subjobs" in check_in(pilot, job, "")
    world.submit(TRUE + f"Parameters = {MAX_MEMBERS + 1};")
    other = world.pilot()
    assert f"at most {MAX_MEMBERS} subjobs" in check_in(other, other.take()[0], "")


def test_a_go_between_is_not_given_the_same_news_twice(world):
    job, pilot = running(world)
    world.command(Suspend, job)
    look(world, job)
    asked = [{"ticket": 1, "barrier": "go", "message": ""}]
    word = {"telling": {"serial": 1, "status": "x"}, "check_ins": asked, "credentials": ""}
    orders = say(pilot, job, **word)
    assert orders.keys() >= {"heard", "answers", "credentials"}
    assert say(pilot, job, **once_obeyed(word, orders)) is None
