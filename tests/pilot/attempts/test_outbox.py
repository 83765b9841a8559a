import time

from dirac_wms.pilot.attempts.outbox import Outbox
from dirac_wms.wire.messages import CALL_BYTES


def report(job, event, size=0):
    return {"job": job, "attempt": 1, "key": "k", "event": event, "files": {"stdout": {"data": "x" * size}}}


def test_a_last_report_replaces_those_that_it_implies_even_in_flight():
    outbox = Outbox()
    outbox.add(report(1, "started"))
    in_flight = outbox.batch()
    outbox.add(report(1, "exited"))
    outbox.add(report(1, "ended"))
    outbox.acknowledge(in_flight)
    assert (outbox.batch(), outbox.results) == ([report(1, "ended")], 1)


def test_a_backlog_goes_out_in_order_in_calls_of_bounded_size():
    outbox = Outbox()
    for job in range(5):
        outbox.add(report(job, "ended", CALL_BYTES // 2))
    calls = []
    while outbox:
        calls.append([each["job"] for each in outbox.batch()])
        outbox.acknowledge(outbox.batch())
    assert (calls, outbox.results) == ([[0, 1], [2, 3], [4]], 0)


def test_the_wait_counts_from_the_oldest_report_that_is_left():
    outbox = Outbox()
    outbox.add(report(1, "ended"))
    in_flight, sent_at = outbox.batch(), time.monotonic()
    outbox.add(report(2, "ended"))
    assert outbox.waiting_since <= sent_at
    outbox.acknowledge(in_flight)
    assert outbox.waiting_since >= sent_at
