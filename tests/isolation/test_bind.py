"""An ordinary account's private files are closed in what the site binds, and among the system's software."""

import pytest

from dirac_wms.pilot.common.confinement import SANDBOX_METHODS
from tests.isolation.test_sandbox import assert_only_unconfined, fill, make, worked
from tests.isolation.worker import Worker
from tests.pilot.scripted import ScriptedServer, until

pytestmark = pytest.mark.server


def reading(*paths):
    return {path: ("read", path) for path in paths}


@pytest.fixture(scope="module")
def tree(accounts):
    tree = accounts.new_folder(owner="root")
    for path in ("small", "small/a", "small/a/b", "large", "large/a", "usr", "usr/a", "usr/a/b"):
        make(accounts, tree / path, 0o755)
    for path in ("private", "unsearched", "usr/a/closed"):
        make(accounts, tree / path, 0o700)
    for path, count in {
        "small/a/b": 100,
        "large/a": 5001,
        "private": 1,
        "unsearched": 1,
        "usr/a/b": 1,
    }.items():
        fill(tree / path, count)
    for path in ("large/a", "private", "unsearched", "usr/a/b"):
        make(accounts, tree / path / "key", 0o600)
    return tree


@pytest.fixture(scope="module", params=SANDBOX_METHODS)
def node(request, accounts, tree):
    isolation = {"bind": ["/srv/small", "/srv/large", "/srv/private"], "bind_unsearched": ["/srv/unsearched"]}
    before = f"mount --bind {tree} /srv; mount --bind {tree}/usr /usr/src"
    with ScriptedServer() as server:
        worker = Worker(accounts, server, request.param, isolation, before=before)
        yield worker
        worker.leave()


def test_they_are_closed_and_the_others_beside_them_are_not(node):
    assert_only_unconfined(node, reading("/srv/large/a/key", "/srv/private/key", "/usr/src/a/b/key"))
    deeds = reading("/srv/small/a/b/99", "/srv/large/a/5000", "/srv/private/0", "/usr/src/a/b/0")
    deeds |= reading("/srv/unsearched/key") | {"listing": ("see", "/usr/src/a")}
    assert worked(node, deeds) == set(deeds)


def test_one_that_is_made_in_a_small_tree_is_closed_to_a_running_payload(node, accounts, tree):
    go, inside, path = node.meeting / "go", node.meeting / "inside", f"small/a/b/{node.method}"
    job = node.add(f"touch {inside}; until [ -e {go} ]; do sleep 0.02; done; cat /srv/{path}")
    until(inside.exists)
    make(accounts, tree / path, 0o600)
    go.touch()
    report = node.server.result(job)
    assert (report["exit_code"], "stdout" in report["files"]) == (1, False)
