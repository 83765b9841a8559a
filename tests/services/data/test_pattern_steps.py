"""However many patterns a job has, they are resolved in short turns, and little of it under the lock."""

import random

import pytest

from dirac_wms.core import logical_names
from dirac_wms.core.errors import Conflict, TooLarge
from dirac_wms.core.limits import OUTPUT_ENTRIES
from dirac_wms.services.common.steps import at_once
from dirac_wms.services.control.service import Kill
from dirac_wms.services.data import file_search, replicas
from dirac_wms.services.data.input_patterns import patterns
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.optimizer import readiness
from tests.support.catalogue import Worker, listed
from tests.support.services import ANA, BOB, TRUE

pytestmark = pytest.mark.same_sql

RUNS = 300
FILES = sorted(f"/c/raw/{kind}_{run:04}_x.root" for run in range(RUNS) for kind in "abc")
PATTERNS = [f"/c/raw/*_{run:04}_*.root" for run in range(RUNS)]


def as_list(items):
    return "{" + ", ".join(f'"{item}"' for item in items) + "}"


def enter(world, names, job_id=0):
    new = (replicas.DataFile(0, name, "ana", "users", 1, "0" * 64, job_id) for name in names)
    arrivals = [replicas.Arrival(file, "server", "nowhere") for file in new]
    world.wms.db.change(lambda ledger: replicas.add_files(ledger, arrivals))


@pytest.fixture
def comparisons(monkeypatch):
    """The name of each comparison with a pattern."""
    made, real = [], logical_names.matcher
    monkeypatch.setattr(logical_names, "matcher", lambda p: lambda name: made.append(name) or real(p)(name))
    return made


def test_a_set_finds_what_comparing_with_each_does():
    dice = random.Random(1)

    def some(*pieces):
        return "/" + "/".join(
            "".join(dice.choices(pieces, k=dice.randint(1, 3))) for _ in range(dice.randint(1, 3))
        )

    plain = ("run1", "run2", "x")
    written = {some(*plain, "*", "?", "**", "[rx]") for _ in range(300)} | {"/run1/", "/x/**/run2"}
    for items in (written, {item for item in written if item[1] in "rx"}):
        index = at_once(PatternSet.of(items))
        for other in [*(some(*plain) for _ in range(200)), *(some(*plain, "*") for _ in range(50))]:
            expected = sorted(item for item in items if logical_names.overlap(other, item))
            assert sorted(at_once(index.overlapping(other))) == expected, other


@pytest.mark.parametrize("pattern", ["/c/", "/c/raw/*_x.root", "/c/*/b_02*", "/c/raw/*99_x.root"])
def test_a_scan_in_small_windows_misses_nothing(world, monkeypatch, pattern):
    monkeypatch.setattr(file_search, "_WINDOW", 70)
    enter(world, [*FILES, *(f"{name}.idx" for name in FILES)])
    names = sorted(n for name in FILES for n in (name, f"{name}.idx") if logical_names.matches(pattern, n))
    assert listed(world, pattern) == names != []


@pytest.mark.parametrize("shape", ["", "FilesPerJob = 1000;"])
def test_many_patterns_take_few_comparisons_and_many_turns(world, comparisons, shape):
    enter(world, FILES)
    job = world.submit(TRUE + f"InputData = {as_list(PATTERNS)};" + shape, settle=False)
    world.wms.splitter.run_once()
    small = world.submit(TRUE, BOB, settle=False), world.submit(TRUE + "Parameters = 1;", BOB, settle=False)
    world.wms.splitter.run_once()
    world.wms.optimizer.run_once()
    assert [world.state(each) for each in (job, *small)] == ["Ready", "Waiting", "Waiting"]
    worker = Worker(world)
    worker.run()
    (names,) = filter(None, worker.read.values())
    assert sorted(names) == FILES
    assert len(comparisons) < 50 * len(FILES)


@pytest.mark.parametrize("shape", ["", "FilesPerJob = 1000;"])
def test_a_kill_ends_the_resolving(world, comparisons, shape):
    enter(world, FILES)
    job = world.submit(TRUE + f"InputData = {as_list(PATTERNS)};" + shape, settle=False)
    comparisons.clear()
    while not comparisons:
        world.wms.splitter.run_once()
        world.wms.optimizer.run_once()
    world.command(Kill, job)
    comparisons.clear()
    world.settle()
    assert (world.state(job), comparisons) == ("Killed", [])


def test_patterns_that_match_the_same_files_too_often_are_refused(world, monkeypatch):
    monkeypatch.setattr(patterns, "_REPEATED_MATCHES", len(FILES))
    enter(world, FILES)
    job = world.submit(TRUE + 'InputData = {"/c/", "/c/raw/*", "/c/*/*"};')
    assert "match the same files over" in world.status(job)["MinorStatus"]


@pytest.mark.parametrize("change", ["none", "removed", "replaced"])
def test_many_files_are_examined_in_steps_and_a_change_after_that_is_seen(world, monkeypatch, change):
    monkeypatch.setattr(readiness, "_FILES_AT_ONCE", 100)
    enter(world, FILES)
    real, sizes = readiness.files_named, []

    def files_named(tx, names):
        sizes.append(len(names))
        return real(tx, names)

    monkeypatch.setattr(readiness, "files_named", files_named)
    job = world.submit(TRUE + 'InputData = "/c/";', settle=False)
    real_queue = world.wms.optimizer._queue

    def queue(cases):
        if change == "removed":
            world.wms.catalogue.remove(ANA, FILES[:1])
        elif change == "replaced":
            world.put(FILES[0], overwrite=True)
        return real_queue(cases)

    monkeypatch.setattr(world.wms.optimizer, "_queue", queue)
    while not sizes or world.wms.optimizer._begun:
        world.wms.optimizer.run_once()
    assert world.state(job) == {"none": "Waiting", "removed": "Ready", "replaced": "Failed"}[change]
    assert (max(sizes) < len(FILES)) == (change == "none")


def meanwhile(world, monkeypatch, action):
    """Runs between the next submission's check and the transaction that registers it."""
    registry = world.wms.receiver._registry
    real = registry.run

    def run(application):
        monkeypatch.setattr(registry, "run", real)
        action()
        return real(application)

    monkeypatch.setattr(registry, "run", run)


def writes(data):
    return TRUE + f'OutputData = {as_list(data)}; OutputPath = "/c/raw";'


def test_globs_are_compared_with_what_stands_before_the_lock_is_taken(world, monkeypatch, comparisons):
    enter(world, FILES, job_id=world.submit())
    world.submit(writes(f"b_{run}_*.log" for run in range(50)))
    meanwhile(world, monkeypatch, comparisons.clear)
    world.submit(writes(f"*_{run}_y*.root" for run in range(50)), settle=False)
    assert comparisons == []


@pytest.mark.parametrize(("own", "rival"), [("*.root", "a.root"), ("a.root", "*.root"), ("*.root", "a*")])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_name_that_is_taken_after_the_check_is_still_refused(world, monkeypatch, own, rival, has_run):
    def take():
        job = world.submit(writes([rival]))
        if has_run:
            worker = Worker(world)
            worker.start()
            worker.finish(job, {"a.root": b"x"})

    meanwhile(world, monkeypatch, take)
    with pytest.raises(Conflict, match="exists already" if has_run else "will write it"):
        world.submit(writes([own]))


def test_a_very_long_output_data_is_refused(world):
    with pytest.raises(TooLarge, match="use a glob"):
        world.submit(writes(range(OUTPUT_ENTRIES + 1)))
