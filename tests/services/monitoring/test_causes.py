"""A campaign's failures, grouped by their MinorStatus and their error line."""

import pytest
import sqlalchemy as sa

from dirac_wms.core.errors import NotPermitted
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db import tables
from dirac_wms.db.provenance.all_tables import metadata as archived
from dirac_wms.services.control.commands import Kill, Modify, Reschedule
from dirac_wms.services.jabber import chat
from dirac_wms.services.jobdb import causes
from dirac_wms.services.monitoring.search import Filters
from tests.support.archive import delete
from tests.support.services import ANA, OPERATOR, TRUE

EXIT = "Exited with code 1"
LINES = [
    "KeyError: 'pt'",
    "ValueError: event 7",
    "ValueError: event 81",
    "",
    "ValueError: event 9",
    "OSError",
]


def fail(world, lines, message=EXIT):
    """Fails the next jobs, in the order of their ids. An empty line is as the release's pilots report."""
    world.settle()
    pilot = world.pilot(cores=len(lines))
    for job, line in zip(sorted(pilot.take()), lines, strict=True):
        pilot.end(job, "failed", send=False, message=message, **({"error_line": line} if line else {}))
    pilot.sync(free=False)
    world.settle()
    world.check_books()


def campaign(world, lines=LINES):
    parent = world.submit(TRUE + f"Parameters = {len(lines)}; HoldOnFailures = false;")
    fail(world, lines)
    return parent


def shown(world, parent):
    found = world.status(parent)["FailureCauses"]
    return [(cause["Count"], cause["JobID"] - parent, cause["ErrorLine"]) for cause in found]


def selected(world, parent, /, **filters):
    return sorted(job["JobID"] - parent for job in world.wms.monitoring.search(ANA, Filters(**filters), 100))


def holders(database, metadata, text):
    """The tables in which the text stands."""
    rows = database.read(lambda tx: {t.name: tx.rows(sa.select(t)) for t in metadata.sorted_tables})
    return {name for name in rows if any(text in str(value) for row in rows[name] for value in row)}


@pytest.mark.parametrize("is_archived", [False, True])
def test_each_fault_is_a_cause_that_selects_its_subjobs(world, is_archived):
    parent = campaign(world)
    if is_archived:
        delete(world, parent)
        world.settle()
        assert not world.rows(tables.jobs)
    record = world.status(parent)
    assert shown(world, parent) == [(3, 5, LINES[4]), (1, 1, LINES[0]), (1, 4, ""), (1, 6, "OSError")]
    assert world.wms.why.job(ANA, parent)["FailureCauses"] == record["FailureCauses"]
    assert world.wms.why.job(ANA, parent + 2)["ErrorLine"] == LINES[1]
    for scope in ({"parent": parent}, {"archived": is_archived}):
        assert [
            selected(world, parent, cause=cause["Cause"], error_id=cause["ErrorID"], **scope)
            for cause in record["FailureCauses"]
        ] == [[2, 3, 5], [1], [4], [6]]
    # What programs have always read.
    assert record["Failures"] == [{"Cause": EXIT, "Count": 6, "JobID": parent + 5}]
    assert world.status(parent + 1)["MinorStatus"] == EXIT
    assert selected(world, parent, cause=EXIT, archived=is_archived) == [1, 2, 3, 4, 5, 6]


def test_a_cause_follows_its_subjobs_and_its_example_is_always_one_of_them(world, monkeypatch):
    monkeypatch.setattr(causes, "_SEARCHED", 1)
    monkeypatch.setattr(causes, "_FAILED_SO", causes._FAILED_SO.limit(1))
    parent = campaign(world, ["A: 1", "B: 2", "B: 3", "A: 4", "B: 5", "A: 6"])
    world.command(Modify, parent, changes={"Priority": "3"})
    world.command(Reschedule, parent + 4, parent + 5, parent + 6)
    assert shown(world, parent) == [(2, 3, "B: 3"), (1, 1, "A: 1")]
    assert "ErrorLine" not in world.status(parent + 6)
    fail(world, ["B: 40", "", "C"])
    assert shown(world, parent) == [(3, 4, "B: 40"), (1, 1, "A: 1"), (1, 5, ""), (1, 6, "C")]
    world.command(Reschedule, parent)
    assert not world.rows(tables.causes)


def test_only_the_attempt_that_fails_a_job_gives_its_line(world):
    job = world.submit(TRUE + "RetryCount = 1;")
    fail(world, ["KeyError: 'pt'"])
    assert "ErrorLine" not in world.status(job)
    fail(world, [""])
    assert (world.state(job), world.status(job).get("ErrorLine")) == ("Failed", None)


def test_failures_are_counted_whole_when_there_are_too_many_causes_to_read(world):
    lines = [f"KeyError: '{a}{b}'" for a in "ghijklmn" for b in "ghijklmn"]
    parent = world.submit(TRUE + f"Parameters = {len(lines) + 2}; HoldOnFailures = false;")
    fail(world, lines)
    fail(world, ["", ""], "Too slow")
    record = world.status(parent)
    assert [(each["Cause"], each["Count"]) for each in record["Failures"]] == [(EXIT, 64), ("Too slow", 2)]
    assert [each["Count"] for each in record["FailureCauses"]] == [2, 1, 1, 1, 1]


def test_a_line_is_kept_only_with_its_job_and_goes_with_its_log(world):
    parent = world.submit(TRUE + "Parameters = 30;")
    fail(world, ["KeyError: 'private'"] * 9 + ["KeyError: 'privately'"])
    assert world.state(parent) == "Held" and len(shown(world, parent)) == 2
    # So it isn't in the history, events, accounting, a node's strikes or the overview's samples.
    assert holders(world.database, tables.jobs.metadata, "private") == {"jobs"}
    told = [chat.answer(world.wms.monitoring, "ana", f"status {parent} {parent + 1}")]
    told.append(str(world.wms.summarizer.summary(OPERATOR, "day")))
    assert all(EXIT in text and "private" not in text for text in told)
    other, error_id = Caller(Role.USER, "ben", ANA.group), world.status(parent + 1)["ErrorID"]
    assert world.wms.monitoring.search(other, Filters(error_id=error_id), 10) == []
    for ask in (world.wms.monitoring.status, world.wms.why.job):
        with pytest.raises(NotPermitted):
            ask(other, parent)
    world.command(Kill, parent)
    delete(world, parent)
    world.settle()
    assert holders(world.archive, archived, "private") == {"jobs"}
    delete(world, parent, sandboxes=True)
    world.settle()
    assert holders(world.archive, archived, "private") == set()
    assert shown(world, parent) == [(9, 9, ""), (1, 10, "")]
