"""A storage element that fails behind a server that works."""

import threading

import pytest

from dirac_wms.pilot.attempts.outbox import Outbox
from dirac_wms.pilot.common.errors import BadCopy, Hiccup, Miss, Verdict
from dirac_wms.pilot.staging.server_files import ConnectionPool, ServerFiles, Terms
from dirac_wms.pilot.staging.transfer import outcome_of
from tests.pilot.items import place
from tests.pilot.scripted import python39, shell, until

WORDS = "storage element far is full"


@pytest.fixture
def down(server):
    """The parts of paths that the server refuses."""
    parts = []

    def refuse(request):
        if is_down := any(part in request.path for part in list(parts)):
            request.refuse(503, "unavailable", WORDS, element="far")
        return is_down

    server.intercept = refuse
    return parts


@pytest.mark.parametrize(
    ("misses", "outcome"),
    [
        ([], "lost"),
        ([("url", Hiccup), ("server", Hiccup)], "unavailable"),
        ([("folder", BadCopy), ("server", Hiccup)], "unavailable"),  # it isn't mounted anywhere
        ([("server", BadCopy), ("server", Hiccup)], "unavailable"),  # the second replica may be sound
        ([("url", Hiccup), ("server", BadCopy)], "lost"),
        ([("server", Miss)], "lost"),  # the server's own refusal
        ([("command", Hiccup)], "lost"),  # a URL in the JDL, which may be mistyped
    ],
)
def test_the_server_tells_an_outage_from_a_loss(misses, outcome):
    assert outcome_of([(place(way, "a"), kind()) for way, kind in misses]) == outcome


def test_sandboxes_on_an_element_that_is_down(server, start, down, tmp_path):
    start(python=python39())
    down += ["/inputs/", "/files/"]
    (tmp_path / "in").touch()
    report = server.run(shell("true", inputs=[server.archive(tmp_path / "in")]))
    assert (report["outcome"], report["message"]) == (
        "unavailable",
        f"The input in can't be fetched: {WORDS}",
    )
    report = server.run(shell("head -c 99999 /dev/urandom > out"), outputs=["out"])
    assert (report["outcome"], report["message"]) == ("unavailable", f"The output can't be stored: {WORDS}")


@pytest.mark.parametrize(("work_seconds", "patience"), [(0, 0), (600, 600), (9999, 3600)])
def test_output_is_kept_for_as_long_as_it_took_to_make(work_seconds, patience, monkeypatch):
    def store():
        raise Verdict("unavailable", WORDS)

    files, pauses = ServerFiles(ConnectionPool(lambda: None, Terms(), 3600), {"key": ""}), []
    monkeypatch.setattr(files, "pause", pauses.append)
    files.protect(work_seconds)
    for _ in range(2):
        with pytest.raises(Verdict, match=WORDS):
            files.outlast(store)
    assert sum(pauses) == pytest.approx(patience, rel=0.05)


def test_a_pilot_keeps_output_until_storage_is_back(server, pilot):
    refusals = []

    def refuse_one_round(request):
        if is_down := "/data/" in request.path and len(refusals) < 6:
            refusals.append(request.refuse(503, "unavailable", WORDS, element="far"))
        return is_down

    server.intercept = refuse_one_round
    assert server.run(shell("touch a"), output_data=["a"])["stored"] == [{"name": "a", "element": "server"}]


def test_a_pilot_that_must_leave_while_it_waits_blames_the_storage(server, pilot):
    refusals, release = [], threading.Event()

    def refuse_and_then_hang(request):
        if "/files/" not in request.path:
            return False
        if len(refusals) == 3:
            return release.wait()
        refusals.append(request.refuse(503, "unavailable", WORDS, element="far"))
        return True

    server.intercept = refuse_and_then_hang
    job = server.add(shell("head -c 99999 /dev/urandom > out"), outputs=["out"])
    try:
        until(lambda: any(WORDS in report.get("message", "") for report in server.told(job, "exited")))
        pilot.terminate()
        assert server.result(job)["outcome"] == "unavailable"
    finally:
        release.set()


def test_a_report_that_replaces_one_in_flight_is_still_sent():
    outbox, exited = Outbox(), {"job": 1, "attempt": 1, "event": "exited"}
    outbox.add(exited)
    sent = outbox.batch()
    outbox.add(exited | {"message": WORDS})
    outbox.acknowledge(sent)
    assert outbox.batch() == [exited | {"message": WORDS}]
