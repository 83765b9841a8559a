"""Submissions that come together share a transaction, and each still gets its own answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dirac_wms.core.errors import BadInput, Conflict, Unavailable
from dirac_wms.services.receiver.group_commit import GroupCommit
from tests.support.cluster import until
from tests.support.sharing import member

TRUE = 'Executable = "/bin/true";'


def in_one_batch(group_commit, first, others):
    """The futures of `others`, which pile up while `first` is at work, and the size of each batch."""
    work, go, sizes = group_commit._work, threading.Event(), []

    def gated(items):
        sizes.append(len(items))
        go.wait()
        return work(items)

    group_commit._work = gated
    with ThreadPoolExecutor(1 + len(others)) as pool:
        try:
            pool.submit(first)
            until(lambda: sizes, "the first batch")
            futures = []
            for call in others:
                futures.append(pool.submit(call))
                until(lambda: len(group_commit._waiting) == len(futures), "it to wait")
        finally:
            go.set()
    return futures, sizes


def submit_together(world, *submissions):
    def call(owner, text, request_id=""):
        return lambda: world.wms.receiver.submit(member(owner, "users"), text, request_id)["job"]

    others = [call(*each) for each in submissions]
    return in_one_batch(world.wms.receiver._registry, call("first", TRUE), others)


def test_a_batch_gives_each_its_own_job_and_a_repeated_request_the_same(world):
    futures, sizes = submit_together(
        world,
        ("ann", TRUE + "Parameters = 3;", "a"),
        ("bob", TRUE + 'JobName = "b";', "a"),
        ("bob", TRUE + 'JobName = "b";', "a"),
        ("cat", TRUE),
        ("cat", TRUE),
    )
    records = [future.result() for future in futures]
    assert sizes == [1, 5]
    expected = [(2, "ann"), (6, "bob"), (6, "bob"), (7, "cat"), (8, "cat")]
    assert [(record["JobID"], record["Owner"]) for record in records] == expected
    assert world.wms.monitoring.status(member("bob", "users"), 6) == records[1]
    assert world.wms.counters()["job"] == 8


@pytest.mark.parametrize(
    ("bad", "error"),
    [(("bob", TRUE + "ExpiryTime = 5;"), BadInput), (("ann", TRUE + 'JobName = "other";', "a"), Conflict)],
)
def test_a_refusal_in_a_batch_fails_only_one_submission(world, bad, error):
    futures, sizes = submit_together(world, ("ann", TRUE, "a"), bad, ("cat", TRUE))
    assert sizes[:2] == [1, 3]
    assert [type(future.exception()) for future in futures if future.exception()] == [error]
    assert futures[2].result()["Owner"] == "cat"
    assert world.wms.counters()["job"] == 3


def test_a_batch_whose_commit_may_have_happened_is_not_repeated():
    def work(items):
        raise Unavailable("the database is not available") from OSError()

    group_commit = GroupCommit(work)
    futures, sizes = in_one_batch(
        group_commit, lambda: group_commit.run(0), [lambda: group_commit.run(1)] * 3
    )
    assert sizes == [1, 3]
    assert all(isinstance(future.exception(), Unavailable) for future in futures)
