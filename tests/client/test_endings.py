"""Orders of events that a real server gives only by chance."""

import math

from dirac_wms.client.endings import endings


def record(job, status, attempts=1, **more):
    return {"JobID": job, "Status": status, "MinorStatus": "", "Attempts": attempts, "ExitCode": 0, **more}


def events(*steps, more=False):
    listed = [
        {"JobID": job, "ParentID": None if job == 1 else 1, "Status": status, "MinorStatus": "", "Attempt": n}
        for job, status, n in steps
    ]
    return {"events": listed, "cursor": "9", "more": more}


def page(*records):
    return {"items": list(records), "next": 0}


def test_what_changes_during_the_listing_is_told_once(server, client):
    server.replies += [
        events(),
        [record(5, "Running"), record(4, "Failed"), record(3, "Outputready"), record(2, "Outputready")],
        # 3 ended before the listing reached it, and 4 has been rescheduled and has failed again.
        events((3, "Outputready", 1), (4, "Failed", 1), more=True),
        events((4, "Rescheduled", 1), (4, "Failed", 2)),
        page(record(3, "Outputready"), record(4, "Failed", 2)),
        page(record(1, "Running", Subjobs={"Running": 1})),
        {"final": False},
        None,
        events((2, "Outputready", 1), (5, "Killed", 1), (6, "Failed", 0), (1, "Failed", 0)),
        page(record(5, "Killed"), record(6, "Failed", 0, IsMerge=True)),
        {"final": True},
        events(),
    ]
    told = [(r["JobID"], r["Status"], r["Attempts"]) for r in endings(client, 1, math.inf)]
    assert told == [
        (2, "Outputready", 1),
        (3, "Outputready", 1),
        (4, "Failed", 1),
        (4, "Failed", 2),
        (5, "Killed", 1),
    ]
    assert not server.replies
