"""A campaign whose last subjob is overdue, and a pilot with an idle slot."""

import pytest

from dirac_wms.db import tables
from tests.support.catalogue import store
from tests.support.services import ANA, TRUE, inline

# For tests whose statements the others run on MariaDB.
SQLITE = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
USUAL = 60
SPECULATING = TRUE + "Speculate = true;"
OVERTAKEN = "Another attempt of the job finished first"


def said(text):
    """The files of a report, whose content says which attempt made them."""
    return {"stdout": inline(text.encode()), "output": inline(f"{text}'s output".encode())}


def attempts_of(world, job):
    return [row for row in world.rows(tables.attempts) if row.job_id == job]


def outcomes(world, job):
    return [row.outcome for row in attempts_of(world, job)]


def row_of(world, job):
    return next(row for row in world.rows(tables.jobs) if row.id == job)


def start_all(pilot):
    jobs = pilot.take()
    for job in jobs:
        pilot.report(job, "started")
    pilot.sync(free=False)
    return jobs


class Tail:
    """`first` runs the subjob `job`, and `other` has run its siblings at site B."""

    def __init__(
        self, world, jdl="Parameters = 4;", caller=ANA, siblings=3, late=1, prepare=None, data=None, **first
    ):
        self.world = world
        self.parent = world.submit(SPECULATING + jdl, caller)
        self.first, self.other = world.pilot(late, **first), world.pilot(siblings, site="B")
        self.jobs = start_all(self.first)
        self.job = self.jobs[0]
        ended = start_all(self.other)
        for pilot, job in [(self.first, job) for job in self.jobs] + [(self.other, job) for job in ended]:
            prepare and prepare(pilot, job)
        self.wait(USUAL)
        for job in ended:
            stored = store(self.other, job, data) if data else []
            self.other.end(job, send=job == ended[-1], files=said(f"sibling {job}"), stored=stored)

    def wait(self, seconds, *more):
        self.world.pass_time(seconds, [self.first, self.other, *more])

    def doubled(self, started=True):
        """`other` gets a second attempt of the job."""
        self.wait(USUAL)
        assert self.other.take() == self.jobs
        for job in self.jobs if started else ():
            self.other.start(job)
        self.world.check_books()
        return self
